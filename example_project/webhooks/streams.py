import json
import time
from typing import Any
from urllib.parse import urlsplit

import httpx

from example_project.webhooks.models import Endpoint
from example_project.webhooks.signing import signature
from streams_app import Event, Reject, Stream, arelease_connection

CONCURRENCY = 200
hooks = Stream("hooks")
hooks.group("delivery", concurrency=CONCURRENCY)
client = httpx.AsyncClient(
    timeout=10, trust_env=False, limits=httpx.Limits(max_connections=CONCURRENCY)
)


def send_webhooks(customer: str, payload: dict[str, Any]) -> None:
    """Call this in the transaction that makes the change. Each endpoint gets them in order."""
    hooks.publish_many(
        {
            "type": "webhook.due",
            "data": {"host": urlsplit(endpoint.url).netloc, "payload": payload},
            "key": endpoint.pk,
            "headers": {"tenant": customer},
        }
        for endpoint in Endpoint.objects.filter(customer=customer)
    )


@hooks.handler("webhook.due", group="delivery", atomic=False, destination="host", rate="20/s")
async def deliver(event: Event) -> None:
    endpoint = await Endpoint.objects.filter(pk=event.key).afirst()
    if endpoint is None:
        return
    await arelease_connection()
    body, now = json.dumps(event.data["payload"]).encode(), str(int(time.time()))
    headers = {
        "Content-Type": "application/json",
        "Webhook-Id": event.id,  # This call may be repeated, and the receiver knows it by this.
        "Webhook-Timestamp": now,
        "Webhook-Signature": signature(endpoint.secret, event.id, now, body),
    }
    response = await client.post(endpoint.url, content=body, headers=headers)
    if response.status_code == httpx.codes.GONE:
        raise Reject("The endpoint says that it is gone.")
    response.raise_for_status()
