from datetime import timedelta
from decimal import Decimal

from django.db import transaction

from example_project.shop.models import Order
from example_project.shop.streams import PaymentReceived, orders

TIME_TO_PAY = timedelta(minutes=30)


@transaction.atomic
def place_order(number: str, customer: str, address: str, total: Decimal) -> Order:
    order = Order.objects.create(number=number, customer=customer, address=address, total=total)
    orders.publish("order.payment_due", {}, business_id=number, delay=TIME_TO_PAY)
    return order


def receive_payment(payment_id: str, number: str, amount: Decimal) -> None:
    """What a payment provider's webhook would call, perhaps several times for one payment."""
    orders.publish(PaymentReceived(payment_id, number, amount))
