"""A row of a data file that knows where it came from, so that every error can say so."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd

from kvcomp.files import read_records
from kvcomp.prompt.messages import from_json, remove_added_nulls, without_nulls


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


@dataclass(frozen=True)
class Unreadable:
    """A cell without a value, which is an error only if its column is used."""

    cause: str


# ---- Reading JSON, JSONL, Parquet and CSV files into rows.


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


# ---- The rows of a `datasets.Dataset` or a DataFrame, with the values that JSONL would give.


def object_rows(table: Any, name: str) -> Iterator[DataRow]:
    if isinstance(table, pd.DataFrame):
        return _frame_rows(table, name)
    if isinstance(table, datasets.Dataset):
        return _dataset_rows(table, name)
    if isinstance(table, datasets.DatasetDict):
        raise ValueError(f"Choose one split of {name}, as in data[split]: {list(table)}.")
    if isinstance(table, datasets.IterableDataset | datasets.IterableDatasetDict):
        raise ValueError(
            f"kvcomp reads all rows before it draws some, and {name} may have no end. "
            "Take some of one split: datasets.Dataset.from_list(list(data.take(1000)))."
        )
    raise ValueError(
        "benchmark.path must be a file, a folder, a pattern such as 'docs/*.txt', a "
        f"datasets.Dataset or a DataFrame; got {type(table).__name__}."
    )


def saved_rows(folder: Path) -> Iterator[DataRow]:
    """The rows of a folder that `save_to_disk` wrote."""
    try:
        saved = datasets.load_from_disk(str(folder))
    except Exception as error:  # its errors share no base class
        raise ValueError(f"`datasets` could not load {folder}: {error}") from error
    if isinstance(saved, datasets.DatasetDict):
        if len(saved) != 1:
            paths = ", ".join(str(folder / split) for split in saved)
            raise ValueError(f"{folder} holds several splits. Set benchmark.path to one: {paths}.")
        [saved] = saved.values()
    return _dataset_rows(saved, str(folder))


def _dataset_rows(dataset: datasets.Dataset, name: str) -> Iterator[DataRow]:
    # A format such as "torch" only changes the values' types, but a transform makes the rows.
    is_made = dataset.format["type"] == "custom"
    rows = [
        DataRow(f"{name}, row {index + 1} (index {index})", _plain(fields))
        for index, fields in enumerate(dataset if is_made else dataset.with_format(None))
    ]
    return iter(rows if is_made else without_added_nulls(rows, dataset.features.arrow_schema))


def _frame_rows(frame: pd.DataFrame, name: str) -> Iterator[DataRow]:
    labels = frame.index.tolist()
    if levels := [x for x in frame.index.names if x is not None and x not in frame.columns]:
        frame = frame.reset_index(levels)  # after `set_index("id")`, that is still a column
    names = list(map(str, frame.columns))
    columns = [column.array for _, column in frame.items()]  # each keeps its own type
    for number, (label, *values) in enumerate(zip(labels, *columns, strict=True), 1):
        yield DataRow(f"{name}, row {number} (index {label!r})", named_cells(names, _plain(values)))


def _plain(value: Any) -> Any:
    """With Python's own types at every depth, and None for each kind of missing value."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray) and value.ndim:  # as pandas holds a list that came from Arrow
        return without_nulls([_plain(item) for item in value])
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    if isinstance(value, np.floating):
        return float(str(value))  # 0.1 in 32 bits is 0.1, and not 0.10000000149
    if isinstance(value, np.datetime64):
        return pd.Timestamp(value)
    return value.item() if isinstance(value, np.generic | np.ndarray) else value
