"""What a group has skipped for its type, so that a later subscription does not bring it back."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from django.db import connections

from streams_app.core.declarations import Group
from streams_app.core.hashing import hash64
from streams_app.db.catalog import group_identity
from streams_app.db.dialects import dialect_of
from streams_app.db.statements import execute_hot, fetch_hot
from streams_app.db.transactions import guarded_transaction
from streams_app.models import SkipMark

MARKS = SkipMark._meta.db_table


class Skipped(NamedTuple):
    """Up to `through`, the group has passed over every type but these."""

    partition: int
    through: int
    subscriptions: Sequence[str]


def read(group: Group, since: int = 0) -> list[Skipped]:
    """Those that reach as far as that position."""
    connection = connections[group.options.using]
    sql = f"SELECT {dialect_of(connection).columns('partition through subscriptions')} "
    sql += f"FROM {MARKS} WHERE group_identity = {group_identity(*group.stored_as):d} "
    found = fetch_hot(connection, f"{sql} AND through >= {since:d}")
    return [Skipped(partition, through, json.loads(text)) for partition, through, text in found]


def advance(group: Group, skipped: Skipped) -> None:
    alias, own = group.options.using, group_identity(*group.stored_as)
    text, through = json.dumps(skipped.subscriptions), f"{skipped.through:d}"
    identity = hash64(f"{own} {skipped.partition} {text}")
    sql = f"UPDATE {MARKS} SET through = CASE WHEN through > {through} THEN through "
    sql += f"ELSE {through} END WHERE identity = {identity:d}"
    while not execute_hot(connections[alias], sql):
        names = {"identity": identity, "group_identity": own, "partition": skipped.partition}
        with guarded_transaction(alias):
            new = SkipMark(**names, subscriptions=text, through=0)
            SkipMark.objects.using(alias).bulk_create([new], ignore_conflicts=True)
