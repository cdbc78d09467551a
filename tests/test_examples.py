"""The recipes, end to end."""

import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from django.db.models import F

from example_project.documents.models import Document
from example_project.flashsale import sale
from example_project.flashsale.models import SaleOrder
from example_project.notices.models import PaymentNotice
from example_project.shop.checkout import place_order, receive_payment
from example_project.shop.models import LoyaltyPoints, Order, Shipment
from streams_app.core.clock import SECOND
from streams_app.models import DeadLetter, OutboxEvent, ScheduledEvent
from tests.world import ROOT
from tools.processes import HOST, program, wait_for

pytestmark = pytest.mark.usefixtures("example_declarations")


def test_an_unpaid_order_is_cancelled_after_30_minutes_unless_paid(world):
    for number in ("paid", "unpaid"):
        place_order(number, "c", "1 Main Street", Decimal(20))
    receive_payment("p1", "paid", Decimal(20))

    def after(minutes):
        ScheduledEvent.objects.update(position=F("position") - minutes * 60 * SECOND)
        world.burst("--stream", "orders")
        return dict(Order.objects.values_list("number", "status"))

    assert after(29) == {"paid": "paid", "unpaid": "new"}
    assert ScheduledEvent.objects.get().key == "unpaid"
    assert after(1) == {"paid": "paid", "unpaid": "cancelled"}
    assert (Shipment.objects.get().order_number, LoyaltyPoints.objects.get().points) == ("paid", 20)


def test_a_flash_sale_sells_its_stock_exactly_with_a_worker_killed_midway(world):
    key, redis = "{sale}:purchases", world.redis("{sale}")
    sale.open_sale(redis, "phone", 100)
    with ThreadPoolExecutor(20) as pool:
        answers = Counter(pool.map(lambda n: sale.buy(redis, "phone", f"b{n // 2}"), range(1000)))
    assert answers["bought"] == 100 and len(answers) == 3
    doomed = world.worker(
        "--burst", "--stream", key, environment={"TEST_IMPORT": "tests.probe.dying_sale"}
    )
    assert doomed.wait() < 0
    assert (SaleOrder.objects.count(), bool(world.pending("sale-orders", key))) == (49, True)
    world.burst("--stream", key)
    buyers = list(SaleOrder.objects.values_list("buyer", flat=True))
    assert (len(buyers), len(set(buyers)), world.pending("sale-orders", key)) == (100, 100, [])


def test_a_payment_notice_typed_into_redis_cli(world):
    cli = [
        program("redis-cli"),
        "-h",
        HOST,
        "-p",
        str(world.topology.holder_of("order_stream").port),
    ]
    typed = "XADD order_stream * order_id 10086 action pay_success amount 199\n"
    subprocess.run(cli, input=typed * 2, text=True, check=True)
    world.burst("--stream", "order_stream")
    assert list(PaymentNotice.objects.values_list("order_id", "amount")) == [("10086", 199)]


def test_a_broadcast_reaches_every_instance(world):
    from example_project.notices.streams import announcements

    announcements.publish("prices.changed", {})
    workers = {name: world.worker("--stream", "announcements", INSTANCE=name) for name in "ab"}
    for worker in workers.values():
        worker.logged("serves announcements/")
    announcements.publish("prices.changed", {})
    for name, worker in workers.items():
        worker.logged(f"processed announcements/instance-{name} ")
        assert (worker.stop(), worker.log.count("processed announcements")) == (0, 1)


def test_a_document_is_analysed_fails_or_is_skipped(world):
    good, empty, gone = (
        Document.objects.create(text=text) for text in ("to be or not to be", "", "x")
    )
    gone.delete()
    world.worker("--stream", "documents")
    wait_for(DeadLetter.objects.exists)

    def statuses(document):
        rows = OutboxEvent.objects.filter(stream="documents", key=document.pk).order_by("id")
        return [row.to_message().to_event("").data["status"] for row in rows]

    assert statuses(good) == ["pending", "processing", "completed"]
    assert statuses(empty) == ["pending", "processing", "failed"]
    assert list(Document.objects.order_by("id").values_list("result", flat=True)) == [
        "6 words; the commonest is 'to'",
        "The document has no words.",
    ]
    assert DeadLetter.objects.get().key == str(empty.pk)


@pytest.mark.once
def test_the_demo():
    command = [sys.executable, "-m", "example_project.demo"]
    demo = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "10086, 10087, 10088" in demo.stdout
