"""A JSON Lines file as Arrow tables, a block of lines at a time, around any damaged lines."""

import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

_BLOCK_BYTES = 1 << 21
_THREADS = 2  # Arrow parses without the interpreter's lock; more would outrun the caller
_PYTHON_TYPES: dict[pa.DataType, tuple[type, ...]] = {
    pa.string(): (str,),
    pa.large_string(): (str,),
    pa.float64(): (float, int),
    pa.int64(): (int,),
    pa.bool_(): (bool,),
}


@dataclass(frozen=True)
class Lines:
    """Whole lines of a file."""

    first: int  # the first one's number in the file, from 1
    data: bytes
    bounds: np.ndarray  # line i is data[bounds[i] : bounds[i + 1]]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def record(self, index: int) -> dict[str, Any]:
        return as_object(self.data[self.bounds[index] : self.bounds[index + 1]])


# The table has a row for each line, all null where the line does not fit the schema.
Block = tuple[Lines, pa.Table]


def blocks(path: Path, schema: pa.Schema) -> Iterator[Block]:
    """The fields of `schema`, from every finished line, in the file's order."""
    with ThreadPoolExecutor(_THREADS) as pool:
        ahead: deque[Future[Block]] = deque()
        for lines in _finished_lines(path):
            ahead.append(pool.submit(_parsed, lines, schema))
            if len(ahead) > _THREADS:
                yield ahead.popleft().result()
        for parsing in ahead:
            yield parsing.result()


def as_object(line: bytes) -> dict[str, Any]:
    """Empty if the line is not a JSON object."""
    try:
        found = json.loads(line.decode())
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _finished_lines(path: Path) -> Iterator[Lines]:
    number = 1
    with path.open("rb") as file:
        while data := file.read(_BLOCK_BYTES) + file.readline():
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
            bounds = np.concatenate([[0], ends])
            lines = Lines(number, data[: bounds[-1]], bounds)
            if len(lines):
                yield lines
            if not data.endswith(b"\n"):
                return  # its writer is at work, or was killed
            number += len(lines)


def _parsed(lines: Lines, schema: pa.Schema) -> Block:
    """Arrow refuses a whole block for one damaged line, and for some JSON that Python writes."""
    table = _as_table(lines, schema)
    if table is None:
        types = {field.name: _PYTHON_TYPES[field.type] for field in schema}
        records = [_fitted(lines.record(index), types) for index in range(len(lines))]
        table = pa.Table.from_pylist(records, schema)
    return lines, table


def _fitted(record: dict[str, Any], types: dict[str, tuple[type, ...]]) -> dict[str, Any]:
    """Empty if a field has another type. Half of a surrogate pair becomes a question mark."""
    fields = {name: record[name] for name in types if record.get(name) is not None}
    if any(type(value) not in types[name] for name, value in fields.items()):
        return {}
    return {
        name: value.encode(errors="replace") if isinstance(value, str) else value
        for name, value in fields.items()
    }


def _as_table(lines: Lines, schema: pa.Schema) -> pa.Table | None:
    if (np.frombuffer(lines.data, np.uint8)[lines.bounds[:-1]] != ord("{")).any():
        return None
    try:
        if not lines.data.isascii():
            lines.data.decode()  # Arrow does not check the encoding
        table = pyarrow.json.read_json(
            pa.BufferReader(lines.data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines.data) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except (UnicodeDecodeError, pa.ArrowInvalid):
        return None
    return table if len(table) == len(lines) else None
