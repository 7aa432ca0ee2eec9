"""The result store: append-only JSON Lines files, one for each writer (docs/formats.md).

No file has two writers and none is ever rewritten, so parallel jobs need no lock, and a killed
job leaves at most an unfinished last line, which readers pass over. Rows and costs, of which there
are many, are read by Arrow a block of lines at a time, around any damaged lines.
"""

import json
import os
import time
import uuid
import warnings
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

_FORMAT = "kvcomp-results"
_VERSION = 1
RECORDS = "records"
_SYNC_SECONDS = 1

_KEYS = {"kind": pa.string(), "time": pa.float64(), "cell": pa.string(), "digest": pa.string()}
_BY_COLUMN = ("row", "cost")  # the kinds that come once for each cell and question
_BY_RECORD = ("cell", "samples", "passage", "throughput")
# A row may be stored before it has these.
_PROGRESS = dict.fromkeys(("score", "kl_divergence", "attention_error"), pa.float64())

_BLOCK_BYTES = 1 << 21
_THREADS = 2  # Arrow parses without the interpreter's lock; more would outrun the caller
_PYTHON_TYPES: dict[pa.DataType, tuple[type, ...]] = {
    pa.string(): (str,),
    pa.large_string(): (str,),
    pa.float64(): (float, int),
    pa.int64(): (int,),
    pa.bool_(): (bool,),
}

Record = dict[str, Any]


class Writer:
    """Appends records to a file of its own, which exists from the first record on.

    The caller hands each record to the operating system itself, so a killed process has none in a
    queue. Only the wait for the disk is left to another thread. The file stays open, as closing it
    waits for the server on a network file system.
    """

    def __init__(self, folder: Path, environment: Mapping[str, Any]) -> None:
        self.path = folder / RECORDS / f"{uuid.uuid4().hex}.jsonl"
        self._header = {"format": _FORMAT, "version": _VERSION, "environment": dict(environment)}
        self._file: BinaryIO | None = None
        self._syncer = ThreadPoolExecutor(1, "kvcomp-sync")
        self._syncing: Future[None] | None = None
        self._synced_at = time.monotonic()

    def write(self, kind: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Return once the records would outlive this process, however it ends."""
        lines = [{"kind": kind, "time": time.time(), **record} for record in records]
        if not lines:
            return
        text = "".join(json.dumps(line) + "\n" for line in lines)
        if self._file is None:
            text = json.dumps(self._header) + "\n" + text
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("ab")
            weakref.finalize(self, self._file.close)
        self._file.write(text.encode())
        self._file.flush()
        if self._syncing is not None and self._syncing.done():
            self._finish_sync()
        if self._syncing is None and time.monotonic() > self._synced_at + _SYNC_SECONDS:
            self._syncing = self._syncer.submit(self._to_disk)

    def sync(self) -> None:
        """Return once the records would outlive a power cut too."""
        self._finish_sync()
        self._to_disk()

    def _finish_sync(self) -> None:
        """Raises its error, such as that of a full disk, which the system reports only once."""
        syncing, self._syncing = self._syncing, None
        if syncing is not None:
            syncing.result()

    def _to_disk(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()


@dataclass
class Stored:
    """What a folder holds, once later records have replaced earlier ones."""

    # These two have `cell` and `digest`, dictionary-encoded, and the columns that were asked for.
    rows: pa.Table
    costs: pa.Table
    # One whole row for each digest. What a row repeats of its sample is the same in every cell.
    first_rows: dict[str, Record]
    cells: dict[str, Record] = field(default_factory=dict)
    # setting -> sample id -> the digest of that sample as the benchmark last gave it
    samples: dict[str, dict[str, str]] = field(default_factory=dict)
    passages: dict[str, str] = field(default_factory=dict)  # of a sample's context, by its digest
    # (cell, digest) -> batch size -> tokens per second; None where that batch did not fit
    throughputs: dict[tuple[str, str], dict[int, float | None]] = field(default_factory=dict)

    def passage(self, cell: str, sample_id: str) -> str | None:
        return self.passages.get(self.samples[self.cells[cell]["setting"]][sample_id])

    def note_samples(self, setting: str, digests: Mapping[str, str], complete: bool) -> bool:
        """Take these as the setting's current samples, or as some of them. Is anything new?"""
        before = self.samples.get(setting, {})
        self.samples[setting] = dict(digests) if complete else {**before, **digests}
        return self.samples[setting] != before


@dataclass(frozen=True)
class Progress:
    """What some cells have stored, by cell and digest."""

    rows: dict[tuple[str, str], frozenset[str]]  # which columns of `_PROGRESS` have a value
    costs: set[tuple[str, str]]


@dataclass(frozen=True)
class _Lines:
    """Whole lines of a file."""

    first: int  # the first one's number in the file, from 1
    data: bytes
    bounds: np.ndarray  # line i is data[bounds[i] : bounds[i + 1]]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def record(self, index: int) -> dict[str, Any]:
        return as_object(self.data[self.bounds[index] : self.bounds[index + 1]])


# The table has a row for each line, all null where the line does not fit the schema.
_Block = tuple[_Lines, pa.Table]


def read(
    folder: Path, columns: Mapping[str, pa.DataType], cells: Collection[str] | None = None
) -> Stored:
    """With those `columns` of the rows and costs of `cells`, or of every cell."""
    schema = pa.schema({**_KEYS, **columns})
    parts = {kind: [_encoded(schema.empty_table())] for kind in _BY_COLUMN}
    first_rows: dict[str, Record] = {}
    others: list[Record] = []
    for path in files(folder):
        _check_header(path)
        for lines, parsed in _blocks(path, schema):
            unread = np.ones(len(lines), bool)
            for kind, places, table in _by_column(parsed):
                unread[places] = False
                if cells is not None:
                    wanted = _is_in(table["cell"], cells)
                    places, table = places[wanted], table.filter(wanted)
                parts[kind].append(table := _encoded(table))
                if kind == "row":
                    for digest, place in _first_places(table["digest"]).items():
                        if digest not in first_rows:
                            first_rows[digest] = lines.record(places[place])
            others += _records(path, lines, np.flatnonzero(unread))

    stored = Stored(_latest(parts.pop("row")), _latest(parts.pop("cost")), first_rows)
    for record in sorted(others, key=lambda record: record["time"]):
        if record["kind"] == "cell":
            stored.cells[record["cell"]] = record
        elif record["kind"] == "samples":
            stored.note_samples(record["setting"], record["digests"], record["complete"])
        elif record["kind"] == "passage":
            stored.passages[record["digest"]] = record["text"]
        elif record["kind"] == "throughput":
            measured = stored.throughputs.setdefault((record["cell"], record["digest"]), {})
            measured[record["batch_size"]] = record["tokens_per_second"]
    return stored


def read_progress(folder: Path, cells: Collection[str]) -> tuple[Stored, Progress]:
    """All that a job needs in order to resume."""
    stored = read(folder, _PROGRESS, cells)
    # Rows with the same columns share one set, which is found by a bit for each column.
    bits = {name: 1 << place for place, name in enumerate(_PROGRESS)}
    sets = [frozenset(x for x in bits if bits[x] & number) for number in range(1 << len(bits))]
    numbers = sum(bit * stored.rows[name].is_valid().to_numpy() for name, bit in bits.items())
    rows = dict(zip(_keys(stored.rows), np.array(sets)[numbers], strict=True))
    return stored, Progress(rows, set(_keys(stored.costs)))


def codes(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """A dictionary-encoded column's distinct values, and each row's index into them."""
    whole = column.combine_chunks()
    return whole.dictionary.to_pylist(), whole.indices.to_numpy().astype(np.int64)


def files(folder: Path) -> list[Path]:
    return sorted((folder / RECORDS).glob("[!.]*.jsonl"))


def check_folder(folder: Path) -> None:
    """Raise unless results can be added here."""
    for place in (folder, *folder.parents):
        if place.exists() and not place.is_dir():
            raise NotADirectoryError(f"Results cannot go in {folder}: {place} is a file.")
    for path in files(folder):
        _check_header(path)


def _by_column(table: pa.Table) -> Iterator[tuple[str, np.ndarray, pa.Table]]:
    """The rows and the costs that have their keys, each with their places in the block."""
    has_keys = np.all([table[name].is_valid().to_numpy() for name in _KEYS], axis=0)
    for kind in _BY_COLUMN:
        chosen = has_keys & _is_in(table["kind"], [kind])
        if chosen.any():
            yield kind, np.flatnonzero(chosen), table if chosen.all() else table.filter(chosen)


def _records(path: Path, lines: _Lines, places: np.ndarray) -> Iterator[Record]:
    """The lines that were not read by column."""
    for place in places:
        record, number = lines.record(place), lines.first + place
        if number == 1 and record:
            continue  # the header
        has_time = isinstance(record.get("time"), int | float)
        if "kind" not in record or record["kind"] in _BY_COLUMN or not has_time:
            warnings.warn(
                f"Line {number} of {path} is damaged, and is passed over. "
                "Rerun the sweep to compute it again.",
                stacklevel=1,
            )
        elif record["kind"] in _BY_RECORD:
            yield record


def _is_in(column: pa.ChunkedArray, values: Collection[str]) -> np.ndarray:
    return np.asarray(pc.is_in(column, pa.array(list(values), pa.string())))


def _encoded(table: pa.Table) -> pa.Table:
    columns = {name: table[name] for name in table.column_names if name != "kind"}
    return pa.table(columns | {x: table[x].dictionary_encode() for x in ("cell", "digest")})


def _first_places(column: pa.ChunkedArray) -> dict[str, int]:
    values, indices = codes(column)
    return {values[x]: place for x, place in zip(*np.unique(indices, True), strict=True)}


def _latest(parts: list[pa.Table]) -> pa.Table:
    """The last record of each cell and digest."""
    table = pa.concat_tables(parts).unify_dictionaries()
    (_, cells), (digests, samples) = codes(table["cell"]), codes(table["digest"])
    newest_first = np.argsort(table["time"].to_numpy(), kind="stable")[::-1]
    _, firsts = np.unique((cells * len(digests) + samples)[newest_first], return_index=True)
    is_latest = np.zeros(len(table), bool)
    is_latest[newest_first[firsts]] = True
    table = table.drop_columns("time")
    return table if is_latest.all() else table.filter(is_latest)


def _keys(table: pa.Table) -> Iterator[tuple[str, str]]:
    """Equal texts are one object, or a large folder's keys would take several times the room."""
    columns = (codes(table[name]) for name in ("cell", "digest"))
    cells, digests = (np.array(values, object)[indices] for values, indices in columns)
    return zip(cells, digests, strict=True)


def _check_header(path: Path) -> None:
    with path.open("rb") as file:
        line = file.readline()
    header = as_object(line)
    if not (header and line.endswith(b"\n")):
        return  # damaged or unfinished, as any line may be
    if header.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a file of kvcomp results. Move it out of {path.parent}.")
    if header.get("version") != _VERSION:
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this kvcomp reads version "
            f"{_VERSION}. Upgrade kvcomp, or use another folder."
        )


def _blocks(path: Path, schema: pa.Schema) -> Iterator[_Block]:
    """The fields of `schema`, from every finished line, in the file's order."""
    with ThreadPoolExecutor(_THREADS) as pool:
        ahead: deque[Future[_Block]] = deque()
        for lines in _finished_lines(path):
            ahead.append(pool.submit(_parsed, lines, schema))
            if len(ahead) > _THREADS:
                yield ahead.popleft().result()
        for parsing in ahead:
            yield parsing.result()


def _finished_lines(path: Path) -> Iterator[_Lines]:
    number = 1
    with path.open("rb") as file:
        while data := file.read(_BLOCK_BYTES) + file.readline():
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
            bounds = np.concatenate([[0], ends])
            lines = _Lines(number, data[: bounds[-1]], bounds)
            if len(lines):
                yield lines
            if not data.endswith(b"\n"):
                return  # its writer is at work, or was killed
            number += len(lines)


def _parsed(lines: _Lines, schema: pa.Schema) -> _Block:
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


def _as_table(lines: _Lines, schema: pa.Schema) -> pa.Table | None:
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


def as_object(line: bytes) -> dict[str, Any]:
    """Empty if the line is not a JSON object."""
    try:
        found = json.loads(line.decode())
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}
