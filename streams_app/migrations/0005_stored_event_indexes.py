"""Apart from 0004, because PostgreSQL builds an index beside writes only outside a transaction."""

from typing import Any

from django.db import migrations, models, router

INDEXES = [
    ("streams_stored_queue", ["active_queue", "place", "id"], "active_queue"),
    ("streams_stored_parked", ["parked_for", "id"], "parked_for"),
    ("streams_stored_claim", ["claim_expires_at"], "claim_expires_at"),
    ("streams_stored_turn", ["stream", "group", "turn", "due_at"], "due_at"),
]
SPARSE_BY = {name: column for name, _, column in INDEXES}
BUSY_MODELS = ["outboxevent", "processedevent", "storedevent", "taskrecord"]
AUTOVACUUM = {
    "autovacuum_vacuum_scale_factor": 0.05,
    "autovacuum_vacuum_insert_scale_factor": 0.05,
    "autovacuum_analyze_scale_factor": 0.05,
    "autovacuum_vacuum_cost_limit": 1000,
}
SUPABASE_ROLES = ["anon", "authenticated", "supabase_admin"]


def _beside_writes(connection: Any) -> dict[str, bool]:
    is_possible = connection.vendor == "postgresql" and not connection.in_atomic_block
    return {"concurrently": True} if is_possible else {}


def _drop_if_present(schema_editor: Any, model: Any, index: Any) -> None:
    connection = schema_editor.connection
    with connection.cursor() as cursor:
        present = connection.introspection.get_constraints(cursor, model._meta.db_table)
    if index.name in present:
        schema_editor.remove_index(model, index, **_beside_writes(connection))


class AddSparseIndex(migrations.AddIndex):
    """Of the rows that have a value in its `SPARSE_BY` column, where the database can."""

    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        index, connection = self.index.clone(), schema_editor.connection
        if self.allow_migrate_model(connection.alias, model):
            if connection.features.supports_partial_indexes:
                index.condition = models.Q(**{f"{SPARSE_BY[index.name]}__isnull": False})
            _drop_if_present(schema_editor, model, index)  # Left by an interrupted run.
            schema_editor.add_index(model, index, **_beside_writes(connection))


class RemoveIndex(migrations.RemoveIndex):
    def database_forwards(
        self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any
    ) -> None:
        model = from_state.apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(schema_editor.connection.alias, model):
            index = from_state.models[app_label, self.model_name].get_index_by_name(self.name)
            _drop_if_present(schema_editor, model, index)


def set_autovacuum(apps: Any, schema_editor: Any) -> None:
    """By default a fifth of a table may be dead rows. What the user has set on a table stays."""
    connection = schema_editor.connection
    for name in BUSY_MODELS if connection.vendor == "postgresql" else ():
        model = apps.get_model("streams_app", name)
        if not router.allow_migrate_model(connection.alias, model):
            continue
        with connection.cursor() as cursor:
            question = "SELECT unnest(reloptions) FROM pg_class WHERE oid = %s::regclass"
            cursor.execute(question, [table := model._meta.db_table])
            own = {option.partition("=")[0] for (option,) in cursor.fetchall()}
        if options := [f"{n} = {value}" for n, value in AUTOVACUUM.items() if n not in own]:
            schema_editor.execute(f"ALTER TABLE {table} SET ({', '.join(options)})")


def hide_from_supabase_api(apps: Any, schema_editor: Any) -> None:
    """Supabase grants each new table to the roles of its public Data API."""
    connection = schema_editor.connection
    if connection.vendor != "postgresql":
        return
    tables = [model._meta.db_table for model in apps.get_app_config("streams_app").get_models()]
    with connection.cursor() as cursor:
        question = "SELECT count(*) FROM pg_roles WHERE rolname = ANY(%s) AND rolname <> user"
        cursor.execute(question, [SUPABASE_ROLES])
        is_supabase = cursor.fetchone()[0] == len(SUPABASE_ROLES)
        present = sorted({*tables} & {*connection.introspection.table_names(cursor)})
    if is_supabase and present:
        schema_editor.execute(f"REVOKE ALL ON {', '.join(present)} FROM anon, authenticated")


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("streams_app", "0004_stored_events")]

    operations = [
        *(
            AddSparseIndex("storedevent", models.Index(fields=fields, name=name))
            for name, fields, _ in INDEXES
        ),
        RemoveIndex("storedevent", "streams_failed_line"),
        migrations.RunPython(set_autovacuum, migrations.RunPython.noop),
        migrations.RunPython(hide_from_supabase_api, migrations.RunPython.noop),
    ]
