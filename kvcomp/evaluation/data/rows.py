"""A row that knows its place, so that every error can name it; and JSON and Parquet files."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvcomp.files import read_records
from kvcomp.prompt.messages import from_json, remove_added_nulls


@dataclass(frozen=True)
class DataRow:
    place: str  # such as "mine.csv, row 3"
    fields: Mapping[str, Any]
    delimiter: str = ""  # a table's, whose fields are all text

    @classmethod
    def of(cls, place: str, value: Any) -> "DataRow":
        if not isinstance(value, Mapping):
            raise ValueError(f"{place}: expected an object with named fields; got {brief(value)}.")
        return cls(place, value)

    def __contains__(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            present = ", ".join(x for x in self.fields if x in self)
            raise self.error(f"{name!r} is missing. The row has: {present}")
        return self.fields[name]

    def first(self, *names: str) -> Any:
        """A value that has different names in different copies of a data set."""
        return self[next((name for name in names if name in self), names[0])]

    def text(self, *names: str) -> str:
        value = self.first(*names)
        if not isinstance(value, str):
            raise self.error(f"{names[0]!r} must be text; got {brief(value)}")
        return value

    def values(self, *names: str) -> list[Any]:
        """One value or several, as a list."""
        value = self.first(*names)
        return value if isinstance(value, list) else [value]

    def rows(self, name: str) -> list["DataRow"]:
        items = enumerate(self.values(name))
        return [DataRow.of(f"{self.place}, {name}[{index}]", item) for index, item in items]

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self[name] for name in names if name in self}

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.place}: {cause.rstrip('.')}.")


@dataclass(frozen=True)
class Unreadable:
    """A cell without a value, which is an error only if its column is used."""

    cause: str


def named_cells(names: Iterable[str], cells: Iterable[Any]) -> dict[str, Any]:
    """A row of a table. A cell that has no name is left out."""
    row: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        # A space sets a repeated name apart, and whoever needs the column then finds it twice.
        while name and name in row:
            name += " "
        if name:
            row[name] = cell
    return row


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def record_rows(path: Path) -> Iterator[DataRow]:
    """A published benchmark's rows, with their values as they are stored."""
    return _parquet_rows(path) if path.suffix.lower() == ".parquet" else json_rows(path)


def json_rows(path: Path | zipfile.Path, encoding: str | None = None) -> Iterator[DataRow]:
    """One object to a line, or an array of objects, whatever the file's suffix."""
    return (DataRow.of(place, value) for place, value in read_records(path, encoding))


def _parquet_rows(path: Path) -> Iterator[DataRow]:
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

    rows = list(_parquet_rows(path))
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
