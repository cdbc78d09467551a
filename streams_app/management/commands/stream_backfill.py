from typing import Any

from django.core.management.base import CommandParser

from streams_app.core.declarations import Group, registry
from streams_app.core.text import printable, suggest
from streams_app.db import registration
from streams_app.errors import Refused
from streams_app.management.base import StreamsCommand
from streams_app.operations import groups
from streams_app.operations.actions import Action
from streams_app.operations.backfill import Backfiller
from streams_app.tracking.links import trackers
from streams_app.tracking.tracker import Tracker


def _tracker_of(stream: str, label: str) -> Tracker:
    if stream not in registry.streams:
        raise Refused(f"Unknown stream {stream!r}.{suggest(stream, registry.streams)}")
    tracked = {t.model._meta.label: t for t in trackers if t.stream.name == stream}
    for name, tracker in tracked.items():
        if name.lower() == label.strip().lower():
            return tracker
    choices = f"It tracks {', '.join(tracked) or 'no model'}."
    raise Refused(f"Stream {stream!r} does not track {label!r}.{suggest(label, tracked)} {choices}")


def _group_of(tracker: Tracker, name: str) -> Group:
    group = groups.declared_group(tracker.stream.name, name.removeprefix(f"{tracker.stream.name}/"))
    if group.handler_for(snapshot := tracker.type_of("snapshot")) is None:
        raise Refused(f"Group {group} has no handler for {snapshot!r}, so it would skip them all.")
    return group


class Command(StreamsCommand):
    help = "Publish a snapshot of each existing row. If it is interrupted, run it again to go on."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("stream")
        parser.add_argument("model", metavar="app.Model")
        parser.add_argument("--group", help="The only group to get the snapshots.")
        parser.add_argument("--restart", action="store_true", help="Begin again at the first row.")

    def run(self, **options: Any) -> None:
        tracker = _tracker_of(options["stream"], options["model"])
        group = None if options["group"] is None else _group_of(tracker, options["group"])
        # A group that is not yet known would have these events trimmed, or skip them as old.
        readers = [group] if group else registry.groups_of(tracker.stream.name)
        for refusal in registration.record_declarations(readers):
            raise Refused(refusal)
        backfiller = Backfiller(tracker, group)
        if options["restart"]:
            backfiller.cursor.delete()
        for cursor in backfiller.cursor.all():
            self.stdout.write(f"Going on after {cursor.published:,} rows.")
        subject = f"{tracker.model._meta.label} to {group or tracker.stream.name}"
        action = Action(self.actor, "backfill", subject)
        action.add(count := backfiller.run(self.progress(backfiller.pks.count())))
        self.stdout.write(printable(f"Published {count:,} rows of {subject}."))
