"""The main costs on any database, each beside the same work without the library."""

from django.core.management import call_command

from benchmarks import timing, work
from benchmarks.contenders import bare, ours
from benchmarks.models import Effect, PlainAccount, TrackedAccount


def _rate(count: int) -> float:
    times = list(Effect.objects.order_by("at").values_list("at", flat=True))
    assert len(times) == count
    Effect.objects.all().delete()
    return timing.middle_rate(times)


def costs(count: int) -> dict[str, float]:
    call_command("migrate", run_syncdb=True, verbosity=0)
    found = {"publish": ours.publish(count) / bare.publish(count)}
    Effect.objects.all().delete()
    call_command("stream_relay", "--burst")
    call_command("stream_consume", "--burst")
    found["consume ours"] = _rate(count)
    for data in work.events(count):
        work.apply_once(data)
    found["consume bare"] = _rate(count)
    rows = timing.single_rows({"plain": PlainAccount, "tracked": TrackedAccount}, count // 5)
    return found | {"save": rows["tracked save"] / rows["plain save"]}
