"""Finding a published benchmark's rows: in a file, in a folder, or through `datasets`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvcomp.evaluation.benchmarks.row import Row

_SUFFIXES = (".jsonl", ".json", ".parquet")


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
        if named := [task for task in tasks if task in name.replace(".", "_")]:
            return max(named, key=len)
    return None


def dataset_rows(source: str, **arguments: Any) -> Iterator[Row]:
    import datasets

    label = " ".join(filter(None, [source, arguments.get("name")]))
    try:
        rows = datasets.load_dataset(**{"path": source, **arguments})
    except Exception as error:  # its errors share no base class
        raise ValueError(
            f"Could not load {label} through `datasets`: {error}\n"
            "To work from downloaded files, set benchmark.path to their folder."
        ) from error
    for number, cells in enumerate(rows, 1):
        yield Row(f"{label}, row {number}", cells)
