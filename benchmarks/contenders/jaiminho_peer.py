"""The keep-order strategy: the cheapest one that writes the event in the transaction."""

from django.core.management import call_command
from jaiminho.send import save_to_outbox

from benchmarks import work
from benchmarks.contenders import bare

send = save_to_outbox(bare.add)


def publish(count: int) -> float:
    return work.time_transactions(count, send)


def relay() -> None:
    call_command("events_relay", "--run-in-loop", "--loop-interval", "1")
