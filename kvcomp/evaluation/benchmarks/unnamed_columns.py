"""Whether a column that the user has not named is meant as choices, a system prompt or tools.

A file may have a column of such a name for a purpose of its own.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvcomp.evaluation.data.columns import Columns
from kvcomp.evaluation.data.rows import DataRow, Unreadable
from kvcomp.evaluation.data.values import is_conversation, written_list

_log = logging.getLogger(__name__)

LATER_FIELDS = ("choices", "system_prompt", "tools")


def unmeant_fields(columns: Columns, rows: Sequence[DataRow]) -> Iterator[str]:
    """The fields whose column plainly holds something else. One that may be meant is refused."""
    for field in LATER_FIELDS:
        cells = [(row, *cell) for row in rows for cell in columns.filled(row, field)]
        cells = [cell for cell in cells if cell[2] != []]
        if not cells or columns.is_named(field):
            continue
        (row, name, _), values = cells[0], [value for _, _, value in cells]
        if field != "choices" and _has_conversation(columns, rows):
            continue
        if not any(map(_MAY_BE[field], values)):
            _log.info(f"{row.place}: the column {name!r} is ignored, as it holds no {field}.")
            yield field
        elif field != "choices":
            raise row.error(
                f"the column {name!r} may be meant for the prompt. To use it, set "
                f"'benchmark.columns.{field}={name}'. To ignore it, set "
                f"benchmark.columns.{field}=false"
            )


def _may_be_choices(value: Any) -> bool:
    """Not their number, nor the replies that OpenAI's logs keep under that name."""
    value = written_list(value) if isinstance(value, str) else value
    if isinstance(value, list):
        return not any(isinstance(x, Mapping) and "message" in x for x in value)
    return not isinstance(value, int | float)


def _may_be_tools(value: Any) -> bool:
    return "{" in str(value) or isinstance(value, Unreadable)


_MAY_BE = {"choices": _may_be_choices, "system_prompt": bool, "tools": _may_be_tools}


def _has_conversation(columns: Columns, rows: Sequence[DataRow]) -> bool:
    return any(is_conversation(columns.value(row, "context")) for row in rows)
