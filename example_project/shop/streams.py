from dataclasses import dataclass
from decimal import Decimal

from django.db.models import Sum

from example_project.shop import carrier
from example_project.shop.models import LoyaltyPoints, Order, Payment, Report, Shipment
from streams_app import Event, Reject, Stream

orders = Stream("orders")
orders.track(
    Order,
    fields=["number", "customer", "address", "status", "total"],
    key="number",
    transitions={"order.paid": {"status": "paid"}},
)


@orders.event("payment.received", business_id="payment_id", key="order")
@dataclass(frozen=True)
class PaymentReceived:
    payment_id: str
    order: str
    amount: Decimal


@orders.handler(PaymentReceived, group="billing")
def record_payment(event: Event[PaymentReceived]) -> None:
    Payment.objects.create(order_number=event.data.order, amount=event.data.amount)
    Order.objects.filter(number=event.key, status="new").update(status="paid")
    orders.cancel("order.payment_due", event.key)


@orders.handler("order.payment_due", group="billing")
def cancel_unpaid_order(event: Event) -> None:
    # `cancel` can come too late, so the status decides.
    Order.objects.filter(number=event.key, status="new").update(status="cancelled")


@orders.handler("order.paid", group="shipping", once_per="number")
def ship(event: Event) -> None:
    if not event.data["address"]:
        raise Reject("The order has no address.")
    carrier.book(event.data["address"], event.attempt)
    Shipment.objects.create(order_number=event.data["number"], address=event.data["address"])
    orders.publish("order.shipped", {}, business_id=event.key)


@orders.handler("order.paid", group="loyalty", once_per="number")
def award_points(event: Event) -> None:
    points = int(Decimal(event.data["total"]))
    LoyaltyPoints.objects.create(customer=event.data["customer"], points=points)


orders.schedule("report.due", cron="0 3 * * *")


@orders.handler("report.due", group="billing")
def report_takings(event: Event) -> None:
    total = Payment.objects.aggregate(total=Sum("amount", default=0))["total"]
    Report.objects.create(day=event.time.date(), takings=total)
