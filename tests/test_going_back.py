"""The database and Redis each go back in time, in any order, between the steps of a recovery."""

import logging
import os
import random
from unittest import mock

import pytest

from streams_app.broker import GroupReader
from streams_app.models import DeadLetter
from streams_app.outbox import ready
from tests.world import publish_numbers

WALKS, STEPS = int(os.environ.get("TEST_WALKS", 2)), 30
KEYS = ["s", "s:0", "s:1", "s:2"]


class Walk:
    """A number is used again once the outbox has lost it."""

    def __init__(self, world, using="default", partitions=1):
        self.world, self.using, self.published, self.groups = world, using, 0, ["g"]
        self.repartition(partitions)
        self.work()

    def repartition(self, partitions):
        self.world.forget_declarations()
        for group in self.groups:
            options = {"stream": {"partitions": partitions}, "options": {"using": self.using}}
            self.stream = self.world.declare(group=group, **options)
        self.partitions = partitions
        self.world.command("migrate", "-v0")

    def add_group(self, name):
        self.groups.append(name)
        self.repartition(self.partitions)

    def publish(self, count, keys=1):
        first, self.published = self.published, self.published + count
        publish_numbers(self.stream, range(first, self.published), keys)

    def add_foreign(self, key="k0"):
        data, self.published = f'{{"n": {self.published}}}', self.published + 1
        fields = {"specversion": "1.0", "id": data, "type": "t", "subject": key, "data": data}
        self.world.redis().xadd("s", fields)

    def relay(self, most=None):
        """A relay that dies after that many events."""
        select, batches = ready.next_batch, [most]

        def next_batch(*arguments):
            rows, _ = select(*arguments)
            return rows[: batches.pop()] if rows and batches else [], False

        with mock.patch.object(ready, "next_batch", next_batch if most else select):
            self.world.relay()

    def consume(self, most=1000):
        """A worker that dies after that many entries."""
        read = GroupReader.read

        def read_some(reader, count):
            nonlocal most
            entries = list(read(reader, min(count, most))) if most else []
            most -= len(entries)
            reader.ran_dry |= not most
            return entries

        with mock.patch.object(GroupReader, "read", read_some):
            self.world.burst("--no-relay")

    def work(self):
        self.world.burst()

    def rewind(self):
        """A worker that dies before it reads anything."""
        for group in self.groups:
            self.world.command("stream_group", "adopt", "s", group)

    def back_up(self):
        restore, published = self.world.back_up(self.using), self.published

        def go_back():
            restore()
            self.published = published if self.using == "default" else self.published

        return go_back

    def snapshot(self, keys=KEYS):
        saved = {key: self.world.redis(key).dump(key) for key in keys}

        def roll_back():
            for key, value in saved.items():
                self.world.redis(key).delete(key)
                if value:
                    self.world.redis(key).restore(key, 0, value)

        return roll_back

    def trim(self, key, length):
        self.world.redis(key).xtrim(key, maxlen=length, approximate=False)

    def finish(self):
        self.work()
        self.world.assert_in_order(self.published, using=self.using)
        for group in self.groups[1:]:
            for key in set(self.world.effects(group, "key", self.using)):
                applied = self.world.effects(group, using=self.using, key=key)
                assert applied == sorted(set(applied)), (group, key, applied)
        assert not DeadLetter.objects.using(self.using).exclude(cause="NotInOutbox").exists()
        assert "accounted for" in self.world.command("stream_audit")


def earlier(rng, states):
    del states[max(1, len(states) - rng.randint(1, 6)) :]
    return states[-1]


@pytest.mark.parametrize("seed", range(WALKS))
def test_what_the_outbox_has_in_the_end_was_applied_once_and_in_order(world, seed):
    rng = random.Random(seed)
    walk = Walk(world, using=["default", "other"][seed % 2], partitions=1 + seed // 2 % 2)
    backups, snapshots = [], []
    steps = {
        "publish": (6, lambda: walk.publish(rng.randint(1, 8), keys=3)),
        "relay": (6, lambda: walk.relay(rng.choice([2, 4, None]))),
        "consume": (4, lambda: walk.consume(rng.choice([2, 4, 1000]))),
        "work": (1, walk.work),
        "rewind": (2, walk.rewind),
        "restore": (3, lambda: earlier(rng, backups)()),
        "roll back": (3, lambda: earlier(rng, snapshots)()),
        "trim": (1, lambda: walk.trim(rng.choice(KEYS), rng.randrange(4))),
        "flush": (0.5, world.flush),
        "add a group": (0.5, lambda: walk.add_group(f"g{len(walk.groups)}")),
        "repartition": (0.5, lambda: walk.repartition(rng.randint(1, 3))),
    }
    for name in rng.choices(list(steps), [weight for weight, _ in steps.values()], k=STEPS):
        backups.append(walk.back_up())
        snapshots.append(walk.snapshot())
        logging.getLogger(__name__).warning("Step: %s", name)
        steps[name][1]()
    walk.finish()


@pytest.mark.parametrize("using", ["default", "other"])
@pytest.mark.parametrize("backlog", ["sent", "unsent"])
@pytest.mark.sampled(3)
def test_a_rewound_group_gets_what_redis_lost_after_it_was_acknowledged(world, using, backlog):
    walk = Walk(world, using)
    walk.publish(5)
    walk.work()
    roll_back = walk.snapshot()
    walk.publish(10)
    if backlog == "sent":
        walk.relay()
    restore = walk.back_up()
    walk.relay(5)
    walk.consume(5)
    walk.relay(None if backlog == "sent" else 1)
    roll_back()
    walk.relay()
    restore()
    walk.finish()


@pytest.mark.parametrize("later", [0, 5])
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 3), (3, 1)])
@pytest.mark.sampled(5)
def test_a_group_on_another_database_is_rewound_past_a_change_of_partitions(
    world, before, after, later
):
    walk = Walk(world, "other", before)
    walk.publish(10, keys=5)
    walk.work()
    restore = walk.back_up()
    walk.publish(10, keys=5)
    walk.work()
    walk.repartition(after)
    walk.publish(10, keys=5)
    walk.work()
    restore()
    walk.publish(later, keys=5)
    walk.finish()
    with mock.patch("streams_app.consumer.stream.restore.load_rows") as load_rows:
        walk.work()
    assert not load_rows.called


def test_a_new_group_gets_what_a_rollback_took_from_among_the_entries(world):
    walk = Walk(world)
    walk.publish(5)
    walk.work()
    roll_back = walk.snapshot()
    walk.publish(5)
    walk.work()
    roll_back()
    walk.publish(5)
    walk.work()
    walk.add_group("later")
    walk.finish()
    world.assert_in_order(15, "later")


def test_a_new_group_leaves_out_the_old_partitions_that_a_rollback_brings_back(world):
    walk = Walk(world, partitions=2)
    walk.publish(20, keys=10)
    walk.work()
    roll_back = walk.snapshot()
    walk.repartition(3)
    walk.publish(10, keys=10)
    walk.relay()
    roll_back()
    walk.work()
    walk.add_group("later")
    walk.finish()
    assert sorted(world.effects("later")) == list(range(20, 30))


def test_a_group_leaves_out_what_was_trimmed_before_it_began_and_comes_back(world):
    walk = Walk(world)
    walk.publish(10)
    walk.work()
    roll_back = walk.snapshot()
    walk.trim("s", 3)
    walk.add_group("later")
    walk.work()
    roll_back()
    walk.finish()
    assert world.effects("later") == [7, 8, 9]


@pytest.mark.parametrize("group", ["rewound", "flushed", "new"])
@pytest.mark.parametrize("removal", ["trim", "delete"])
@pytest.mark.sampled(5)
def test_a_resend_behind_later_entries_keeps_its_place_once_it_is_confirmed(world, group, removal):
    walk = Walk(world, "other")
    restore = walk.back_up()
    walk.publish(6)
    walk.relay()
    if removal == "trim":
        walk.trim("s", 3)
    else:
        world.redis().xdel("s", world.redis().xrange("s")[0][0])
    walk.relay()
    walk.work()
    walk.relay()
    if group == "flushed":
        world.flush()
    walk.add_group("later") if group == "new" else restore()
    walk.finish()
    world.assert_in_order(6, walk.groups[-1], "other")


def test_a_resend_that_is_deleted_again_holds_back_no_other_gap(world):
    walk = Walk(world)
    walk.publish(10)
    walk.relay()
    ids = [entry_id for entry_id, _ in world.redis().xrange("s")]
    world.redis().xdel("s", ids[0])
    walk.relay()
    walk.consume(2)
    world.redis().xdel("s", ids[4], world.state().last_id)
    walk.consume()
    walk.finish()


def test_a_quiet_outbox_that_changes_its_partitions_late_hides_nothing_from_a_new_group(world):
    walk = Walk(world)
    walk.stream.publish("t", {"n": 100}, key="k0", using="other")
    walk.work()
    walk.repartition(2)
    walk.publish(3)
    walk.work()
    walk.stream.publish("t", {"n": 101}, key="k0", using="other")
    walk.work()
    walk.work()
    walk.add_group("later")
    walk.work()
    assert world.effects("later") == [0, 1, 2, 101]


def test_a_lost_end_does_not_pass_another_producers_entry(world):
    walk = Walk(world, "other")
    restore = walk.back_up()
    walk.publish(1)
    walk.relay()
    walk.add_foreign()
    walk.publish(1)
    walk.relay()
    roll_back = walk.snapshot()
    walk.publish(1)
    walk.work()
    roll_back()
    restore()
    walk.consume()
    walk.publish(1)
    walk.finish()
    assert world.effects(using="other") == list(range(5))


def test_half_a_resend_that_is_lost_again_stays_ahead_of_the_rest(world):
    walk = Walk(world)
    walk.publish(2)
    walk.work()
    roll_back = walk.snapshot()
    walk.publish(6)
    walk.relay()
    roll_back()
    walk.relay(3)
    roll_back()
    walk.add_foreign("another key")
    walk.relay()
    walk.finish()


def test_a_group_whose_database_lost_its_first_checkpoint_is_still_owed_what_was_trimmed(world):
    restore = world.back_up("other")
    walk = Walk(world, "other")
    walk.publish(6)
    walk.work()
    walk.trim("s", 2)
    restore()
    walk.finish()
