"""CSV files that are safe to open in a spreadsheet."""

import json
import re
from typing import Any

import pandas as pd

# A spreadsheet may split a line at a semicolon, a tab or a line break, even within quotes.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[ \"]*[=+\-@])")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')


def as_csv(table: pd.DataFrame) -> bytes:
    """UTF-8 with a byte-order mark, in which no text is a formula to a spreadsheet."""
    columns = [[_field(name), *_fields(column)] for name, column in table.items()]
    lines = "\r\n".join([*map(",".join, zip(*columns, strict=True)), ""])
    return lines.encode("utf-8-sig", errors="replace")


def _fields(column: pd.Series) -> list[str]:
    """Most texts recur in every cell, so each distinct one is converted once."""
    values = column.tolist()
    if pd.api.types.is_numeric_dtype(column):
        gaps = column.isna().tolist()
        return ["" if gap else str(value) for value, gap in zip(values, gaps, strict=True)]
    keys = list(map(repr, values)) if column.dtype == object else values  # a list has no hash
    fields = {key: _field(value) for key, value in dict(zip(keys, values, strict=True)).items()}
    return [fields[key] for key in keys]


def _field(value: Any) -> str:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return "" if pd.isna(value) else str(value)
    text = _FORMULA.sub(r"\1'", value).replace("\0", "\N{REPLACEMENT CHARACTER}")
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
