"""What happens in the demo, and what the tables must show afterwards."""

import logging
import subprocess
from contextlib import suppress
from decimal import Decimal
from typing import Any

from django.db import transaction

from example_project.shop.checkout import place_order, receive_payment
from example_project.shop.models import LoyaltyPoints, Order, Payment, Shipment
from streams_app import context
from streams_app.models import DeadLetter, Lease, OutboxEvent, ProcessedEvent
from tools.processes import wait_for

PRICE = Decimal("199.00")
ADDRESSES = {
    "10086": "1 Main Street",
    "10087": "2 Mill Lane",
    "10088": "3 Island Road",
    "10089": "",
}


def trade() -> None:
    # This process publishes just as relays start and stop, and would warn of their absence.
    logging.getLogger("streams_app").setLevel(logging.ERROR)
    workers = Lease.objects.filter(name__startswith="worker:")
    wait_for(
        lambda: workers.count() == 2 and Lease.objects.filter(name="relay").exists(), "workers"
    )
    for number, address in ADDRESSES.items():
        with context(request_id=f"checkout-{number}"):
            place_order(number, f"customer-{number}", address, PRICE)
            receive_payment(f"pay-{number}", number, PRICE)
    receive_payment("pay-10086", "10086", PRICE)
    with suppress(RuntimeError), transaction.atomic():
        place_order("10090", "customer-10090", "5 Short Way", PRICE)
        raise RuntimeError("The card was declined.")

    def settled() -> bool:
        counts = (
            Shipment.objects.count(),
            LoyaltyPoints.objects.count(),
            DeadLetter.objects.count(),
        )
        return counts == (3, 4, 1)

    with suppress(TimeoutError):  # The report says what is wrong.
        wait_for(settled, "the orders to ship")


def strand_an_entry(redis: Any, burst: list[str]) -> None:
    """Leave behind what a worker does that is killed just after reading."""
    subprocess.run(burst, check=True)
    Order.objects.filter(number="10087").update(address="2a Mill Lane")
    subprocess.run([*burst, "--group", "billing", "--group", "shipping"], check=True)
    redis.xreadgroup("loyalty", "a-worker-that-died", {"orders": ">"}, count=1)


def report(redis: Any) -> bool:
    entries = [fields for _, fields in redis.xrange("orders")]
    payments = [entry for entry in entries if entry[b"businessid"] == b"pay-10086"]
    rolled_back = OutboxEvent.objects.filter(key="10090").count()
    rolled_back += sum(entry[b"subject"] == b"10090" for entry in entries)
    retried = ProcessedEvent.objects.filter(group="shipping", attempt=2)
    findings = [
        (
            "Orders shipped",
            sorted(Shipment.objects.values_list("order_number", flat=True)),
            ["10086", "10087", "10088"],
        ),
        ("Loyalty awards, from a group of their own", LoyaltyPoints.objects.count(), 4),
        ("Events from the rolled-back order 10090", rolled_back, 0),
        ("Times that payment pay-10086 was sent", len(payments), 2),
        ("Times that it was applied", Payment.objects.filter(order_number="10086").count(), 1),
        ("Shipped on a retry", list(retried.values_list("business_id", flat=True)), ["10088"]),
        (
            "Dead letters",
            [f"{row.key} ({row.error})" for row in DeadLetter.objects.all()],
            ["10089 (Reject: The order has no address.)"],
        ),
        ("Entries left in the PEL", redis.xpending("orders", "loyalty")["pending"], 1),
    ]
    print("\nWhat the tables and Redis show:\n")
    for label, found, expected in findings:
        shown = ", ".join(found) if isinstance(found, list) else found
        print(
            f"  {label:<44}{shown}"
            + ("" if found == expected else f"   WRONG, expected {expected}")
        )
    return all(found == expected for _, found, expected in findings)
