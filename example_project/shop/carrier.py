"""Stands in for a carrier's API, with a fault that shows retries at work."""


def book(address: str, attempt: int) -> None:
    if "Island" in address and attempt == 1:
        raise ConnectionError("The carrier's ferry desk did not answer.")
