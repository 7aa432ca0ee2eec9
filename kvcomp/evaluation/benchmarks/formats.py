"""Reading JSON, JSONL, Parquet and CSV files into rows."""

import csv
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from kvcomp.evaluation.benchmarks.data_row import DataRow, brief, named_cells
from kvcomp.evaluation.benchmarks.field_values import Unreadable
from kvcomp.prompt.messages import from_json, remove_added_nulls
from kvcomp.text_files import read_records, read_text

_PLAIN = "If quote marks are plain text in this file, set benchmark.quotes=false."
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, all of those are plain text
# Before a space or a closing quote mark, or within a number.
_IN_PROSE = re.compile(r"""[,;|](?=\s|[”’“»]|['"]+\s)|(?<=\d),(?=\d{3}\b)""")
TITLE_ROWS = 100  # how far down a header may be


def json_rows(path: Path | zipfile.Path, encoding: str | None = None) -> Iterator[DataRow]:
    """One object to a line, or an array of objects, whatever the file's suffix."""
    return (DataRow.of(place, value) for place, value in read_records(path, encoding))


def parquet_rows(path: Path) -> Iterator[DataRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = (batch.to_pylist() for batch in file.iter_batches(batch_size=64))
            for number, fields in enumerate((x for batch in batches for x in batch), 1):
                yield DataRow(f"{path}, row {number}", fields)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from None


def parquet_rows_as_written(path: Path) -> list[DataRow]:
    """With JSON values parsed, and without the nulls that Arrow has added to records."""
    import pyarrow.parquet

    rows = list(parquet_rows(path))
    schema = pyarrow.parquet.read_schema(path)
    parsed = [replace(row, fields=_with_json_parsed(row.fields, schema)) for row in rows]
    return without_added_nulls(parsed, schema)


def without_added_nulls(rows: list[DataRow], schema: Any) -> list[DataRow]:
    for column in schema:
        try:
            remove_added_nulls((row.fields.get(column.name) for row in rows), column.type)
        except ValueError as error:
            doubt = {column.name: Unreadable(str(error))}
            rows = [replace(row, fields={**row.fields, **doubt}) for row in rows]
    return rows


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """`kind` is an Arrow type, or the schema of a row."""
    if isinstance(value, dict):
        return {x: _with_json_parsed(item, kind.field(x).type) for x, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    return from_json(value) if getattr(kind, "extension_name", "") == "arrow.json" else value


def record_rows(path: Path, encoding: str | None = None) -> Iterator[DataRow]:
    return parquet_rows(path) if path.suffix.lower() == ".parquet" else json_rows(path, encoding)


def table_rows(
    path: Path,
    encoding: str | None,
    quotes: bool | str,
    recognised: Callable[[list[str]], int],
    wanted: str,
) -> Iterator[DataRow]:
    """The header is the row, under any delimiter, in which most names are `recognised`.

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
        (recognised(fields), -index, delimiter)
        for delimiter in _DELIMITERS
        for index, fields in enumerate(islice(reader(delimiter, False), TITLE_ROWS))
    )
    found, position, delimiter = max(candidates, default=(0, 0, ","))
    if not found:
        start = brief(text.lstrip().partition("\n")[0].strip())
        raise ValueError(f"{path} has no header row with {wanted}. It starts with {start}.")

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
            header = _names(fields)
        elif header and any(map(str.strip, fields)) and _names(fields) != header:
            if quotes is True and delimiter in "".join(fields):
                own = lines[line - 1 : rows.line_num]
                _check_quotes(place, own, fields, len(header), delimiter, escapes_quotes)
            yield _table_row(place, header, fields, delimiter)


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


def _names(fields: list[str]) -> list[str]:
    return [field.strip("\ufeff \t") for field in fields]


def _table_row(place: str, header: list[str], fields: list[str], delimiter: str) -> DataRow:
    width = max(index for index, name in enumerate(header) if name) + 1
    for extra in filter(str.strip, fields[width:]):
        raise ValueError(
            f"{place}: {brief(extra)} is beyond the header's {width} columns. "
            f"Put quotes around a cell that holds {delimiter!r}, or name the column."
        )
    return DataRow(place, named_cells(header, fields), delimiter)
