import json
from dataclasses import dataclass, field
from decimal import Decimal

import pydantic
import pytest
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured

from streams_app import InvalidEvent, Stream, testing
from streams_app.core.declarations import registry
from streams_app.models import DeadLetter, OutboxEvent, StoredEvent
from tests import manual
from tests.probe import versions
from tests.probe.models import Effect
from tests.world import recorder
from tools.processes import wait_for

pytestmark = pytest.mark.django_db(databases="__all__")


@dataclass(frozen=True)
class Paid:
    payment: str
    order: int
    amount: Decimal
    tags: frozenset[str] = field(default_factory=frozenset)


class Shipped(pydantic.BaseModel):
    tracking_code: str = pydantic.Field(alias="trackingCode")


@pytest.fixture
def stream():
    stream = Stream("s")
    stream.event("paid", business_id="payment", key="order")(Paid)
    stream.event("shipped")(Shipped)
    return stream


def deploy(version):
    registry.streams.clear()
    registry._groups.clear()
    return versions.declare(version)


def test_instances_go_through_publish_batches_and_the_helpers(stream):
    batches = recorder(stream, Paid, batch=10)
    shipments = recorder(stream, Shipped, once_per="tracking_code")
    first = stream.publish(Paid("p1", 7, 199))
    stream.publish_many([Paid("p2", 7, Decimal("1.50")), {"data": Shipped(trackingCode="x")}])
    stream.publish("shipped", {"trackingCode": "x"})
    assert (first.business_id, first.key, type(first.data.amount)) == ("p1", "7", Decimal)
    testing.assert_published(Paid("p1", 7, Decimal(199)))
    testing.assert_published(Paid, {"amount": Decimal("1.5")})
    testing.assert_not_published(Paid, {"order": 8})
    assert testing.published("paid")[1].data["amount"] == "1.50"
    assert not testing.drain(twice=True).dead
    assert [[e.data for e in batch] for batch in batches] == [
        [e.data for e in testing.published(Paid)]
    ]
    assert [event.data.tracking_code for event in shipments] == ["x"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([Paid("p", "seven", Decimal(1))], "order: Input should be a valid integer"),
        ([Paid("p", 7, Decimal("NaN"))], "amount"),
        ([Paid("p", 7, object())], "cannot be encoded"),
        (["paid", {"payment": "p", "order": 7}], "amount: Field required"),
        ([Paid("p", 7, 1), {}], "holds its own data"),
        (["other"], "no data"),
    ],
)
def test_bad_data_raises_at_publish(stream, arguments, named):
    with pytest.raises(InvalidEvent, match=named):
        stream.publish(*arguments)
    assert not OutboxEvent.objects.exists()


def test_bad_data_from_elsewhere_is_a_dead_letter_that_names_the_field_and_no_value(stream):
    seen = recorder(stream, Paid)
    stream.handler("other", group="uninterested")(print)
    data = json.dumps({"payment": "p", "order": "hunter2", "amount": 1})
    testing.deliver_entry("s", {"specversion": "1.0", "id": "e", "type": "paid", "data": data})
    row = DeadLetter.objects.get()
    assert (seen, row.group, "order: Input should be" in row.error) == ([], "g", True)
    assert "hunter2" not in row.error + row.traceback


def test_the_same_fact_in_another_form_is_a_duplicate(stream):
    seen = recorder(stream, Paid)
    stream.publish("paid", {"payment": "p", "order": 7, "amount": 199, "tags": ["b", "a"]})
    stream.publish(Paid("p", 7, Decimal(199), frozenset("ab")))
    stream.publish(Paid("p", 7, Decimal(200), frozenset("ab")))
    drained = testing.drain()
    assert (len(seen), len(drained.duplicate), DeadLetter.objects.get().cause) == (1, 1, "Conflict")


@pytest.mark.parametrize("pruned", [False, True])
def test_what_an_old_worker_applied_is_no_conflict_in_the_new_version(pruned):
    deploy(1)([1])
    testing.drain()
    if pruned:
        OutboxEvent.objects.all().delete()
    deploy(2)([1, 2])
    assert len(testing.drain().duplicate) == 1
    assert list(Effect.objects.order_by("n").values_list("type", flat=True)) == ["1", "2 EUR"]
    assert not StoredEvent.objects.exists()


def test_other_data_in_the_new_version_is_a_conflict():
    deploy(1)([1])
    testing.drain()
    deploy(2)
    Stream("s").publish("paid", {"n": 1, "order": "k1", "currency": "USD"})
    assert type(testing.drain().dead[0].error).__name__ == "Conflict"


def test_an_old_worker_leaves_a_repeat_of_what_a_new_one_applied():
    deploy(2)([1])
    testing.drain()
    deploy(1)([1])
    assert not testing.drain().dead
    deploy(2)
    assert (len(testing.drain().duplicate), StoredEvent.objects.count()) == (1, 0)


@pytest.mark.parametrize("old_has_a_class", [True, False])
def test_a_newer_event_holds_its_key_until_a_newer_worker_comes(old_has_a_class):
    deploy(2)([0])
    deploy(1)([5, 1])
    if not old_has_a_class:
        registry.streams["s"].event_types.clear()
        registry._groups.clear()
        Stream("s").handler("paid", group="g")(lambda e: Effect.objects.create(n=e.data["n"]))
    assert not testing.drain(skip=86400).dead
    waiting = StoredEvent.objects.order_by("id").first()
    assert (waiting.attempts, "declares version 2" in waiting.error) == (0, True)
    deploy(2)
    testing.drain()
    assert list(Effect.objects.order_by("id").values_list("n", flat=True)) == [1, 0, 5]


def test_a_failing_upgrade_is_a_dead_letter():
    deploy(1)([1])
    deploy(2)
    registry.streams["s"].event_types["paid"].upgrades[1] = lambda data: data["missing"]
    testing.drain()
    assert "from version 1 raised KeyError" in DeadLetter.objects.get().error


def test_check_fails_for_a_missing_upgrade_and_for_a_field_that_would_be_lost():
    class Login(pydantic.BaseModel):
        password: pydantic.SecretStr

    stream = Stream("s")
    stream.event("paid", version=3)(Paid)
    stream.upgrade(Paid, from_version=2)(dict)
    Stream("t").event("login")(Login)
    found = {message.id: message.msg for message in run_checks(tags=["streams"])}
    assert "no upgrade from version 1" in found["streams_app.E012"]
    assert "secret field" in found["streams_app.E013"]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda s: s.event("a", key="oder")(Paid), "Did you mean 'order'"),
        (lambda s: s.event("a")(dict), "dataclass or a Pydantic model"),
        (lambda s: s.event(Paid), "needs the type's name"),
        (lambda s: s.handler(Paid, group="g"), "no event of stream 't'"),
        (lambda s: s.upgrade(s.event("a")(Paid), from_version=1), "Raise version="),
    ],
)
def test_a_bad_declaration_names_its_cause(declare, message):
    with pytest.raises(ImproperlyConfigured, match=message):
        declare(Stream("t"))


def test_the_manuals_example(monkeypatch, capsys):
    recipe = manual.load(monkeypatch, page := "docs/guides/typed-events.md", "Typed events")
    exec(manual.python(page)[1], vars(recipe))
    testing.drain()
    assert capsys.readouterr().out == "200\n"


@pytest.mark.once
@pytest.mark.django_db(transaction=True, databases="__all__")
@pytest.mark.slow
def test_a_rolling_deploy_from_version_1_to_2(world):
    def release(version):
        return {"TEST_IMPORT": "tests.probe.versions", "TEST_VERSION": str(version)}

    publish_old = versions.declare(1)
    old = world.worker(environment=release(1))
    publish_old(range(20))
    world.wait_for_effects(20)
    world.forget_declarations()
    publish_new = versions.declare(2)
    publish_new(range(15, 25))
    wait_for(StoredEvent.objects.filter(waits_for="newer").exists)
    world.worker(environment=release(2)).logged("serves")
    for start in range(25, 105, 10):  # Each also repeats some of what the other has published.
        (publish_old if start % 20 == 5 else publish_new)(range(start - 3, start + 10))
    assert old.popen.poll() is None
    wait_for(lambda: len(world.effects()) > 40)
    old.stop()
    world.wait_for_effects(105)
    wait_for(lambda: not StoredEvent.objects.filter(state="waiting") and not world.pending())
    world.assert_in_order(105)
    assert (set(world.effects(column="type")), DeadLetter.objects.count()) == ({"1", "2 EUR"}, 0)
