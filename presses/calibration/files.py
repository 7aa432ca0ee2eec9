"""Reading the files that `kvcomp-calibrate` is given."""

import json
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from presses.calibration.samples import checked

_TEXT, _RECORDS = ("", ".txt", ".md", ".rst", ".text"), (".json", ".jsonl", ".ndjson")
_ARRAYS = (".npy", ".npz", ".safetensors", ".pt")
_SUFFIXES = (*_TEXT[1:], *_RECORDS, *_ARRAYS)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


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
        items = [checked(_text(path, encoding), str(path))]
    elif suffix in _RECORDS:
        items = [checked(_field(x, field, at), at) for at, x in _records(path, encoding)]
    elif suffix in _ARRAYS:
        items = [checked(x, at) for at, x in _embeddings(str(path), _arrays(path))]
    else:
        raise ValueError(f"{path} is of no known kind. Give a file in {', '.join(_SUFFIXES)}.")
    if not any(len(item.strip() if isinstance(item, str) else item) for item in items):
        raise ValueError(f"{path} is empty.")
    return items


def _text(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    encoding = encoding or json.detect_encoding(data)  # UTF-8, -16 and -32 name themselves
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ValueError(
            f"{path}, line {line}: the byte 0x{error.object[error.start]:02X} is not {encoding}. "
            "Save the file as UTF-8, or name its encoding, such as --encoding cp1252."
        ) from None
    return re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))


def _records(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """One value after another, or an array of them, each with its place."""
    text, decoder = _text(path, encoding), json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while start := _NOT_SPACE.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
            ) from None
        if isinstance(value, list):
            yield from ((f"{path}, item {number}", x) for number, x in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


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
