"""Reading the files that `kvcomp-calibrate` is given."""

import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from kvcomp import read_records, read_text
from presses.calibration.samples import checked

_TEXT, _RECORDS = ("", ".txt", ".md", ".rst", ".text"), (".json", ".jsonl", ".ndjson")
_ARRAYS = (".npy", ".npz", ".safetensors", ".pt")
_SUFFIXES = (*_TEXT[1:], *_RECORDS, *_ARRAYS)


def files_in(path: Path) -> list[Path]:
    """The file itself, or those of a known kind in a folder and below it, but no hidden ones."""
    if not path.exists():
        raise FileNotFoundError(f"There is nothing at {path.absolute()}.")
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and file.suffix.lower() in _SUFFIXES
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise ValueError(f"{path} holds no file that ends in {', '.join(_SUFFIXES)}.")
    return files


def read_items(path: Path, field: str, encoding: str | None) -> list[str | Tensor]:
    suffix = path.suffix.lower()
    if suffix in _TEXT:
        items = [checked(read_text(path, encoding), str(path))]
    elif suffix in _RECORDS:
        items = [checked(_field(x, field, at), at) for at, x in read_records(path, encoding)]
    elif suffix in _ARRAYS:
        items = [checked(x, at) for at, x in _embeddings(str(path), _arrays(path))]
    else:
        raise ValueError(f"{path} is of no known kind. Give a file in {', '.join(_SUFFIXES)}.")
    if not any(len(item.strip() if isinstance(item, str) else item) for item in items):
        raise ValueError(f"{path} is empty.")
    return items


def _field(record: Any, field: str, place: str) -> str:
    if isinstance(record, dict):
        if field not in record:
            raise ValueError(
                f"{place} has no field {field!r}, only {sorted(record)}. Name one with --field."
            )
        record = record[field]
    if not isinstance(record, str):
        raise ValueError(f"{place} must hold text; got {json.dumps(record)[:40]}.")
    return record


def _arrays(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return dict(sorted(load_file(path).items()))
        if path.suffix.lower() == ".pt":
            return torch.load(path, map_location="cpu", weights_only=True)
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} is damaged, or holds more than tensors.") from None
    except Exception as error:  # each library fails in its own way on a damaged file
        raise ValueError(f"{path} cannot be read as embeddings: {error}") from None


def _embeddings(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each `[tokens, width]` in a mapping, a list or a batch."""
    if isinstance(value, dict | list | tuple) or getattr(value, "ndim", None) == 3:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _embeddings(f"{place}[{key!r}]", item)
    else:
        yield place, value
