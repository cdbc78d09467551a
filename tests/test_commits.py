"""Every commit waits for the disk, also one that begins the next event's transaction."""

from dataclasses import dataclass

import pytest
from django.db import connection, transaction

from streams_app import Stream, signals
from streams_app.db.dialects import dialect_of
from streams_app.models import DeadLetter, ProcessedEvent
from tests.probe.models import Effect, Item
from tests.world import on_postgres, publish_numbers, several_writers

pytestmark = several_writers


@pytest.fixture(autouse=True)
def chained(monkeypatch):
    """What came of each try to chain."""
    dialect = type(dialect_of(connection))
    results, chain = [], dialect.commit_and_chain

    def note(*arguments):
        results.append(chain(*arguments))
        return results[-1]

    monkeypatch.setattr(dialect, "commit_and_chain", note)
    return results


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


@on_postgres
def test_every_commit_waits_for_the_disk(world, modes, chained):
    (stream := Stream("s")).handler("t", group="g")(effect)
    publish_numbers(stream, range(60))
    world.burst("-v0")
    assert modes() == ["on"] * 60
    assert chained


@on_postgres
@pytest.mark.parametrize("handler", [{}, {"batch": 5}, {"atomic": False}])
def test_commits_of_concurrent_handlers_and_of_retries_wait_too(world, modes, handler):
    stream = world.declare(options={"concurrency": 4, "breaker": False}, **handler)
    publish_numbers(stream, range(4), keys=4, fails=1)
    publish_numbers(stream, range(4, 30), keys=8)
    world.burst("-v0")
    assert (set(world.effects()), set(modes())) == (set(range(30)), {"on"})


def test_a_signal_comes_before_the_next_handler_and_outside_its_transaction(world):
    stream, seen = Stream("s"), []
    stream.handler("t", group="g")(lambda event: seen.append(f"start {event.data['n']}"))

    def note(event, **kwargs):
        seen.append(f"signal {event.data['n']} {connection.in_atomic_block}")

    signals.event_processed.connect(note)
    publish_numbers(stream, range(40))
    world.burst("-v0")
    assert seen == [line for n in range(40) for line in (f"start {n}", f"signal {n} False")]


def test_chained_events_keep_their_own_transactions(world, chained):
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
    world.burst("-v0")
    good = [n for n in range(60) if n % 10 not in (7, 9)]
    assert world.effects() == good
    assert sorted(map(int, ProcessedEvent.objects.values_list("business_id", flat=True))) == good
    causes = [row.cause.split()[0] for row in DeadLetter.objects.order_by("id")]
    assert causes == ["ValueError", "IntegrityError"] * 6
    assert chained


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
    world.burst("-v0")
    world.assert_in_order(60)


def test_an_orm_cache_sees_the_end_of_every_transaction(world, monkeypatch):
    """Django-cachalot and django-cacheops invalidate when the outermost block commits."""
    stream, exit_block, counts = Stream("s"), transaction.Atomic.__exit__, []
    stream.handler("t", group="g")(effect)
    publish_numbers(stream, range(30))

    def note_commit(block, *error):
        exit_block(block, *error)
        counts.append(Effect.objects.count())

    monkeypatch.setattr(transaction.Atomic, "__exit__", note_commit)
    world.burst("-v0")
    assert set(counts) >= set(range(1, 31))


def test_an_event_that_fails_before_its_handler_is_not_stored_in_the_chained_transaction(
    world, chained
):
    stream = Stream("s")

    @stream.event("t")
    @dataclass
    class Fickle:
        n: int

        def __post_init__(self):
            if self.n == 1 and chained:
                raise ValueError

    @stream.handler(Fickle, group="g", batch=10, max_attempts=1)
    def handle(events):
        (event,) = events
        Effect.objects.create(group="g", n=event.data.n)

    stream.publish_many([Fickle(0), Fickle(1)])
    world.burst("-v0")
    assert (world.effects(), DeadLetter.objects.count(), len(chained)) == ([0], 1, 1)
