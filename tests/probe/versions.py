"""One event as two releases declare it. A process chooses by TEST_VERSION."""

import os
from dataclasses import dataclass

from streams_app import Stream
from tests.probe.models import Effect


def declare(version):
    stream = Stream("s")

    @dataclass(frozen=True)
    class Paid:
        n: int
        order: str

    @dataclass(frozen=True)
    class PaidInCurrency(Paid):
        currency: str

    cls = Paid if version == 1 else PaidInCurrency
    stream.event("paid", version=version, business_id="n", key="order")(cls)
    if version == 2:
        stream.upgrade(cls, from_version=1)(lambda data: data | {"currency": "EUR"})

    @stream.handler(cls, group="g")
    def record(event):
        seen = f"{event.version} {getattr(event.data, 'currency', '')}".strip()
        Effect.objects.create(group="g", type=seen, key=event.data.order, n=event.data.n)

    def publish(numbers):
        extra = ["EUR"] * (version - 1)
        stream.publish_many(cls(n, f"k{n % 5}", *extra) for n in numbers)

    return publish


if "TEST_VERSION" in os.environ:
    publish = declare(int(os.environ["TEST_VERSION"]))
