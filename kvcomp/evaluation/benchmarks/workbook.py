"""Reading an xlsx file into rows of text, as its author typed them.

It is read with openpyxl, as pandas does. pandas itself would give a merged cell, a formula without
a value and an empty cell alike, and would not say that 0.5 is shown as 50%.
"""

import datetime
import re
import warnings
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import openpyxl

from kvcomp.evaluation.benchmarks.columns import Columns
from kvcomp.evaluation.benchmarks.data_row import DataRow, brief, named_cells
from kvcomp.evaluation.benchmarks.field_values import Unreadable, as_text, is_blank
from kvcomp.evaluation.benchmarks.formats import TITLE_ROWS
from kvcomp.evaluation.options import check_choice

_Cells = list[str | Unreadable]


def workbook_rows(path: Path, sheet: str | None, columns: Columns) -> Iterator[DataRow]:
    """The header is the row in which most names are known. Only one sheet may have such a row."""
    values, formulas = _load(path, data_only=True), _load(path, data_only=False)
    names = [x.title for x in values.worksheets if x.sheet_state == "visible"]
    if sheet is not None:
        check_choice("benchmark.sheet", str(sheet), [x.title for x in values.worksheets])
        names = [str(sheet)]
    tables = {name: _table(values[name], formulas[name]) for name in names}
    headers = {
        name: index
        for name, table in tables.items()
        if (index := _header_index(table, columns)) is not None
    }
    if not headers:
        raise ValueError(
            f"{path} has no header row with {columns.wanted}, in the sheets: {', '.join(names)}."
        )
    if len(headers) > 1:
        raise ValueError(
            f"Several sheets of {path} hold rows: {', '.join(headers)}. Set benchmark.sheet."
        )
    [(name, index)] = headers.items()
    header = _header_names(tables[name][index])
    width = max(place for place, column in enumerate(header, 1) if column)
    for number, cells in enumerate(tables[name][index + 1 :], index + 2):
        place = f"{path}, sheet {name!r}, row {number}"
        if beyond := [x for x in cells[width:] if not is_blank(x)]:
            raise ValueError(
                f"{place}: {brief(beyond[0])} is beyond the header's {width} columns. "
                "Name its column."
            )
        if _header_names(cells) != header and not all(map(is_blank, cells)):
            yield DataRow(place, named_cells(header, cells), delimiter="\t")


def _load(path: Path, data_only: bool) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of styles that it would not save again
            return openpyxl.load_workbook(path, data_only=data_only)
    except Exception as error:  # its errors share no base class
        raise ValueError(f"{path} is not a readable xlsx file: {error}") from None


def _header_index(table: list[_Cells], columns: Columns) -> int | None:
    counts = [columns.recognised(_header_names(cells)) for cells in table[:TITLE_ROWS]]
    return counts.index(max(counts)) if any(counts) else None


def _header_names(cells: _Cells) -> list[str]:
    return [cell.strip() if isinstance(cell, str) else "" for cell in cells]


def _table(values: Any, formulas: Any) -> list[_Cells]:
    table = [
        [_text(cell, formulas.cell(cell.row, cell.column)) for cell in row]
        for row in values.iter_rows()
    ]
    for merged in values.merged_cells.ranges:  # such as one context beside several questions
        first, *others = table[merged.min_row - 1 : merged.max_row]
        for row in others:
            row[merged.min_col - 1] = first[merged.min_col - 1]
    return table


def _text(cell: Any, written: Any) -> str | Unreadable:
    value, shown_as = cell.value, cell.number_format
    if cell.data_type == "e":
        return Unreadable(f"holds the spreadsheet error {value}")
    if value is None and cell.data_type == "n" and written.data_type == "f":
        return Unreadable(
            f"holds the formula {brief(written.value)}, and no value for it. Save the file in a "
            "spreadsheet program; or if it is text that starts with =, export JSONL or CSV"
        )
    if value is None or isinstance(value, str):
        text = re.sub("_x00([01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value or "")
        return re.sub("\r\n?", "\n", text)
    codes = re.sub(r'"[^"]*"|\\.|\[[^]]*\]', "", shown_as).lower()  # without its plain text
    if isinstance(value, datetime.time) and re.fullmatch("hh?:mm(:ss)? ?(am/pm)?(;@)?", codes):
        hour, half = value.hour, ""
        if "am/pm" in codes:
            hour, half = hour % 12 or 12, " AM" if hour < 12 else " PM"
        seconds = f":{value.second:02}" * ("s" in codes)
        return f"{hour:0{codes.count('h')}}:{value.minute:02}{seconds}{half}"
    is_partial_date = isinstance(value, datetime.date) and not {"d", "y"} <= set(codes)
    if isinstance(value, datetime.timedelta) or is_partial_date or "?/" in codes:
        return Unreadable(
            f"holds {value}, but shows it as {shown_as}. Format the cell as text, and type it again"
        )
    if isinstance(value, bool) or not isinstance(value, int | float):
        return as_text(value)
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)  # Excel's precision
    if "%" in shown_as:
        return f"{as_text(number * 100 if '%' in codes else number)}%"
    return as_text(number).zfill(len(shown_as) if set(shown_as) == {"0"} else 0)
