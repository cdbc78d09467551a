"""What still has to happen before an operator's action takes effect."""

from collections.abc import Iterable

from django.utils.translation import gettext as _

from streams_app.core.declarations import registry
from streams_app.db import catalog
from streams_app.db.leases import RELAY, live_leases


def by_groups(groups: Iterable[tuple[str, str]], *, breakers: bool = True) -> list[str]:
    """A sentence for each thing that keeps one of these groups from running events now."""
    workers, texts = catalog.live_workers(), []
    for stream, name in sorted(groups):
        record = catalog.group_record(stream, name).first()
        states = catalog.handler_states().filter(stream=stream, group=name)
        reasons = []
        if registry.find_group(stream, name) is None:
            reasons.append(_("%(group)s is not declared here, so only another service can run it."))
        elif not workers.get((stream, name)):
            reasons.append(_("%(group)s has no live worker. Nothing runs until one starts."))
        if record and record.paused:
            reasons.append(_("%(group)s is paused. Nothing runs until it is resumed."))
        if breakers and states.exclude(opened_at=None).exists():
            reasons.append(_("%(group)s has an open breaker, which holds its handler's events."))
        texts += [reason % {"group": registry.label(stream, name)} for reason in reasons]
    return texts


def by_relay(alias: str) -> list[str]:
    if live_leases(alias).filter(name=RELAY).exists():
        return []
    return [_("No relay is running. Nothing is sent until one starts.")]
