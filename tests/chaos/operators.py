"""What operators do while the system runs. None of it may lose, double or reorder an event."""

import uuid

from tests.chaos.system import FEATURES

SECRET = "1 Rose Lane"
_PUBLISH = """
from tests.chaos.producer import publish_fact, transaction
with transaction.atomic():
    for seq in range(1, 13):
        kind = ["not atomic", "async", "touched", "task"][seq % 4]
        publish_fact(kind, {key}, seq, seq == 4, seq % 2, {secret!r})
"""


def pause(system, rng):
    group = rng.choice(["ledger/batched", "features/mixed", "features/debounced"])
    system.operate("stream_group", "pause", group)
    system.run_for(rng.uniform(1, 2))
    system.operate("stream_group", "resume", group)


def replay(system, rng):
    """The stubborn events succeed for a while. Poison is left out, or dies again."""
    system.mended.touch()
    for cause in ("Stubborn", "Reject"):  # Not what a restore has taken out of the outbox.
        system.operate("stream_dlq", "replay", "--all", "--stream", FEATURES, "--cause", cause)
    system.run_for(1)
    system.mended.unlink()


def discard(system, rng):
    system.operate("stream_dlq", "discard", "--all", "--cause", "Reject")


def reapply(system, rng):
    since = f"{rng.randint(5, 30)}s"
    system.operate("stream_replay", FEATURES, "projection", "--since", since, "--reapply")


def backfill(system, rng):
    system.operate("stream_backfill", FEATURES, "ledger.Balance", "--restart")


def erase(system, rng):
    """While the key's events are unsent, running, waiting and dead."""
    key, secret = rng.randrange(1000, 10**6), f"{SECRET} {uuid.uuid4().hex}"
    erasing = f"call_command('stream_erase', '--key', '{key}', '--force')"
    wait = f"time.sleep({rng.uniform(0, 0.5)})"
    imports = "import time; from django.core.management import call_command"
    code = "\n".join([imports, _PUBLISH.format(key=key, secret=secret), wait, erasing])
    system.operate("shell", "-v0", "-c", code)


def repair(system, rng):
    """Someone acknowledges a paused group's entries for it."""
    system.operate("stream_group", "pause", FEATURES, "projection")
    system.run_for(1.5)
    system.run_busily_for(0.5)
    with system.topology.holder_of(FEATURES).client() as client:
        if client.exists(FEATURES) and b"projection" in [
            g["name"] for g in client.xinfo_groups(FEATURES)
        ]:
            client.xreadgroup("projection", "a thief", {FEATURES: ">"}, count=30)
            pending = client.xpending_range(FEATURES, "projection", "-", "+", 100_000)
            for entry in pending:
                client.xack(FEATURES, "projection", entry["message_id"])
    system.operate("stream_audit", "--repair")
    system.operate("stream_group", "resume", FEATURES, "projection")


def repeat_old_facts(system, rng):
    code = "from tests.chaos import producer; producer.repeat_old_facts()"
    system.operate("shell", "-v0", "-c", code)


COMMANDS = {
    "pause a group": pause,
    "replay dead letters": replay,
    "discard dead letters": discard,
    "reapply a range": reapply,
    "backfill a model": backfill,
    "erase a key": erase,
    "repair a hole": repair,
    "repeat old facts": repeat_old_facts,
}
