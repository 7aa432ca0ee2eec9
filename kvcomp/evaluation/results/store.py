"""The result store: append-only JSON Lines files, one for each writer (docs/results.md).

No file has two writers and none is ever rewritten, so parallel jobs need no lock, and a killed
job leaves at most an unfinished last line, which readers pass over.
"""

import gc
import json
import os
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT = "kvcomp-results"
VERSION = 1
RECORDS = "records"
_SYNC_SECONDS = 1  # a GPU ends many answers in a step, and should not wait for the disk after each

Record = dict[str, Any]


class Writer:
    """Appends records to a file of its own, which exists from the first record on."""

    def __init__(self, folder: Path, environment: Mapping[str, Any]) -> None:
        self.path = folder / RECORDS / f"{uuid.uuid4().hex}.jsonl"
        self._header = {"format": FORMAT, "version": VERSION, "environment": dict(environment)}
        self._synced_at = time.monotonic()

    def write(self, kind: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Return once the records would outlive this process, however it ends."""
        lines = [{"kind": kind, "time": time.time(), **record} for record in records]
        if not lines:
            return
        if not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lines.insert(0, self._header)
        with self.path.open("ab") as file:
            file.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        if time.monotonic() > self._synced_at + _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Return once the records would outlive a power cut too."""
        if self.path.exists():
            with self.path.open("ab") as file:
                os.fsync(file.fileno())
        self._synced_at = time.monotonic()


@dataclass
class Stored:
    """What a folder holds, once later records have replaced earlier ones."""

    cells: dict[str, Record] = field(default_factory=dict)
    # setting -> sample id -> the digest of that sample as the benchmark last gave it
    samples: dict[str, dict[str, str]] = field(default_factory=dict)
    rows: dict[tuple[str, str], Record] = field(default_factory=dict)  # by cell and digest
    costs: dict[tuple[str, str], Record] = field(default_factory=dict)  # likewise
    passages: dict[str, str] = field(default_factory=dict)  # of a sample's context, by its digest

    def current_rows(self) -> Iterator[tuple[Record, Record]]:
        """Each row with its cell, but for samples that have since been edited or removed."""
        for (key, digest), row in self.rows.items():
            cell = self.cells.get(key)
            if cell and self.samples.get(cell["setting"], {}).get(row["sample_id"]) == digest:
                yield cell, row

    def passage(self, cell: str, sample_id: str) -> str | None:
        return self.passages.get(self.samples[self.cells[cell]["setting"]][sample_id])

    def note_samples(self, setting: str, digests: Mapping[str, str], complete: bool) -> bool:
        """Take these as the setting's current samples, or as some of them. Is anything new?"""
        before = self.samples.get(setting, {})
        self.samples[setting] = dict(digests) if complete else {**before, **digests}
        return self.samples[setting] != before


def read(folder: Path) -> Stored:
    with _no_collection():
        records = [record for path in _files(folder) for record in _records(path)]
    stored = Stored()
    for record in sorted(records, key=lambda record: record["time"]):
        if record["kind"] == "cell":
            stored.cells[record["cell"]] = record
        elif record["kind"] == "samples":
            stored.note_samples(record["setting"], record["digests"], record["complete"])
        elif record["kind"] == "row":
            stored.rows[record["cell"], record["digest"]] = record
        elif record["kind"] == "cost":
            stored.costs[record["cell"], record["digest"]] = record
        elif record["kind"] == "passage":
            stored.passages[record["digest"]] = record["text"]
    return stored


def check_folder(folder: Path) -> None:
    """Raise unless results can be added here."""
    for place in (folder, *folder.parents):
        if place.exists() and not place.is_dir():
            raise NotADirectoryError(f"Results cannot go in {folder}: {place} is a file.")
    for path in _files(folder):
        next(_records(path), None)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Records hold no cycles, and the garbage collector would walk them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _files(folder: Path) -> list[Path]:
    return sorted((folder / RECORDS).glob("[!.]*.jsonl"))


def _records(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                return  # its writer is at work, or was killed
            record = _parse(line)
            if number == 1 and record:
                _check_header(path, record)
            elif "kind" in record and "time" in record:
                yield record
            else:
                warnings.warn(
                    f"Line {number} of {path} is damaged, and is passed over. "
                    "Rerun the sweep to compute it again.",
                    stacklevel=1,
                )


def _parse(line: bytes) -> Record:
    try:
        record = json.loads(line.decode())
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}


def _check_header(path: Path, header: Record) -> None:
    if header.get("format") != FORMAT:
        raise ValueError(f"{path} is not a file of kvcomp results. Move it out of {path.parent}.")
    if header.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this kvcomp reads version "
            f"{VERSION}. Upgrade kvcomp, or use another folder."
        )
