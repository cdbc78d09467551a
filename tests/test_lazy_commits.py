"""Quick handlers share the wait for the disk, and a crash of the database still loses nothing."""

import pytest
from django.db import connection, transaction

from streams_app import Stream, signals
from streams_app.consumer import dedup, user_code
from streams_app.models import DeadLetter, ProcessedEvent
from streams_app.runtime.leader.audit_groups import Auditor
from tests.probe.models import Effect, Item
from tests.world import on_postgres, publish_numbers

pytestmark = on_postgres


@pytest.fixture(autouse=True)
def never_slow(monkeypatch):
    """A busy machine must not decide which commits are lazy."""
    monkeypatch.setattr(user_code, "QUICK", 60)


@pytest.fixture
def modes(world):
    """The `synchronous_commit` that each effect's transaction had when it committed."""
    with connection.cursor() as cursor:
        cursor.execute(
            """CREATE FUNCTION note_mode() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                UPDATE probe_effect SET type = current_setting('synchronous_commit')
                WHERE id = NEW.id; RETURN NULL; END $$;
            CREATE CONSTRAINT TRIGGER note_mode AFTER INSERT ON probe_effect
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note_mode()"""
        )
    yield lambda: world.effects(column="type")
    connection.cursor().execute("DROP FUNCTION note_mode CASCADE")


def effect(event):
    Effect.objects.create(group="g", key=event.key, n=event.data["n"])


def test_only_a_commit_that_nothing_acts_on_is_lazy(world, modes, monkeypatch):
    stream, signalled = Stream("s"), []

    @stream.handler("t", group="g")
    def handle(event):
        effect(event)
        monkeypatch.setattr(user_code, "QUICK", 0 if event.data["n"] == 3 else 60)
        if event.data["n"] == 1:
            stream.publish("other", {}, using="other")
        if event.data["n"] == 2:
            transaction.on_commit(list)

    def note(event, **kwargs):
        signalled.append(event.data["n"])

    signals.event_processed.connect(note)
    publish_numbers(stream, range(6))
    world.burst()
    assert modes() == ["off", "on", "on", "on", "off", "off"]
    assert signalled == list(range(6))


def test_flush_each_waits_for_every_commit(world, modes):
    (stream := Stream("s")).group("g", flush_each=True)
    stream.handler("t", group="g")(effect)
    publish_numbers(stream, range(6))
    world.burst()
    assert modes() == ["on"] * 6


def test_chained_events_keep_their_own_transactions(world):
    """Among them are a duplicate, a failure, and a foreign key that fails only at the commit."""
    stream = Stream("s")

    @stream.handler("t", group="g", max_attempts=1)
    def handle(event):
        effect(event)
        if event.data["n"] % 10 == 7:
            raise ValueError
        if event.data["n"] % 10 == 9:
            Item.objects.create(code=event.key, owner_id=404)

    for n in range(60):
        for _ in range(2 if n % 10 == 4 else 1):
            stream.publish("t", {"n": n}, business_id=n)
    world.burst()
    good = [n for n in range(60) if n % 10 not in (7, 9)]
    assert world.effects() == good
    assert sorted(map(int, ProcessedEvent.objects.values_list("business_id", flat=True))) == good
    causes = [row.cause.split()[0] for row in DeadLetter.objects.order_by("id")]
    assert causes == ["ValueError", "IntegrityError"] * 6


def test_stopping_leaves_no_dedup_row_that_was_written_ahead(world):
    stream, workers = Stream("s"), []

    @stream.handler("t", group="g")
    def handle(event):
        effect(event)
        if event.data["n"] == 30 and workers:
            workers.pop().worker.stopping.set()

    workers.append(world.background())
    publish_numbers(stream, range(60))
    world.wait_for_effects(31)
    world.stop_all()
    assert ProcessedEvent.objects.count() == 31
    world.burst()
    world.assert_in_order(60)


def test_nothing_is_acknowledged_or_signalled_that_the_database_has_undone(world):
    """As after a backend's crash, which changes nothing else that a worker could see."""
    stream, signalled, undone = Stream("s"), [], []

    @stream.handler("t", group="g")
    def handle(event):
        effect(event)
        earlier = event.data["n"] - 1
        if earlier >= 20 and earlier not in signalled and not undone:
            undone.append(earlier)
            ProcessedEvent.objects.filter(business_id=earlier).delete()
            Effect.objects.filter(n=earlier).delete()

    def note(event, **kwargs):
        signalled.append(event.data["n"])

    signals.event_processed.connect(note)
    stream.publish_many({"type": "t", "data": {"n": n}, "business_id": n} for n in range(60))
    world.burst()
    assert (len(undone), sorted(world.effects())) == (1, list(range(60)))
    assert signalled.count(undone[0]) == 1


def test_a_duplicate_is_not_acknowledged_on_a_row_that_the_database_has_undone(world, monkeypatch):
    """The row was another worker's, and not yet flushed when this one found it."""
    stream, find = Stream("s"), dedup.find
    stream.handler("t", group="g")(effect)
    stream.publish("t", {"n": 0}, business_id="a")
    world.burst()

    def find_and_then_lose(deliveries):
        if found := find(deliveries):
            monkeypatch.setattr(dedup, "find", find)
            ProcessedEvent.objects.all().delete()
            Effect.objects.all().delete()
        return found

    monkeypatch.setattr(dedup, "find", find_and_then_lose)
    monkeypatch.setattr(Auditor, "follow", lambda *arguments: (None, False))  # It would mend this.
    stream.publish("t", {"n": 0}, business_id="a")
    world.burst()
    assert (dedup.find, world.effects()) == (find, [0])


def test_an_orm_cache_sees_the_end_of_every_transaction(world, monkeypatch):
    """Django-cachalot and django-cacheops invalidate when the outermost block commits."""
    stream, exit_block, counts = Stream("s"), transaction.Atomic.__exit__, []
    stream.handler("t", group="g")(effect)
    publish_numbers(stream, range(30))

    def note_commit(block, *error):
        exit_block(block, *error)
        counts.append(Effect.objects.count())

    monkeypatch.setattr(transaction.Atomic, "__exit__", note_commit)
    world.burst()
    assert set(counts) >= set(range(1, 31))
