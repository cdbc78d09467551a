"""The sender and the receiver compute the same signature."""

import hmac


def signature(secret: str, webhook_id: str, timestamp: str, body: bytes) -> str:
    """The time is signed too, so that a receiver can turn down a request that was recorded."""
    signed = f"{webhook_id}.{timestamp}.".encode() + body
    return hmac.new(secret.encode(), signed, "sha256").hexdigest()
