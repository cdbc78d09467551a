import json
from dataclasses import asdict
from typing import Any

from django.core.management.base import CommandError, CommandParser

from streams_app.audit.full import GroupAudit, audit_group
from streams_app.audit.ledger import COLUMNS, HOLES
from streams_app.audit.tracked_rows import DIFFERENCES, ModelAudit, audit_model
from streams_app.broker import Broker
from streams_app.core.declarations import registry
from streams_app.core.text import printable
from streams_app.db.aliases import outbox_aliases
from streams_app.management.base import StreamsCommand
from streams_app.operations.actions import Action
from streams_app.tracking.links import trackers

_EVENT = "{type} {business_id}, of key {key}"
_ROW_VERDICTS = ("same", "without_event", *DIFFERENCES)


def _headings(*names: str) -> list[str]:
    return [name.replace("_", " ").upper() for name in names]


class Command(StreamsCommand):
    help = "Account for every event in every group. Exit with 1 if one is missing or out of order."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--json", action="store_true", help="Print one JSON object.")
        add("--models", action="store_true", help="Also compare tracked rows with their events.")
        add("--repair", action="store_true", help="Queue missed events; publish the differences.")

    def run(self, **options: Any) -> None:
        repairs, show, done = options["repair"], self.progress(), 0
        action = Action(self.actor, "repair", "what the audit finds") if repairs else None

        def progress(count: int) -> None:
            nonlocal done
            show(done := done + count)

        with Broker() as broker:
            aliases = outbox_aliases()
            groups = [
                audit_group(broker, group, aliases, repairs=repairs, progress=progress)
                for group in registry.groups()
            ]
        models = [
            audit_model(t, repairs=repairs, progress=progress)
            for t in trackers
            if options["models"]
        ]
        found = sum(group.counts[HOLES] for group in groups)
        found += sum(model.counts[kind] for model in models for kind in DIFFERENCES)
        disordered = sum(group.order.keys_out_of_order for group in groups)
        if action:
            action.add(found)
        if options["json"]:
            self._print_json(groups, models, found, repairs)
        else:
            self._print_groups(groups)
            self._print_models(models)
            if found and repairs:
                self.stdout.write(f"Repaired {found:,}.")
            elif not found and not disordered:
                seen = " that can be seen from here" * any(g.not_covered for g in groups)
                self.stdout.write(f"Everything{seen} is accounted for.")
        if found and not repairs:
            raise CommandError(f"{found:,} unaccounted for. Run this again with --repair.")
        if disordered:
            raise CommandError(
                f"Keys with events out of order: {disordered:,}. `stream_replay --reapply` puts "
                "each back on its newest event."
            )

    def _print_json(
        self, groups: list[GroupAudit], models: list[ModelAudit], found: int, repaired: bool
    ) -> None:
        report = {
            "unaccounted": 0 if repaired else found,
            "repaired": found if repaired else 0,
            "keys_out_of_order": sum(group.order.keys_out_of_order for group in groups),
            "groups": [
                {
                    "stream": g.group.stream.name,
                    "group": g.group.name,
                    **{kind: g.counts[kind] for kind in COLUMNS},
                    "examples": g.examples,
                    "not_covered": g.not_covered,
                    "order": asdict(g.order),
                }
                for g in groups
            ],
            "models": [
                {
                    "stream": m.tracker.stream.name,
                    "model": m.tracker.model._meta.label,
                    **{kind: m.counts[kind] for kind in _ROW_VERDICTS},
                    "examples": m.examples,
                    "problem": m.problem,
                }
                for m in models
            ],
        }
        self.stdout.write(json.dumps(report, indent=2))

    def _print_groups(self, groups: list[GroupAudit]) -> None:
        rows = [
            (str(g.group), *(g.counts[kind] for kind in COLUMNS), g.order.keys_out_of_order)
            for g in groups
        ]
        self.table(_headings("group", *COLUMNS, "keys out of order"), rows)
        for audit in groups:
            lines = [f"has no outcome for {_EVENT.format(**hole)}" for hole in audit.examples]
            late = [_EVENT.format(**event) for event in audit.order.examples]
            lines += [f"applied {event}, after a later event of that key" for event in late]
            if count := audit.order.late_by_choice:
                lines.append(f"applied {count:,} after later ones, as an operator asked")
            lines += [f"was not checked for {what}" for what in audit.not_covered]
            lines += [f"was not checked for order: {what}" for what in audit.order.not_covered]
            for line in lines:
                self.stdout.write(printable(f"{audit.group} {line}."))
        if groups:
            self.stdout.write("Order was checked for each event's first run only.")

    def _print_models(self, models: list[ModelAudit]) -> None:
        if models:
            rows = [
                (m.tracker.model._meta.label, *(m.counts[kind] for kind in _ROW_VERDICTS))
                for m in models
            ]
            self.table(_headings("model", *_ROW_VERDICTS), rows)
        for audit in models:
            label = audit.tracker.model._meta.label
            if audit.problem:
                self.stdout.write(f"{label} was not compared. {audit.problem}")
            for row in audit.examples:
                self.stdout.write(
                    printable("{} {key} was {difference} with no event.".format(label, **row))
                )
