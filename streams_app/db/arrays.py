"""Rows as PostgreSQL arrays, one for each column."""

from collections.abc import Sequence
from typing import Any


def _array(values: Sequence[Any], sql_type: str) -> str:
    if sql_type != "text":
        return f"{{{str(list(values))[1:-1].replace('None', 'NULL')}}}"
    if None in values:
        each = ("NULL" if one is None else _array([one], sql_type)[1:-1] for one in values)
        return f"{{{','.join(each)}}}"
    # No stored text holds a NUL, so it can stand in for the separator while the rest is escaped.
    escaped = "\0".join(values).replace("\\", "\\\\").replace('"', '\\"')
    return '{"' + escaped.replace("\0", '","') + '"}'


def _sql_type(values: Sequence[object]) -> str:
    value = next(value for value in values if value is not None)
    return "text" if isinstance(value, str) else "boolean" if isinstance(value, bool) else "bigint"


def by_column(rows: Sequence[Sequence[Any]]) -> tuple[str, list[Any]]:
    """What to SELECT for these distinct rows, and its parameters.

    An array for each column that varies is far quicker to quote and to parse than VALUES.
    """
    selected, params = [], []
    for values in zip(*rows, strict=True):
        if values.count(values[0]) == len(values):
            selected.append("%s")
            params.append(values[0])
        else:
            selected.append(f"unnest(%s::{(sql_type := _sql_type(values))}[])")
            params.append(_array(values, sql_type))
    return ", ".join(selected), params
