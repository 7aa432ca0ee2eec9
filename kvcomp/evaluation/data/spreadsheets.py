"""Reading CSV, TSV and xlsx files, whose cells are all text."""

import csv
import datetime
import re
import warnings
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from kvcomp.evaluation.data.fields import Columns
from kvcomp.evaluation.data.rows import DataRow, Unreadable, brief, named_cells
from kvcomp.evaluation.data.values import as_text, is_blank
from kvcomp.evaluation.option_checks import check_choice
from kvcomp.files import read_text

_PLAIN = "If quote marks are plain text in this file, set benchmark.quotes=false."
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, all of those are plain text
# Before a space or a closing quote mark, or within a number.
_IN_PROSE = re.compile(r"""[,;|](?=\s|[”’“»]|['"]+\s)|(?<=\d),(?=\d{3}\b)""")
_TITLE_ROWS = 100  # how far down a header may be

_Cells = list[str | Unreadable]


def csv_rows(
    path: Path, encoding: str | None, quotes: bool | str, columns: Columns
) -> Iterator[DataRow]:
    """The header is the row, under any delimiter, in which most names are known.

    A row in which quote marks may be plain text is refused, unless `quotes` is "always".
    """
    text = read_text(path, encoding)
    check_no_nul(path, text)
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))

    lines = re.findall(".*\n|.+", text)
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE

    def reader(delimiter: str, strict: bool) -> Any:
        return csv.reader(
            lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict
        )

    candidates = (
        (columns.recognised(fields), -index, delimiter)
        for delimiter in _DELIMITERS
        for index, fields in enumerate(islice(reader(delimiter, False), _TITLE_ROWS))
    )
    found, position, delimiter = max(candidates, default=(0, 0, ","))
    if not found:
        start = brief(text.lstrip().partition("\n")[0].strip())
        raise ValueError(f"{path} has no header row with {columns.wanted}. It starts with {start}.")

    if len(next(islice(reader(delimiter, False), -position, None))) == 1:
        delimiter = _NO_DELIMITER
    rows = reader(delimiter, True)
    header: list[str] = []
    escapes_quotes = re.search(r'\w""|""\w', text) is not None
    for number in range(1, len(text) + 2):
        line = rows.line_num + 1
        place = f"{path}, row {number}" + (f" (line {line})" if line != number else "")
        try:
            fields = next(rows, None)
        except csv.Error as error:
            raise ValueError(
                f"{place}: a quoted cell does not end as it should ({error}). "
                f'Inside quotes, write a quote mark twice: "". {_PLAIN}'
            ) from None
        if fields is None:
            return
        if number == 1 - position:
            header = _csv_names(fields)
        elif header and any(map(str.strip, fields)) and _csv_names(fields) != header:
            if quotes is True and delimiter in "".join(fields):
                own = lines[line - 1 : rows.line_num]
                _check_quotes(place, own, fields, len(header), delimiter, escapes_quotes)
            yield _csv_row(place, header, fields, delimiter)


def check_no_nul(path: Path, text: str) -> None:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a NUL byte is not text. Remove it.")


def _check_quotes(
    place: str, lines: list[str], fields: list[str], width: int, delimiter: str, escapes: bool
) -> None:
    """Two stray quote marks make one cell of all that is between them, other rows too.

    A file that `escapes` quote marks was written by a program, so only the plainest case counts.
    """
    if delimiter != "\t" and f"{delimiter} " not in re.sub('"[^"]*"', '""', "".join(lines)):
        lines, fields = ([_IN_PROSE.sub("", text) for text in texts] for texts in (lines, fields))
    if not any(delimiter in field for field in fields):
        return
    plain = [line.split(delimiter) for line in lines if line.strip()]
    full = [len(cells) == width for cells in plain]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in plain]
    if len(plain) == 1:
        is_doubtful = all(full) and len(fields) < width
    elif all(full) or escapes:
        is_doubtful = all(full)
    elif delimiter == "\t":  # rows may lack cells, and indented text is no row
        has_inner_tab = any(re.search(r"\S *\t", field) for field in fields)
        is_doubtful = min(filled[0], filled[-1]) >= 2 and has_inner_tab
    else:
        lack_one_at_most = min(filled) >= 2 and all(width - 1 <= len(x) <= width for x in plain)
        most_are_full = filled[0] == filled[-1] == width and sum(full) > len(plain) / 2
        is_doubtful = lack_one_at_most or most_are_full
    if is_doubtful:
        joined = f"{len(plain)} lines that look like rows" if len(plain) > 1 else "several cells"
        raise ValueError(
            f"{place}: quote marks join {joined}. {_PLAIN} If they do enclose one cell, set "
            "benchmark.quotes=always."
        )


def _csv_names(fields: list[str]) -> list[str]:
    return [field.strip("\ufeff \t") for field in fields]


def _csv_row(place: str, header: list[str], fields: list[str], delimiter: str) -> DataRow:
    width = max(index for index, name in enumerate(header) if name) + 1
    for extra in filter(str.strip, fields[width:]):
        raise ValueError(
            f"{place}: {brief(extra)} is beyond the header's {width} columns. "
            f"Put quotes around a cell that holds {delimiter!r}, or name the column."
        )
    return DataRow(place, named_cells(header, fields), delimiter)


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
    header = _cell_names(tables[name][index])
    width = max(place for place, column in enumerate(header, 1) if column)
    for number, cells in enumerate(tables[name][index + 1 :], index + 2):
        place = f"{path}, sheet {name!r}, row {number}"
        if beyond := [x for x in cells[width:] if not is_blank(x)]:
            raise ValueError(
                f"{place}: {brief(beyond[0])} is beyond the header's {width} columns. "
                "Name its column."
            )
        if _cell_names(cells) != header and not all(map(is_blank, cells)):
            yield DataRow(place, named_cells(header, cells), delimiter="\t")


def _load(path: Path, data_only: bool) -> Any:
    """pandas would give a merged cell, a formula without a value and an empty cell alike, and
    would not say that 0.5 is shown as 50%.
    """
    import openpyxl

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of styles that it would not save again
            return openpyxl.load_workbook(path, data_only=data_only)
    except Exception as error:  # its errors share no base class
        raise ValueError(f"{path} is not a readable xlsx file: {error}") from None


def _header_index(table: list[_Cells], columns: Columns) -> int | None:
    counts = [columns.recognised(_cell_names(cells)) for cells in table[:_TITLE_ROWS]]
    return counts.index(max(counts)) if any(counts) else None


def _cell_names(cells: _Cells) -> list[str]:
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
