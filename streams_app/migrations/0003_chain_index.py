"""Apart from 0002, because PostgreSQL builds an index beside writes only outside a transaction."""

from typing import Any

from django.db import migrations, models


class AddSparseIndex(migrations.AddIndex):
    """Of the rows that have a value, where the database can. Most events are in no chain."""

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model, connection = (
            to_state.apps.get_model(app_label, self.model_name),
            schema_editor.connection,
        )
        if not self.allow_migrate_model(connection.alias, model):
            return
        index, options = self.index.clone(), {}
        if connection.features.supports_partial_indexes:
            index.condition = models.Q(correlation_hash__isnull=False)
        if connection.vendor == "postgresql" and not connection.in_atomic_block:
            options = {"concurrently": True}
            # A build that was interrupted leaves an unusable index of this name.
            schema_editor.remove_index(model, index, **options)
        schema_editor.add_index(model, index, **options)


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("streams_app", "0002_operations_and_context")]

    operations = [
        AddSparseIndex(
            model_name="outboxevent",
            index=models.Index(fields=["correlation_hash"], name="streams_outbox_chain"),
        )
    ]
