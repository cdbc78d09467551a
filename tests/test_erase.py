import pytest
from django.apps import apps
from django.core.management import CommandError

from streams_app import Reject, Stream
from streams_app.consumer.stored import requeue
from streams_app.models import (
    DeadLetter,
    ErasedRange,
    HandlerState,
    OperatorAction,
    OutboxEvent,
    ProcessedEvent,
    StoredEvent,
)
from streams_app.operations.erase import Eraser
from streams_app.runtime.leader.housekeeping import Housekeeper
from tests.world import in_thread, publish_numbers, several_writers
from tools.processes import wait_for

KEY, ADDRESS = "ann@example.com", "1 Rose Lane"
ERASE = ("stream_erase", "--key", KEY)


def everything_stored(world):
    models = [m for m in apps.get_app_config("streams_app").get_models() if m._meta.managed]
    rows = [list(m._base_manager.using(a).values()) for m in models for a in ("default", "other")]
    keys = [key.decode() for node in world.topology.primaries() for key in node.call("KEYS", "*")]
    return repr([rows, [world.entries(key) for key in keys]])


def test_nothing_of_the_key_stays_or_comes_back(world, admin_client, caplog):
    stream, seen = Stream("s", partitions=2), []

    @stream.handler("*", group="g")
    def handle(event):
        if event.type == "bad":
            raise Reject(f"Cannot deliver to {event.data['address']}")
        seen.append(event.key)

    stream.publish("t", {"address": ADDRESS}, key=KEY, business_id=KEY)
    stream.publish("t", {"address": ADDRESS}, key=KEY, using="other")
    stream.publish("bad", {"address": ADDRESS}, key=KEY)
    stream.publish("t", {"address": "2 Other Road"}, key="bob")
    world.burst()
    world.command("stream_dlq", "discard", "--all")
    stored = everything_stored(world)
    assert "WOULD ERASE" in world.command(*ERASE, "--dry-run")
    assert everything_stored(world) == stored

    report = world.command(*ERASE)
    assert all(place in report for place in ("outboxevent on other", "failedevent", "s:dlq"))
    assert OperatorAction.objects.get(action="erase").count > 5
    for page in ("outboxevent/", "processedevent/", f"timeline/?q={KEY}"):
        assert admin_client.get(f"/admin/streams_app/{page}").status_code == 200
    for _ in ("at once", "after recovery"):
        stored = everything_stored(world)
        assert KEY not in stored and ADDRESS not in stored and "2 Other Road" in stored
        world.flush()
        world.burst()
    stream.publish("t", {"address": ADDRESS}, key=KEY, business_id=KEY)
    world.burst()
    assert sorted(seen) == [KEY, KEY, "bob"]
    assert "Everything is accounted for" in world.command("stream_audit")


@pytest.mark.parametrize("state", ["unsent", "unread", "pending", "waiting", "dead letter"])
@pytest.mark.sampled(3)
def test_what_a_group_has_yet_to_apply_needs_force(world, caplog, state):
    stream = world.declare(max_attempts=1 + (state == "waiting"), backoff=[3600])
    world.burst()
    stream.publish("t", {"address": ADDRESS, "fails": 1}, key=KEY)
    if state != "unsent":
        world.burst() if state in ("waiting", "dead letter") else world.relay()
    if state == "pending":
        world.strand()
    assert state in world.command(*ERASE, "--dry-run")
    with pytest.raises(CommandError, match="--force"):
        world.command(*ERASE)
    assert ADDRESS in everything_stored(world)
    world.command(*ERASE, "--force")
    stream.publish("t", {"n": 1}, key=KEY)
    world.burst()
    assert (world.effects(), DeadLetter.objects.count(), world.pending()) == ([1], 0, [])
    assert ADDRESS not in everything_stored(world) and "lost data" not in caplog.text


def test_other_producers_entries_go_too_and_other_streams_can_be_spared(world):
    world.declare(stream={"key_field": "email"})
    Stream("spared").publish("t", {}, key=KEY)
    world.redis().xadd("s", {"email": KEY})
    world.burst()
    world.command(*ERASE, "--stream", "s")
    assert (world.entries(), len(world.entries("spared"))) == ([], 1)
    assert "Nothing is stored" in world.command("stream_erase", "--key", "nobody")


def test_an_entry_that_lands_after_its_row_was_erased_is_skipped(world):
    world.declare().publish("t", {"n": 0}, key=KEY)
    world.relay()
    OutboxEvent.objects.update(state=OutboxEvent.State.ERASED)
    world.burst()
    assert (world.effects(), DeadLetter.objects.count()) == ([], 0)


@pytest.mark.parametrize("group", ["g", None])
def test_max_age_trims_only_what_no_group_needs(world, caplog, group):
    publish_numbers(world.declare(group=group, stream={"max_age": 0.01}), range(3))
    world.command("migrate", "-v0")
    world.relay()
    if group:
        Housekeeper().run_round()
        assert len(world.entries()) == 3
    wait_for(lambda: (world.burst() if group else world.relay()) or not world.entries())
    assert "lost data" not in caplog.text


@several_writers
@pytest.mark.parametrize("handler", [{}, {"atomic": False}, {"batch": 5}])
@pytest.mark.parametrize("then", ["fails", "succeeds"])
@pytest.mark.sampled(5)
def test_a_running_handler_brings_nothing_back(world, handler, then):
    stream, latch = world.declare(**handler), world.latch()
    data = {"address": ADDRESS, "fails": int(then == "fails"), **latch.data}
    stream.publish("t", data, key=KEY, business_id=KEY)
    world.background()
    latch.entered()
    world.command(*ERASE, "--force")
    latch.open()
    stream.publish("t", {"n": 1}, key="bob")
    wait_for(lambda: world.effects(key="bob"))
    stored = everything_stored(world)
    assert KEY not in stored and ADDRESS not in stored and latch.calls == 1
    assert len(world.effects(key=KEY)) == ("atomic" in handler)


@several_writers
@pytest.mark.parametrize("handler", [{}, {"atomic": False}, {"on_dead": True}])
@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.sampled(5)
def test_a_running_handler_that_rejects_its_event_leaves_no_dead_letter(world, handler, is_stored):
    stream, latch = world.declare(backoff=[3600], **handler), world.latch()
    data = {"address": ADDRESS, "broken_until": "/nonexistent", **latch.data}
    if is_stored:
        stream.publish("t", {"fails": 1}, key=KEY)
    stream.publish("t", data, key=KEY)
    if is_stored:
        world.burst()
        StoredEvent.objects.exclude(due_at=None).update(due_at=0)
    world.background()
    latch.entered()
    assert StoredEvent.objects.exists() or not is_stored
    world.command(*ERASE, "--force")
    latch.open()
    stream.publish("t", {"n": 1}, key="bob")
    wait_for(lambda: world.effects(key="bob"))
    stored = everything_stored(world)
    assert KEY not in stored and ADDRESS not in stored
    assert (DeadLetter.objects.count(), world.effects("on_dead")) == (0, [])


@several_writers
def test_the_rest_of_a_running_batch_with_no_transaction_is_not_called_again(world):
    stream, latch = world.declare(batch=5, atomic=False), world.latch()
    stream.publish("t", {"n": 0, **latch.data}, key=KEY, business_id=KEY)
    stream.publish("t", {"n": 1}, key="bob")
    world.relay()
    world.background()
    latch.entered()
    world.command(*ERASE, "--force")
    latch.open()
    wait_for(ProcessedEvent.objects.exists)
    assert len(world.effects(key="bob")) == 1
    assert KEY not in everything_stored(world)


def test_without_force_an_event_that_comes_meanwhile_is_not_taken(world, monkeypatch):
    stream, erase = world.declare(), Eraser._erase
    stream.publish("t", {"n": 0}, key=KEY)
    world.burst()

    def publish_first(*arguments):
        stream.publish("t", {"n": 1}, key=KEY)
        world.relay()
        erase(*arguments)

    monkeypatch.setattr(Eraser, "_erase", publish_first)
    with pytest.raises(CommandError, match="more events of this key have come"):
        world.command(*ERASE)
    world.burst()
    assert world.effects() == [0, 1]


def test_what_an_old_snapshot_brings_back_is_erased_again(world, own_redis):
    stream = world.declare()
    publish_numbers(stream, range(3))
    stream.publish("t", {"n": 3, "address": ADDRESS}, key=KEY)
    world.burst()
    own_redis.call("SAVE")
    world.command(*ERASE)
    own_redis.stop()
    own_redis.start()
    assert ADDRESS in everything_stored(world)
    world.burst()
    assert ADDRESS not in everything_stored(world)
    publish_numbers(stream, range(4, 9))
    world.burst()
    own_redis.call("SAVE")
    own_redis.stop()
    own_redis.start()
    world.burst()
    assert len(world.entries()) == 5
    world.configure(KEEP_OUTBOX=0)
    world.burst()
    assert not ErasedRange.objects.exists()


@pytest.mark.parametrize("others", [1, 300])
@pytest.mark.parametrize("is_needed", [False, True])
@pytest.mark.sampled(3)
def test_the_bytes_leave_redis_once_no_group_needs_their_neighbours(
    world, own_redis, others, is_needed
):
    def is_in_a_snapshot():
        own_redis.call("CONFIG", "SET", "rdbcompression", "no")
        own_redis.call("SAVE")
        snapshot = (own_redis.folder / "dump.rdb").read_bytes()
        return ADDRESS.encode() in snapshot or KEY.encode() in snapshot

    stream = world.declare()
    publish_numbers(stream, range(others), keys=7)
    stream.publish("t", {"address": ADDRESS, "broken_until": "/nonexistent"}, key=KEY)
    world.burst()
    world.command("stream_dlq", "discard", "--all")
    publish_numbers(stream, range(others, 2 * others), keys=7)
    world.relay() if is_needed else world.burst()
    assert ("have not left Redis's memory" in world.command(*ERASE)) == is_needed
    assert is_in_a_snapshot() == is_needed
    world.burst()
    assert not is_in_a_snapshot() and "have not left" not in world.command(*ERASE)
    world.assert_in_order(2 * others)
    assert len(world.entries()) >= 2 * others - 50


@several_writers
@pytest.mark.parametrize("ordered", [False, True])
def test_a_reapply_that_has_yet_to_commit_brings_nothing_back(world, monkeypatch, ordered):
    world.declare(options={"ordered": ordered}).publish("t", {"n": 0, "at": ADDRESS}, key=KEY)
    world.burst()
    insert = requeue._insert

    def insert_and_erase(*arguments):
        insert(*arguments)
        in_thread(lambda: world.command(*ERASE)).join()

    monkeypatch.setattr(requeue, "_insert", insert_and_erase)
    world.command("stream_replay", "s", "g", "--since", "1h", "--reapply")
    assert ADDRESS not in everything_stored(world)
    world.burst()
    assert world.effects() == [0]


def test_many_erased_entries_take_no_more_neighbours_than_one(world):
    world.declare(types=["other"])
    for n in range(1200):
        entry = {"specversion": "1.0", "id": n, "type": "t"}
        world.redis().xadd("s", entry | {"subject": KEY if 600 <= n < 615 else "bob"})
    world.burst()
    world.command(*ERASE)
    assert len(world.entries()) == 1200 - 15 - 2 * 99


def test_a_group_that_only_redis_knows_needs_force_too(world):
    world.declare().publish("t", {}, key=KEY)
    world.burst()
    world.redis().xgroup_create("s", "theirs", "0")
    with pytest.raises(CommandError, match="--force"):
        world.command(*ERASE)


@pytest.mark.parametrize(
    "handler", [{"rate": "1000/s"}, {"once_per": "address"}, {"debounce": 0.01}]
)
def test_an_applied_events_destination_and_once_per_value_go_too(world, handler):
    stream = world.declare(destination="address", **handler)
    stream.publish("t", {"n": 0, "address": ADDRESS}, key=KEY)
    wait_for(lambda: world.burst() or world.effects())
    world.command(*ERASE)
    assert ADDRESS not in everything_stored(world)


def test_a_breaker_that_has_closed_keeps_no_error_that_quotes_an_event(streams):
    @(stream := Stream("s")).handler("t", group="g")
    def handle(event):
        if is_down:
            raise ConnectionError(event.data["address"])

    is_down = True
    for key in [*range(9), KEY]:
        stream.publish("t", {"address": ADDRESS if key == KEY else ""}, key=key)
    streams.drain(retries=False)
    assert ADDRESS in HandlerState.objects.get().error
    is_down = False
    streams.drain()
    assert ADDRESS not in repr(list(HandlerState.objects.values()))


@several_writers
@pytest.mark.slow
def test_a_handler_that_then_times_out_brings_nothing_back(world):
    stream, latch = world.declare(timeout=4), world.latch()
    stream.publish("t", {"address": ADDRESS, **latch.data}, key=KEY, business_id=KEY)
    world.worker()
    latch.entered()
    world.command(*ERASE, "--force")
    stream.publish("t", {"n": 1}, key="bob")
    wait_for(lambda: world.effects(key="bob"))
    stored = everything_stored(world)
    assert KEY not in stored and ADDRESS not in stored
