import pytest
from django.core.management import CommandError
from django.db.models import F

from streams_app import Stream
from streams_app.core import clock
from streams_app.models import DeadLetter, GroupRecord, OutboxEvent, ProcessedEvent, StoredEvent
from streams_app.runtime.leader import housekeeping
from streams_app.runtime.leader.audit_groups import Auditor
from streams_app.runtime.leader.housekeeping import Housekeeper
from tests.world import publish_numbers
from tools.processes import wait_for

LONG_AGO = clock.now() - 40 * 86400 * clock.SECOND


def test_a_stream_keeps_its_newest_entries_and_is_not_taken_for_lost(world, caplog):
    publish_numbers(world.declare(stream={"keep": 50}, batch=200), range(600))
    world.burst()
    assert 50 <= world.state().length < 200
    assert world.entries()[-1]["data"] == '{"n":599}'
    world.burst()
    assert "lost data" not in caplog.text


def test_a_running_worker_keeps_house(world):
    world.configure(HOUSEKEEPING_EVERY=0.1, KEEP_OUTBOX=0)
    publish_numbers(world.declare(stream={"keep": 1}, batch=200), range(400))
    world.background()
    world.wait_for_effects(400)
    wait_for(lambda: world.state().length < 150 and not OutboxEvent.objects.exists())
    world.assert_in_order(400)


@pytest.mark.parametrize("laggard", ["missing", "unread", "pending"])
def test_nothing_goes_while_a_known_group_needs_it(world, caplog, laggard):
    world.configure(KEEP_OUTBOX=0, ALERT_AGE=0)
    world.declare(group="slow", stream={"keep": 10}, batch=200)
    stream = world.declare(stream={"keep": 10}, batch=200)
    world.command("migrate", "-v0")
    publish_numbers(stream, range(400), keys=400)
    world.relay()
    if laggard == "unread":
        world.redis().xgroup_create("s", "slow", "0")
    if laggard == "pending":
        world.redis().xack("s", "slow", *world.strand(400, group="slow")[1:])
    world.burst("--group", "g")
    assert (world.state().length, OutboxEvent.objects.count()) == (400, 400)
    assert "Group 'slow' keeps s from being trimmed" in caplog.text
    assert "stream_group retire s slow" in world.command("stream_status")

    with pytest.raises(CommandError, match="--force"):
        world.command("stream_group", "retire", "s", "slow")
    world.command("stream_group", "retire", "s", "slow", "--force")
    world.forget_declarations()
    world.declare(stream={"keep": 10})
    world.burst()
    assert (world.state().length < 150, OutboxEvent.objects.count()) == (True, 0)
    assert list(GroupRecord.objects.values_list("name", flat=True)) == ["g"]


def test_a_stream_without_groups_is_kept_by_age(world, caplog):
    publish_numbers(Stream("s", keep=1), range(400))
    world.relay()
    assert (world.state().length, OutboxEvent.objects.count()) == (400, 400)
    world.configure(KEEP_OUTBOX=0)
    world.relay()
    world.relay()
    assert (world.state().length < 150, OutboxEvent.objects.count()) == (True, 0)
    assert "lost data" not in caplog.text


def test_a_quiet_stream_has_fewer_turns_and_a_changed_one_the_next(world):
    stream, housekeeper = world.declare(), Housekeeper()
    publish_numbers(stream, [0])
    world.burst()
    housekeeper.run_round()

    def rounds_until_pruned():
        row = OutboxEvent.objects.filter(event_id=stream.publish("t", {}).id)
        row.update(state=OutboxEvent.State.CANCELLED)
        for rounds in range(1, 20):
            housekeeper.run_round()
            if not row.exists():
                return rounds
        return None

    assert rounds_until_pruned() == housekeeping.QUIET_TURNS + 1
    publish_numbers(stream, [1])
    world.relay()
    assert rounds_until_pruned() == 1


def test_unsent_and_scheduled_rows_are_never_pruned(world):
    world.configure(KEEP_OUTBOX=0)
    stream = world.declare()
    publish_numbers(stream, [0])
    world.burst()
    stream.publish("t", {})
    stream.publish("t", {}, delay=3600)
    stream.publish("t", {}, business_id="cancelled", delay=3600)
    stream.cancel("t", "cancelled")
    wait_for(lambda: not Housekeeper().run_round() and OutboxEvent.objects.count() == 2)
    assert {row.get_state_display() for row in OutboxEvent.objects.all()} == {"unsent", "scheduled"}


@pytest.mark.parametrize(
    ("setting", "left"), [({}, {"given"}), ({"KEEP_BUSINESS_IDS": 86400}, set())]
)
def test_old_dedup_rows_and_decided_dead_letters_go_but_open_ones_stay(world, setting, left):
    world.configure(**setting)
    stream = world.declare(max_attempts=1)
    stream.publish("generated", {})
    stream.publish("given", {}, business_id="b")
    stream.publish("dead", {"fails": 1})
    stream.publish("discarded", {"fails": 1})
    world.burst()
    world.command("stream_dlq", "discard", "--all", "--type", "discarded")
    ProcessedEvent.objects.update(processed_at=LONG_AGO)
    StoredEvent.objects.update(updated_at=LONG_AGO)
    # While the outbox could resend an event as old as that, its dedup row is needed.
    OutboxEvent.objects.update(time=LONG_AGO)
    world.burst()
    assert (ProcessedEvent.objects.count(), StoredEvent.objects.count()) == (2, 2)
    OutboxEvent.objects.update(time=F("created_at"))
    world.burst()
    assert set(ProcessedEvent.objects.values_list("type", flat=True)) == left
    assert StoredEvent.objects.get().type == DeadLetter.objects.get().type == "dead"


def test_a_dedup_row_stays_while_its_entry_is_in_the_stream(world):
    world.declare(stream={"key_field": "n"})
    world.redis().xadd("s", {"n": 0}, id=f"{LONG_AGO // 1000}-0")
    world.burst()
    ProcessedEvent.objects.update(processed_at=LONG_AGO + 1)
    world.burst()
    world.redis().xgroup_destroy("s", "g")
    world.burst()
    assert world.effects() == [0]


def test_only_departed_consumers_with_nothing_pending_are_removed(world):
    world.configure(CLAIM_AFTER=0.5)
    publish_numbers(world.declare(), range(2))
    world.relay()
    world.strand(consumer="holding")
    world.redis().xack("s", "g", *world.strand(consumer="departed"))

    def consumers():
        Housekeeper().run_round()
        return [info["name"] for info in world.redis().xinfo_consumers("s", "g")]

    wait_for(lambda: consumers() == [b"holding"])
    assert len(world.pending()) == 1


@pytest.mark.parametrize("burst", [True, False])
@pytest.mark.slow
def test_a_redis_that_is_full_of_acknowledged_entries_heals(world, own_redis, burst):
    own_redis.call("CONFIG", "SET", "maxmemory", "8mb")
    publish_numbers(world.declare(batch=100), range(2000), keys=5, text="x" * 10_000)
    world.burst() if burst else world.background()
    world.wait_for_effects(2000)
    world.assert_in_order(2000)


def test_a_stream_that_nobody_reads_cannot_fill_redis_for_the_others(world, own_redis):
    own_redis.call("CONFIG", "SET", "maxmemory", "8mb")
    publish_numbers(Stream("a"), range(1500), text="x" * 10_000)
    publish_numbers(world.declare(), range(3))
    world.burst()
    assert world.effects() == [0, 1, 2]


def test_business_ids_expire_though_the_stream_is_short_and_a_partition_quiet(world):
    stream = world.declare(stream={"partitions": 4})
    world.configure(KEEP_BUSINESS_IDS=0, KEEP_OUTBOX=0)
    stream.publish("t", {"n": 0}, business_id="b")
    wait_for(lambda: world.burst() or not ProcessedEvent.objects.exists())
    key = next(key for key in (f"s:{n}" for n in range(4)) if world.entries(key))
    world.redis(key).xgroup_destroy(key, "g")
    stream.publish("t", {"n": 1}, business_id="b")
    world.burst()
    assert world.effects() == [0, 1]


def test_an_expired_business_id_stays_until_its_repeats_are_audited(world, monkeypatch):
    stream = world.declare()
    for _ in range(2):
        stream.publish("t", {"n": 0}, business_id="b")
    with monkeypatch.context() as lagging:
        lagging.setattr(Auditor, "_has_time", lambda self: False)
        world.burst()
        OutboxEvent.objects.earliest("id").delete()
        OutboxEvent.objects.update(time=clock.ago(60))
        ProcessedEvent.objects.update(processed_at=clock.ago(86400 + 30))
        world.configure(KEEP_BUSINESS_IDS=86400)
        world.burst()
    world.burst()
    assert (world.effects(), ProcessedEvent.objects.count()) == ([0], 0)
    assert "Everything is accounted for" in world.command("stream_audit")


def test_dedup_rows_stay_while_an_outbox_is_down(world, monkeypatch):
    world.declare().publish("t", {}, using="other")
    world.burst()
    ProcessedEvent.objects.update(processed_at=LONG_AGO)
    monkeypatch.setattr(housekeeping, "outbox_aliases", lambda: ["default"])
    Housekeeper().run_round()
    assert ProcessedEvent.objects.count() == 1
