"""Telling the nulls that Arrow has added to a log from those that its author wrote.

Parquet and `datasets` give each record the fields of all the others, as nulls. A field of JSON
text, or of the type `datasets.Json`, keeps exactly what was written.
"""

from collections.abc import Iterable, Mapping
from typing import Any

_PRINTED_WHOLE = {"arguments", "parameters"}  # a template prints every null in these


def without_nulls(value: Any) -> Any:
    """At every depth. A null in a list is always its author's."""
    if isinstance(value, Mapping):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def remove_added_nulls(values: Iterable[Any], kind: Any, path: tuple[str, ...] = ()) -> None:
    """In place, from all the values of one column, whose Arrow type is `kind`."""
    from pyarrow import types

    if types.is_list(kind) or types.is_large_list(kind):
        items = [item for value in values if isinstance(value, list) for item in value]
        remove_added_nulls(items, kind.value_type, path)
    elif types.is_struct(kind):
        records = [value for value in values if isinstance(value, dict)]
        # A field that never has a value exists only because some record was written with its null.
        is_printed = "content" in path and "text" not in kind.names  # a tool's result
        is_printed |= not _PRINTED_WHOLE.isdisjoint(path)
        written = [field.name for field in kind if is_printed and types.is_null(field.type)]
        for record in records:
            for name in [x for x, value in record.items() if value is None and x not in written]:
                if written:
                    raise ValueError(
                        f"has {'.'.join([*path, written[0]])} as a null in some records, and "
                        "Arrow has not kept in which. Give the data as JSONL, or store that "
                        "column as JSON text or as datasets.Json"
                    )
                del record[name]
        for field in kind:
            remove_added_nulls(
                (x.get(field.name) for x in records), field.type, (*path, field.name)
            )
