"""Adds empty columns and small tables. The new names of models and fields change no table."""

import json
from typing import Any

from django.db import migrations, models, router

from streams_app.core.hashing import hash64
from streams_app.models.fields import InstantField

CLAIM_KINDS = [
    ("", "None"),
    ("shared", "Shared"),
    ("alone", "Alone"),
    ("burying", "Dead Lettering"),
]
REQUEUED = [
    ("in order", "Unless Overtaken"),
    ("reapply", "Reapply Later Ones"),
    ("anyway", "Out Of Order"),
]
NEW_COLUMNS: list[tuple[str, Any]] = [
    ("place", models.BigIntegerField(default=0, db_default=0)),
    ("parked_for", models.BigIntegerField(null=True)),
    ("claim_expires_at", InstantField(null=True)),
    ("claimed_by", models.CharField(max_length=120, null=True)),
    ("waiting_since", InstantField(null=True)),
    ("asked_to_retry", models.BooleanField(null=True)),
    ("applied_through", models.BigIntegerField(null=True)),
    ("requeued", models.CharField(choices=REQUEUED, max_length=8, null=True)),
    ("may_be_late", models.BooleanField(null=True)),
    ("destination", models.CharField(max_length=255, null=True)),
    ("turn", models.BigIntegerField(null=True)),
]
NEW_STATE_COLUMNS: list[tuple[str, Any]] = [
    ("handler_identity", models.BigIntegerField(null=True)),
    ("destination", models.CharField(max_length=255, null=True)),
    ("breaker_holds", models.BooleanField(null=True)),
    ("rate_holds", models.BooleanField(null=True)),
]


def renamed(model: str, old: str, new: str, field: Any) -> list[Any]:
    return [migrations.AlterField(model, old, field), migrations.RenameField(model, old, new)]


def proxy(name: str, verbose_name: str, permissions: list[tuple[str, str]]) -> Any:
    options = {
        "verbose_name": verbose_name,
        "verbose_name_plural": f"{verbose_name}s",
        "permissions": tuple(permissions),
        "proxy": True,
        "default_permissions": ("view",),
        "indexes": [],
        "constraints": [],
    }
    return migrations.CreateModel(name, [], options, bases=("streams_app.storedevent",))


def mark_what_was_skipped(apps: Any, schema_editor: Any) -> None:
    """So that this deploy's new subscriptions do not bring back what a group has passed."""
    alias, model = schema_editor.connection.alias, apps.get_model("streams_app", "GroupRecord")
    checkpoints, marks = (apps.get_model("streams_app", n) for n in ("Checkpoint", "SkipMark"))
    if not router.allow_migrate_model(alias, checkpoints):
        return
    for row in checkpoints.objects.using(alias).filter(through__gt=0):
        records = model.objects.using(router.db_for_write(model))
        for types in records.filter(identity=row.group_identity).values_list("subscriptions"):
            text = json.dumps(types[0])
            marks.objects.using(alias).create(
                identity=hash64(f"{row.group_identity} {row.partition} {text}"),
                group_identity=row.group_identity,
                partition=row.partition,
                subscriptions=text,
                through=row.through,
            )


class Migration(migrations.Migration):
    dependencies = [("streams_app", "0003_chain_index")]

    operations = [
        migrations.CreateModel(
            name="SkipMark",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("identity", models.BigIntegerField(unique=True)),
                ("group_identity", models.BigIntegerField(db_index=True)),
                ("partition", models.SmallIntegerField()),
                ("subscriptions", models.TextField()),
                ("through", models.BigIntegerField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="ErasedRange",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("stream", models.CharField(max_length=120)),
                ("partition", models.SmallIntegerField()),
                ("first_id", models.CharField(max_length=41)),
                ("last_id", models.CharField(max_length=41)),
                ("is_open", models.BooleanField()),
                ("erased_at", InstantField()),
                ("freed_in", models.CharField(default="", max_length=64)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="CompactedEvent",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "business_hash", "scope_hash", primary_key=True, serialize=False
                    ),
                ),
                ("business_hash", models.BigIntegerField()),
                ("scope_hash", models.BigIntegerField()),
                ("data_hash", models.BigIntegerField()),
                ("processed_at", InstantField()),
                ("attempt", models.IntegerField()),
                ("version", models.IntegerField(null=True)),
                ("stream", models.CharField(max_length=120)),
                ("group", models.CharField(max_length=100)),
                ("type", models.CharField(max_length=255)),
                ("tenant", models.CharField(max_length=255, null=True, verbose_name="tenant")),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["stream", "processed_at"], name="streams_compacted_age")
                ],
            },
        ),
        migrations.AddField("grouprecord", "queued_by", models.CharField(max_length=6, null=True)),
        migrations.AddField("lane", "starts_after", models.BigIntegerField(null=True)),
        migrations.AddField("schedulestate", "last_run", models.BigIntegerField(null=True)),
        migrations.AddField(
            "processedevent", "earlier_error", models.CharField(max_length=200, null=True)
        ),
        migrations.AddField("lease", "calls", models.JSONField(null=True)),
        *(migrations.AddField("handlerstate", name, field) for name, field in NEW_STATE_COLUMNS),
        *(migrations.AddField("failedevent", name, field) for name, field in NEW_COLUMNS),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterModelTable("lane", "streams_app_lane"),
                *renamed(
                    "lane",
                    "mark",
                    "acked_through",
                    models.BigIntegerField(db_column="mark", default=0),
                ),
                migrations.RenameModel("Lane", "PartitionCursor"),
                migrations.DeleteModel("DeadLetter"),
                migrations.AlterModelTable("failedevent", "streams_app_failedevent"),
                migrations.AlterModelOptions("failedevent", {"default_permissions": ()}),
                migrations.RemoveIndex("failedevent", "streams_failed_line"),
                *renamed(
                    "failedevent",
                    "home_line",
                    "queue",
                    models.BigIntegerField(db_column="home_line"),
                ),
                *renamed(
                    "failedevent",
                    "line",
                    "active_queue",
                    models.BigIntegerField(db_column="line", null=True),
                ),
                *renamed(
                    "failedevent",
                    "owner",
                    "copy_of",
                    models.CharField(blank=True, db_column="owner", max_length=120),
                ),
                *renamed(
                    "failedevent",
                    "run",
                    "claim_kind",
                    models.CharField(
                        blank=True, choices=CLAIM_KINDS, db_column="run", max_length=7
                    ),
                ),
                migrations.AddIndex(
                    "failedevent",
                    models.Index(fields=["active_queue", "id"], name="streams_failed_line"),
                ),
                migrations.RenameModel("FailedEvent", "StoredEvent"),
                proxy(
                    "FailedEvent",
                    "retrying event",
                    [
                        ("run_failedevent", "Can run a retrying event now"),
                        ("cancel_failedevent", "Can cancel a retrying event"),
                    ],
                ),
                proxy(
                    "DeadLetter",
                    "dead letter",
                    [
                        ("replay_deadletter", "Can replay a dead letter"),
                        ("discard_deadletter", "Can discard a dead letter"),
                        ("edit_deadletter", "Can edit a dead letter's payload and replay it"),
                    ],
                ),
            ]
        ),
        migrations.CreateModel(
            name="TaskRecord",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("event_id", models.CharField(max_length=255, verbose_name="ID")),
                ("event_hash", models.BigIntegerField()),
                ("stream", models.CharField(max_length=120, verbose_name="stream")),
                ("backend", models.CharField(max_length=100, verbose_name="backend")),
                ("queue", models.CharField(max_length=255, verbose_name="queue")),
                ("type", models.CharField(max_length=255, verbose_name="task")),
                ("data", models.TextField()),
                ("key", models.CharField(max_length=255, verbose_name="key")),
                ("key_hash", models.BigIntegerField()),
                ("tenant", models.CharField(max_length=255, null=True, verbose_name="tenant")),
                (
                    "business_id",
                    models.CharField(blank=True, max_length=255, verbose_name="business ID"),
                ),
                ("business_hash", models.BigIntegerField(null=True)),
                ("scope_hash", models.BigIntegerField(null=True)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("READY", "ready"),
                            ("RUNNING", "running"),
                            ("SUCCESSFUL", "successful"),
                            ("FAILED", "failed"),
                            ("CANCELLED", "cancelled"),
                        ],
                        max_length=10,
                        verbose_name="status",
                    ),
                ),
                ("was_enqueued", models.BooleanField(default=True)),
                ("enqueued_at", InstantField(verbose_name="enqueued")),
                ("run_after", InstantField(null=True)),
                ("started_at", InstantField(null=True)),
                ("last_attempted_at", InstantField(null=True)),
                ("finished_at", InstantField(null=True)),
                ("workers", models.TextField(blank=True)),
                ("errors", models.TextField(blank=True)),
                ("return_value", models.TextField(blank=True)),
                ("is_blanked", models.BooleanField(default=False)),
            ],
            options={
                "verbose_name": "task",
                "verbose_name_plural": "tasks",
                "permissions": (
                    ("replay_taskrecord", "Can run a failed task again"),
                    ("cancel_taskrecord", "Can cancel a task that has not started"),
                ),
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(
                        fields=["is_blanked", "status", "finished_at"], name="streams_task_status"
                    ),
                    models.Index(fields=["key_hash"], name="streams_task_key"),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("event_id",), name="streams_task_id"),
                    models.UniqueConstraint(
                        fields=("business_hash", "scope_hash"), name="streams_task_once"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="HandlerPeriod",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("group_identity", models.BigIntegerField()),
                ("handler", models.CharField(max_length=255)),
                ("minute", models.BigIntegerField()),
                ("minutes", models.SmallIntegerField(default=0)),
                ("done", models.BigIntegerField(default=0)),
                ("failed", models.BigIntegerField(default=0)),
                ("calls", models.BigIntegerField(default=0)),
                ("seconds", models.FloatField(default=0)),
                ("busy", models.FloatField(default=0)),
                ("backlog", models.BigIntegerField(default=0)),
                ("run_times", models.TextField(default="")),
                ("waits", models.TextField(default="")),
                ("slowest", models.FloatField(default=0)),
                ("slowest_event_id", models.CharField(default="", max_length=255)),
                ("slowest_key_hash", models.BigIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["group_identity", "minute"], name="streams_period_group"),
                    models.Index(fields=["minutes", "minute"], name="streams_period_age"),
                ],
            },
        ),
        migrations.AlterModelOptions(
            "overview",
            {
                "base_manager_name": "objects",
                "default_permissions": ("view",),
                "managed": False,
                "permissions": (
                    ("pause_overview", "Can pause and resume a group"),
                    ("probe_overview", "Can make an open breaker probe now"),
                    ("dismiss_overview", "Can dismiss a note about a past incident"),
                ),
                "verbose_name": "overview",
                "verbose_name_plural": "overview",
            },
        ),
        *(
            migrations.AlterModelManagers(name, [("dumped", models.Manager())])
            for name in ("databasetoken", "lease")
        ),
        migrations.RunPython(mark_what_was_skipped, migrations.RunPython.noop),
    ]
