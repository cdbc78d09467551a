"""Every read, claim and statement is bounded in bytes, from the first one on."""

import pytest
from django.db import connection

from streams_app import Stream
from streams_app.core.chunks import MIB, bounded
from streams_app.models import StoredEvent
from tests.world import publish_numbers

LARGE = "x" * 500_000


@pytest.mark.parametrize("source", ["new", "after small ones", "released", "stored"])
@pytest.mark.slow
def test_a_batch_of_large_events_holds_a_few_megabytes(world, source):
    stream, sizes, numbers = Stream("s"), [], []

    @stream.handler("t", group="g", batch=500, backoff=[3600])
    def handle(events):
        if source == "stored" and events[0].data["n"] == 0 and events[0].attempt == 1:
            raise ValueError
        sizes.append(sum(len(event.data["text"]) for event in events))
        numbers.extend(event.data["n"] for event in events)

    small = 600 if source == "after small ones" else 1
    publish_numbers(stream, range(small), text="")
    publish_numbers(stream, range(small, small + 60), text=LARGE)
    world.relay()
    if source == "released":
        world.redis().xclaim("s", "g", "x", 0, world.strand(61), time=1, retrycount=0, justid=True)
    world.burst()
    StoredEvent.objects.filter(attempts=1).update(due_at=0)
    world.burst()
    assert numbers == list(range(small + 60))
    assert 2 * len(LARGE) <= max(sizes) < 14 * MIB


def test_publish_many_is_cut_into_statements_that_any_server_takes(db):
    sizes = []

    def measure(execute, sql, params, *rest):
        sizes.append(sum(len(value) for value in params or () if isinstance(value, str)))
        return execute(sql, params, *rest)

    with connection.execute_wrapper(measure):
        publish_numbers(Stream("s"), range(40), text=LARGE)
    assert sum(sizes) > 40 * len(LARGE)
    assert max(sizes) < 5 * MIB


def test_chunks_respect_both_limits_and_never_drop_a_large_item():
    chunks = bounded([1, 1, 1, 1, 9, 3, 2, 1], int, most_items=3, most_bytes=5)
    assert list(chunks) == [[1, 1, 1], [1], [9], [3, 2], [1]]
