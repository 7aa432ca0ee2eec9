"""Whether a column that the user has not named is meant as choices, a system prompt or tools.

Earlier releases ignored such columns, so a file may have one for a purpose of its own.
"""

import logging
from collections.abc import Iterator, Sequence

from kvcomp.evaluation.benchmarks import choices, conversations
from kvcomp.evaluation.benchmarks.columns import Columns
from kvcomp.evaluation.benchmarks.data_row import DataRow

_log = logging.getLogger(__name__)

LATER_FIELDS = ("choices", "system_prompt", "tools")


def unmeant_fields(
    columns: Columns, rows: Sequence[DataRow], writing_option: str | None
) -> Iterator[str]:
    """The fields to ignore, each with a warning. `writing_option` asks for written answers."""
    for field in LATER_FIELDS:
        cells = [(row, *cell) for row in rows for cell in columns.filled(row, field)]
        if not cells or columns.is_named(field):
            continue
        if field == "choices":
            cause = _why_not_choices(columns, rows, writing_option)
        else:
            cause = None if _has_conversation(columns, rows) else "no context is a conversation"
        if cause:
            row, name, _ = cells[0]
            _log.warning(
                f"{row.place}: the column {name!r} is ignored, as {cause}. To use it, set "
                f"'benchmark.columns.{field}={name}'. To ignore it without this warning, set "
                f"benchmark.columns.{field}=false."
            )
            yield field


def _why_not_choices(
    columns: Columns, rows: Sequence[DataRow], writing_option: str | None
) -> str | None:
    """If any row has choices, a row with something else there is a mistake, and is refused."""
    offers = [_has_choices(columns, row) for row in rows]
    if not any(offers):
        return 'no row has a list of choices there, such as ["a", "b"]'
    if writing_option and all(offers):
        return f"benchmark.{writing_option} is for answers that the model writes"
    return None


def _has_choices(columns: Columns, row: DataRow) -> bool:
    try:
        return any(choices.as_choices(value) for _, value in columns.filled(row, "choices"))
    except (ValueError, TypeError):
        return False


def _has_conversation(columns: Columns, rows: Sequence[DataRow]) -> bool:
    contexts = (value for row in rows for _, value in columns.filled(row, "context"))
    return any(map(conversations.is_conversation, contexts))
