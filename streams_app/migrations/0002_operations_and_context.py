from django.db import migrations, models

import streams_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("streams_app", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="ActionSubject",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("action_id", models.BigIntegerField(db_index=True)),
                ("stream", models.CharField(max_length=120)),
                ("group", models.TextField(blank=True)),
                ("type", models.CharField(blank=True, max_length=255)),
                ("business_id", models.CharField(blank=True, max_length=512)),
                ("cause", models.CharField(blank=True, max_length=255)),
                ("tenant", models.CharField(max_length=255, null=True, verbose_name="tenant")),
                ("reference", models.CharField(max_length=36)),
                ("business_hash", models.BigIntegerField(db_index=True)),
                ("key_hash", models.BigIntegerField(db_index=True)),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["reference"], name="streams_subject_reference")],
            },
        ),
        migrations.CreateModel(
            name="AuditRecord",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("group_identity", models.BigIntegerField(unique=True)),
                ("positions", models.JSONField(default=dict)),
                ("checked_at", streams_app.models.fields.InstantField(null=True)),
                ("checked", models.BigIntegerField(default=0)),
                ("repaired_at", streams_app.models.fields.InstantField(null=True)),
                ("repaired", models.BigIntegerField(default=0)),
                ("full_at", streams_app.models.fields.InstantField(null=True)),
                ("holes", models.BigIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Backfill",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("identity", models.BigIntegerField(unique=True)),
                ("after", models.TextField(blank=True)),
                ("published", models.BigIntegerField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Checkpoint",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("group_identity", models.BigIntegerField()),
                ("partition", models.SmallIntegerField()),
                ("number", models.BigIntegerField(default=0)),
                ("term", models.BigIntegerField(default=0)),
                ("through", models.BigIntegerField()),
                ("began_after", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="DatabaseToken",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("token", models.CharField(max_length=12)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="HandlerState",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("identity", models.BigIntegerField(unique=True)),
                ("stream", models.CharField(max_length=120)),
                ("group", models.CharField(max_length=100)),
                ("handler", models.CharField(max_length=255)),
                ("started_at", streams_app.models.fields.InstantField(default=0)),
                ("failed_keys", models.JSONField(default=list)),
                ("opened_at", streams_app.models.fields.InstantField(null=True)),
                ("error", models.TextField(blank=True)),
                ("probes", models.IntegerField(default=0)),
                ("next_probe_at", streams_app.models.fields.InstantField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ScheduleState",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("identity", models.BigIntegerField(unique=True)),
                ("published_through", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AlterModelOptions(
            name="overview",
            options={
                "base_manager_name": "objects",
                "default_permissions": ("view",),
                "managed": False,
                "permissions": (
                    ("pause_overview", "Can pause and resume a group"),
                    ("probe_overview", "Can make an open breaker probe now"),
                ),
                "verbose_name": "overview",
                "verbose_name_plural": "overview",
            },
        ),
        migrations.AddField(
            model_name="failedevent",
            name="batch_limit",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="failedevent",
            name="snoozes",
            field=models.IntegerField(null=True, verbose_name="snoozes"),
        ),
        migrations.AddField(
            model_name="failedevent",
            name="tenant",
            field=models.CharField(max_length=255, null=True, verbose_name="tenant"),
        ),
        migrations.AddField(
            model_name="failedevent",
            name="unless_overtaken",
            field=models.BooleanField(null=True),
        ),
        migrations.AddField(
            model_name="failedevent",
            name="waits_for",
            field=models.CharField(
                choices=[
                    ("snooze", "Snooze"),
                    ("debounce", "Debounce"),
                    ("rate", "Rate"),
                    ("breaker", "Breaker"),
                    ("newer", "Newer Worker"),
                    ("probe", "Probe"),
                    ("trial", "Trial"),
                ],
                max_length=8,
                null=True,
            ),
        ),
        migrations.AddField(
            model_name="grouprecord",
            name="later_names",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="grouprecord",
            name="once_per_scopes",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="grouprecord",
            name="starts_after",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="grouprecord",
            name="subscribed_at",
            field=models.JSONField(null=True),
        ),
        migrations.AddField(
            model_name="lane",
            name="pruned_through",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="lease",
            name="sent_through",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="outboxevent",
            name="attributes",
            field=models.TextField(null=True),
        ),
        migrations.AddField(
            model_name="outboxevent",
            name="correlation_hash",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="outboxevent",
            name="tenant",
            field=models.CharField(max_length=255, null=True, verbose_name="tenant"),
        ),
        migrations.AddField(
            model_name="processedevent",
            name="tenant",
            field=models.CharField(max_length=255, null=True, verbose_name="tenant"),
        ),
        migrations.AddField(
            model_name="processedevent",
            name="version",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="streamrecord",
            name="max_age",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="tally",
            name="type",
            field=models.CharField(max_length=255, null=True),
        ),
        migrations.AlterField(
            model_name="outboxevent",
            name="state",
            field=models.SmallIntegerField(
                choices=[
                    (1, "to be resent"),
                    (2, "unsent"),
                    (3, "scheduled"),
                    (4, "sent"),
                    (5, "cancelled"),
                    (6, "erased"),
                ],
                default=2,
                verbose_name="state",
            ),
        ),
        migrations.AddConstraint(
            model_name="checkpoint",
            constraint=models.UniqueConstraint(
                fields=("group_identity", "partition"), name="streams_checkpoint_unique"
            ),
        ),
    ]
