"""What is wrong, and what to do about it."""

from collections.abc import Iterator
from dataclasses import dataclass

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from streams_app.operations.status import GroupStatus, OpenBreaker, Status, StreamStatus


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """None switches a threshold off."""

    age: float | None
    backlog: int | None = None
    pending: int | None = None
    dead: int | None = 0


@dataclass(frozen=True)
class Problem:
    code: str
    subject: str
    text: str
    remedy: str
    # False for what an operator should know but need not be woken for.
    urgent: bool = True


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def _over(value: float | None, limit: float | None) -> bool:
    return value is not None and limit is not None and value > limit


def problems(status: Status, limits: Thresholds) -> list[Problem]:
    found = []
    if status.redis_error:
        remedy = _("Bring Redis back. Meanwhile events wait safely in the outbox.")
        found.append(Problem("redis", "Redis", status.redis_error, remedy))
    for outbox in status.outboxes:
        if outbox.unsent and not outbox.relay_alive and not status.redis_error:
            text = _("No relay is running, and the outbox holds unsent events.")
            remedy = _("Run manage.py stream_consume, or stream_relay.")
            found.append(Problem("no_relay", outbox.database, text, remedy))
    for stream in status.streams.values():
        found += _of_stream(stream, limits)
        for group in stream.groups.values():
            found += _of_group(group, limits)
    return sorted(found, key=lambda problem: not problem.urgent)


def _of_stream(stream: StreamStatus, limits: Thresholds) -> Iterator[Problem]:
    if stream.error:
        remedy = _("Look for another kind of key with this name, or a missing ACL permission.")
        yield Problem("stream_error", stream.name, stream.error, remedy)
    if stream.changing_to and stream.unsent:
        text = _("New events wait for the change to %(count)d partitions.") % {
            "count": stream.changing_to
        }
        remedy = _("It happens once every group has caught up. Start or retire those that lag.")
        yield Problem("repartition", stream.name, text, remedy, urgent=False)
    if _over(stream.unsent_age, limits.age):
        text = _("An event has been in the outbox for %(age)s.") % {
            "age": duration(stream.unsent_age)
        }
        yield Problem("outbox_age", stream.name, text, _("The relay's log says why."))


def _held_keys(count: int) -> str:
    text = ngettext(
        "Until then, later events of %(count)s key wait.",
        "Until then, later events of %(count)s keys wait.",
        count,
    )
    return " " + text % {"count": f"{count:,}"} if count else ""


def _of_breaker(group: GroupStatus, breaker: OpenBreaker) -> Problem:
    text = _("The breaker of %(handler)s has been open for %(age)s, after: %(error)s") % {
        "handler": breaker.handler,
        "age": duration(breaker.open_for),
        "error": breaker.error,
    }
    remedy = _(
        "Its events wait, and run once a probe succeeds. The next probe is in %(wait)s; "
        "to probe now: manage.py stream_group probe %(names)s"
    )
    remedy %= {"wait": duration(breaker.next_probe_in), "names": f"{group.stream} {group.name}"}
    return Problem("breaker", f"{group.stream}/{group.name}", f"{text.rstrip('.')}.", remedy)


def _of_group(group: GroupStatus, limits: Thresholds) -> Iterator[Problem]:
    subject = f"{group.stream}/{group.name}"
    if group.blocks_trimming:
        remedy = _(
            "Start its worker, or if it is gone for good: manage.py stream_group retire %(names)s"
        )
        remedy %= {"names": f"{group.stream} {group.name}"}
        text = _("The group keeps the stream from being trimmed.")
        yield Problem("blocks_trimming", subject, text, remedy, urgent=False)
    if _over(group.dead, limits.dead):
        text = ngettext("%(count)s dead letter.", "%(count)s dead letters.", group.dead)
        remedy = _("Fix the cause, then replay or discard.") + _held_keys(group.held_keys)
        yield Problem("dead", subject, text % {"count": f"{group.dead:,}"}, remedy)
    for breaker in group.breakers:
        yield _of_breaker(group, breaker)
    if not group.declared:
        return
    if group.paused:
        yield Problem("paused", subject, _("The group is paused."), _("Resume it."), urgent=False)
    if (group.backlog or group.pending or group.retrying) and not group.workers:
        remedy = _("Run manage.py stream_consume.")
        yield Problem(
            "no_worker", subject, _("Events are waiting, and no worker is alive."), remedy
        )
    if _over(group.oldest_age, limits.age):
        text = _("An event has waited for %(age)s.") % {"age": duration(group.oldest_age)}
        remedy = _("Look at the pending and retrying events, or add workers.")
        if group.breakers or group.held_keys:
            remedy = _("Deal with the group's open breaker or dead letters first.")
        yield Problem("age", subject, text, remedy)
    if _over(group.backlog, limits.backlog):
        text = _("The backlog is %(count)s events.") % {"count": f"{group.backlog:,}"}
        yield Problem("backlog", subject, text, _("Add workers or threads, or handle in batches."))
    if _over(group.pending, limits.pending):
        text = _("%(count)s entries are pending.") % {"count": f"{group.pending:,}"}
        yield Problem("pending", subject, text, _("Look for a slow handler or a busy key."))
