"""Reading JSON, JSONL, Parquet and CSV files into rows."""

import csv
import logging
import re
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from kvcomp.evaluation.benchmarks.data_row import DataRow, brief, named_cells
from kvcomp.text_files import read_records, read_text

_log = logging.getLogger(__name__)

_PLAIN = "If quote marks are plain text in this file, set benchmark.quotes=false."
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, all of those are plain text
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


def record_rows(path: Path, encoding: str | None = None) -> Iterator[DataRow]:
    return parquet_rows(path) if path.suffix.lower() == ".parquet" else json_rows(path, encoding)


def table_rows(
    path: Path,
    encoding: str | None,
    quotes: bool,
    recognised: Callable[[list[str]], int],
    wanted: str,
) -> Iterator[DataRow]:
    """The header is the row, under any delimiter, in which most names are `recognised`."""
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
            _check_quotes(place, lines[line - 1 : rows.line_num], fields, len(header), delimiter)
            yield _table_row(place, header, fields, delimiter)


def check_no_nul(path: Path, text: str) -> None:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a NUL byte is not text. Remove it.")


def _check_quotes(
    place: str, lines: list[str], fields: list[str], width: int, delimiter: str
) -> None:
    """Two stray quote marks make one cell of all that is between them, other rows too."""
    if not any(delimiter in field for field in fields):
        return
    plain = [line.split(delimiter) for line in lines if line.strip()]
    full = [len(cells) == width for cells in plain]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in plain]
    # Rows may lack any number of cells. The first and the last line then still give a sign.
    if len(plain) == 1:
        is_doubtful, has_sign = all(full) and len(fields) < width, False
    elif delimiter == "\t":  # a row may lack its last cell, and indented text is no row
        is_doubtful = all(full) or (min(filled) >= 2 and min(map(len, plain)) >= width - 1)
        has_inner_tab = any(re.search(r"\S *\t", field) for field in fields)
        has_sign = min(filled[0], filled[-1]) >= 2 and has_inner_tab
    else:
        is_doubtful = all(full)
        has_sign = filled[0] == filled[-1] == width and sum(full) > len(plain) / 2
    if not is_doubtful:
        if has_sign:
            _log.warning(f"{place}: quote marks join {len(plain)} lines, maybe rows. {_PLAIN}")
        return
    joined = f"{len(plain)} lines that each look like a row" if len(plain) > 1 else "several cells"
    message = f"{place}: quote marks join {joined}. {_PLAIN}"
    if delimiter == "\t":
        raise ValueError(f"{message} If the cell is meant so, save the file as CSV or JSONL.")
    _log.warning(message)  # prose has commas, so a rightly quoted cell can look like this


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
