"""Finding a published benchmark's rows: in a file, in a folder, or through `datasets`."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvcomp.evaluation.benchmarks.data_row import DataRow
from kvcomp.evaluation.benchmarks.formats import json_rows

_SUFFIXES = (".jsonl", ".json", ".parquet")
_OFFLINE = "To work from downloaded files, set benchmark.path to their folder."


class UnloadableConfig(ValueError):
    """`datasets` refused a config or a split, which the data set's others may not share."""


def local_path(path: str) -> Path | None:
    """None if the path can only be a data set's name on the hub."""
    local = Path(path).expanduser()
    if local.exists():
        return local
    if path.startswith(("/", ".", "~")) or path.count("/") != 1 or path.endswith(_SUFFIXES):
        raise FileNotFoundError(f"benchmark.path: there is nothing at {local.absolute()}.")
    return None


def task_file(folder: Path, names: Sequence[str]) -> Path | None:
    """Where the official downloads and generators put a task's rows."""
    stems = (stem for name in names for stem in (name, f"{name}/validation"))
    files = (folder / f"{stem}{suffix}" for stem in stems for suffix in _SUFFIXES)
    return next(filter(Path.is_file, files), None)


def task_in_name(path: Path, tasks: Sequence[str]) -> str | None:
    for name in (path.stem, path.absolute().parent.name):
        if named := [x for x in tasks if re.search(rf"(?<![a-z0-9]){x}(?![a-z0-9])", name)]:
            return max(named, key=len)
    return None


def dataset_rows(source: str, **arguments: Any) -> Iterator[DataRow]:
    import datasets

    label = " ".join(filter(None, [source, arguments.get("name")]))
    try:
        rows = datasets.load_dataset(path=source, **arguments)
    except Exception as error:  # its errors share no base class
        kind = UnloadableConfig if isinstance(error, ValueError) else ValueError
        raise kind(f"Could not load {label} through `datasets`: {error}\n{_OFFLINE}") from error
    for number, fields in enumerate(rows, 1):
        yield DataRow(f"{label}, row {number}", fields)


def hub_file(source: str, name: str, revision: str | None) -> Path:
    import huggingface_hub

    try:
        found = huggingface_hub.hf_hub_download(
            source, name, repo_type="dataset", revision=revision
        )
    except Exception as error:  # its errors share no base class
        raise ValueError(f"Could not download {name} of {source}: {error}\n{_OFFLINE}") from error
    return Path(found)


def archived_rows(path: Path, name: str) -> Iterator[DataRow]:
    """The rows of the JSONL file of that name, anywhere in a zip archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = next((x for x in archive.namelist() if x.rpartition("/")[2] == name), None)
            if member is None:
                raise ValueError(f"{path} holds no {name}.")
            yield from json_rows(zipfile.Path(archive, member))
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a readable zip archive: {error}") from None
