"""A business ID is still recognised once its dedup row has been compacted."""

from datetime import timedelta

import pytest
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.urls import reverse
from django.utils import timezone

from streams_app import Stream, context
from streams_app.db import inbox
from streams_app.models import CompactedEvent, DeadLetter, GroupRecord, OutboxEvent, ProcessedEvent
from streams_app.runtime.leader import batches
from streams_app.runtime.leader.compact_dedup import compact
from tests.world import numbers, on_mysql, recorder


@pytest.fixture
def age(world):
    """Return a function that lets some days pass, in a project that upgraded a year ago."""
    migrations = MigrationRecorder(connection).migration_qs.filter(app="streams_app")
    migrations.update(applied=timezone.now() - timedelta(days=365))

    def age(days=40):
        """The entries that Redis holds keep their times."""
        world.configure(KEEP_OUTBOX=0)
        world.burst()
        assert not OutboxEvent.objects.exists()
        ProcessedEvent.objects.update(processed_at=timezone.now() - timedelta(days=days))
        world.burst()

    yield age
    migrations.update(applied=timezone.now())


def counts():
    return ProcessedEvent.objects.count(), CompactedEvent.objects.count()


@pytest.mark.parametrize(
    "handler", [{}, {"batch": 10}, {"atomic": False}, {"once_per": "n"}, {"debounce": 0.01}]
)
def test_a_repeat_of_a_compacted_id_is_a_duplicate(world, age, handler, monkeypatch):
    monkeypatch.setattr(batches, "BATCH", 2)
    stream = world.declare(**handler)

    def publish(numbers):
        for n in numbers:
            with context(tenant="acme" if n % 2 else None):
                stream.publish("t", {"n": n}, business_id=f"payment-{n}")
        world.background()
        world.wait_for_effects(len(numbers))
        world.stop_all()

    publish(range(5))
    age()
    assert counts() == (0, 5)
    assert "payment" not in repr(list(CompactedEvent.objects.values()))
    publish(range(6))
    world.burst()
    assert (sorted(world.effects()), counts()) == (list(range(6)), (1, 5))
    assert not DeadLetter.objects.exists()
    world.command("stream_audit")


def test_a_repeat_that_waited_in_its_key_queue_is_a_duplicate_too(world, age):
    stream = world.declare(max_attempts=1)
    stream.publish("t", {"n": 0}, business_id="b", key="k")
    age()
    stream.publish("t", {"n": 1, "fails": 1}, key="k")
    stream.publish("t", {"n": 0}, business_id="b", key="k")
    world.burst()
    world.command("stream_dlq", "discard", "--all")
    world.burst()
    assert (world.effects(), counts()) == ([0], (0, 1))


def test_other_data_is_a_conflict_and_applying_it_leaves_the_first_on_record(world, age):
    stream = world.declare()
    stream.publish("t", {"n": 0}, business_id="b")
    age()
    stream.publish("t", {"n": 1}, business_id="b")
    world.burst()
    assert "with different data, long ago" in DeadLetter.objects.get().error
    world.command("stream_dlq", "replay", "--all")
    for _ in range(2):
        world.burst()
        stream.publish("t", {"n": 0}, business_id="b")
        age()
    assert (world.effects(), counts(), DeadLetter.objects.count()) == ([0, 1], (0, 1), 0)


def test_a_once_per_value_is_found_after_its_handler_has_other_types(world, age):
    seen = recorder(stream := Stream("s"), "order.*", once_per="n")
    stream.publish("order.paid", {"n": 0})
    age()
    world.forget_declarations()
    again = recorder(stream := Stream("s"), "order.paid", once_per="n")
    for n in range(2):
        stream.publish("order.paid", {"n": n})
    world.burst()
    assert (numbers(seen), numbers(again)) == ([0], [1])


@pytest.mark.parametrize(("days", "left"), [(20, (1, 0)), (40, (0, 1)), (400, (1, 0))])
def test_young_rows_and_those_from_before_the_upgrade_stay_whole(world, age, days, left):
    world.declare().publish("t", {"n": 0}, business_id="b")
    age(days)
    assert counts() == left


def test_compacted_ids_expire_with_keep_business_ids(world, age):
    stream = world.declare()
    stream.publish("t", {"n": 0}, business_id="b")
    age()
    for keep, left in [("50d", 1), ("35d", 0)]:
        world.configure(KEEP_BUSINESS_IDS=keep)
        world.burst()
        assert counts() == (0, left)


def test_a_whole_batch_of_them_expires(world):
    world.declare()
    world.configure(KEEP_BUSINESS_IDS="35d")
    old = {"stream": "s", "processed_at": timezone.now() - timedelta(days=40), "attempt": 1}
    rows = [CompactedEvent(business_hash=n, scope_hash=0, data_hash=0, **old) for n in range(1500)]
    new = old | {"processed_at": timezone.now()}
    rows.append(CompactedEvent(business_hash=7, scope_hash=1, data_hash=0, **new))
    CompactedEvent.objects.bulk_create(rows)
    world.burst()
    assert counts() == (0, 1)


@pytest.mark.parametrize("was_compacted", [False, True])
def test_a_reapply_of_old_entries_leaves_their_key_on_its_newest(world, age, was_compacted):
    """Their rows stay whole while Redis holds them, but a producer can hand them over later."""
    world.declare()
    world.burst()
    GroupRecord.objects.update(registered_at=timezone.now() - timedelta(days=100))
    sent = timezone.now() - timedelta(days=41)
    for n, more in enumerate([{}, {"businessid": "b"}]):
        fields = {"specversion": "1.0", "source": "other", "type": "t", "subject": "k", **more}
        fields |= {"id": f"e{n}", "data": f'{{"n":{n}}}', "time": sent.isoformat()}
        world.redis().xadd("s", fields, id=f"{sent.timestamp():.0f}000-{n}")
    age()
    assert counts()[1] == 0
    if was_compacted:
        compact(ProcessedEvent.objects.filter(business_id="b"))
    world.command("stream_replay", "s", "g", "--since", "60d", "--reapply")
    world.burst()
    assert world.effects() == ([0, 1] if was_compacted else [0, 1, 0, 1])


@on_mysql
def test_the_two_tables_may_differ_in_collation(world):
    cursor, change = connection.cursor(), "CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_"
    cursor.execute(f"ALTER TABLE {inbox.COMPACTED} {change}unicode_520_ci")
    world.declare().publish("t", {"n": 0}, business_id="b")
    world.burst()
    assert world.effects() == [0]


def test_a_compaction_that_fails_half_way_loses_no_row(world, age, monkeypatch):
    world.declare().publish("t", {"n": 0}, business_id="b")
    monkeypatch.setattr(
        "streams_app.runtime.leader.compact_dedup.raw_delete",
        lambda rows: connection.cursor().execute(f"SELECT * FROM {inbox.COMPACTED} WHERE"),
    )
    age()
    assert counts() == (1, 0)


@pytest.mark.parametrize("is_trimmed", [False, True])
def test_the_timeline_still_says_that_an_id_was_applied(world, age, admin_client, is_trimmed):
    for group in ("g", "other"):
        world.declare(group=group, stream={"business_id_field": "n"})
    long_ago = timezone.now() - timedelta(days=41)
    world.redis().xadd("s", {"n": 17}, id=f"{long_ago.timestamp():.0f}000-0")
    age()
    if is_trimmed:
        world.redis().xtrim("s", maxlen=0, approximate=False)
        world.burst()
    page = admin_client.get(reverse("admin:streams_app_timeline_changelist"), {"q": "17"})
    assert counts() == ((0, 2) if is_trimmed else (2, 0))
    assert [story["business_id"] for story in page.context["stories"]] == ["17"]
    assert page.text.count(">processed<") == 2
