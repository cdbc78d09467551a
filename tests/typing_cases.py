"""Checked by mypy, and never run: what an editor knows of a typed event."""

from decimal import Decimal
from typing import Any, assert_type

from example_project.shop.streams import PaymentReceived, orders
from streams_app import Event, testing


def cases(payment: PaymentReceived, typed: Event[PaymentReceived], plain: Event) -> None:
    assert_type(typed.data.amount, Decimal)
    assert_type(plain.data, Any)
    assert_type(orders.publish(payment, delay=5).data, PaymentReceived)
    assert_type(orders.publish("any", {}).data, Any)
    assert_type(orders.publish_many([payment]), list[Event[PaymentReceived]])
    assert_type(testing.published(PaymentReceived), list[Event[PaymentReceived]])
    assert_type(testing.assert_published(PaymentReceived), list[Event[PaymentReceived]])
    assert_type(testing.assert_published(payment), list[Event[PaymentReceived]])
