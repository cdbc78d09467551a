"""Worker processes that die, freeze or hang."""

import signal

import pytest

from streams_app.models import DeadLetter, Lease, ProcessedEvent, StoredEvent
from tests.world import publish_numbers, several_writers
from tools.processes import wait_for


def test_killed_between_commit_and_acknowledgement(world):
    latch = world.latch()
    world.declare().publish("t", {"n": 0, "crash_after_commit": True, **latch.counted})
    assert world.worker("--burst").wait() == -signal.SIGKILL
    assert (world.effects(), len(world.pending())) == ([0], 1)
    assert world.worker("--burst").wait() == 0
    assert (world.effects(), world.pending(), latch.calls) == ([0], [], 1)


def test_a_dead_workers_entries_are_claimed_and_a_live_ones_are_not(world):
    world.configure(CLAIM_AFTER=2)
    latch = world.latch()
    world.declare(atomic=False).publish("t", {"n": 0, **latch.data})
    first = world.worker("--name", "first")
    latch.entered()
    world.background(name="second")
    # Heartbeats keep the entry for longer than CLAIM_AFTER.
    seen = set()
    wait_for(lambda: seen.add(Lease.objects.get(name="worker:first").expires_at) or len(seen) > 7)
    assert (latch.calls, world.pending()[0]["consumer"]) == (1, b"first")
    first.kill()
    latch.entered(2)
    assert StoredEvent.objects.get().attempts == 1
    latch.open()
    wait_for(lambda: ProcessedEvent.objects.exists() and not StoredEvent.objects.exists())


def run_until_it_survives(world, *arguments):
    codes = []
    while not codes or codes[-1] != 0:
        assert len(codes) < 8
        codes.append(world.worker("--burst", *arguments).wait())
    return codes[:-1]


def test_an_event_that_kills_workers_is_isolated_and_its_neighbours_are_not_blamed(world):
    world.declare(group="bystander", max_attempts=1)
    stream, latch = world.declare(max_attempts=1, on_dead=True), world.latch()
    publish_numbers(stream, range(10), keys=3)
    stream.publish(
        "t", {"only": "g", "crashes": 99, **latch.counted}, key="k0", business_id="poison"
    )
    publish_numbers(stream, range(10, 20), keys=3)
    world.relay()
    assert run_until_it_survives(world) == [-signal.SIGKILL] * 3
    row = DeadLetter.objects.get()
    assert (row.business_id, row.cause) == ("poison", "WorkerCrashed")
    assert world.effects("on_dead", "type") == ["WorkerCrashed"]
    world.assert_in_order(20)
    assert world.effects("bystander", "attempt") == [1] * 21


@pytest.mark.slow
def test_an_on_dead_that_kills_workers_is_given_up(world):
    world.declare(max_attempts=1, on_dead=True).publish("t", {"fails": 9, "on_dead_crashes": True})
    assert len(run_until_it_survives(world)) == 4
    assert "on_dead also ended its process" in DeadLetter.objects.get().error


@pytest.mark.slow
def test_in_a_burst_a_handler_past_its_timeout_ends_the_process_and_uses_an_attempt(world):
    world.declare(timeout=0.5, max_attempts=2, on_dead=True).publish("t", world.latch().data)
    assert run_until_it_survives(world) == [70, 70]
    assert "ran past its timeout" in world.processes[0].log
    assert "in wait_for" in world.processes[0].log
    assert DeadLetter.objects.get().cause.startswith("HandlerTimeout")
    assert (world.effects(), world.effects("on_dead", "type")) == ([], ["HandlerTimeout"])


@pytest.mark.slow
def test_a_handler_that_hangs_inside_the_log_still_ends_the_process(world):
    world.declare(timeout=0.5).publish("t", {"holds_the_log": True, **world.latch().data})
    assert world.worker("--burst").wait() == 70


@several_writers
@pytest.mark.slow
def test_the_database_ends_a_frozen_workers_transaction(world):
    world.configure(CLAIM_AFTER=1)
    stream, latch = world.declare(timeout=2), world.latch()
    publish_numbers(stream, [0], **latch.data)
    publish_numbers(stream, [1])
    frozen = world.worker()
    latch.entered()
    frozen.signal_all(signal.SIGSTOP)
    latch.open()
    world.worker()
    world.wait_for_effects(2)
    frozen.signal_all(signal.SIGCONT)
    frozen.stop()
    assert (world.effects(), world.effects(column="attempt")) == ([0, 1], [1, 1])


def test_a_handler_that_returns_after_its_timeout_loses_nothing(world):
    latch = world.latch()
    world.declare(timeout=0.5).publish("t", {"n": 0, **latch.data})
    worker = world.worker("--burst", environment={"TEST_IMPORT": "tests.probe.unrecorded_timeout"})
    worker.logged("ran past its timeout")
    latch.open()
    assert (worker.wait(), world.effects(), len(world.pending())) == (70, [], 1)
    world.burst()
    assert world.effects() == [0]
