"""Reading users' text and JSON files, and writing files so that a crash leaves no half of one."""

import ast
import bz2
import gzip
import json
import lzma
import os
import re
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def _from_zstandard(data: bytes) -> bytes:
    """Large corpora are published with the longest window, which must be allowed."""
    from backports import zstd

    return zstd.decompress(data, options={zstd.DecompressionParameter.window_log_max: 31})


COMPRESSIONS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": _from_zstandard,
}


def uncompressed_name(path: str) -> str:
    """Both rows.jsonl and rows.jsonl.gz give rows.jsonl."""
    name, suffix = os.path.splitext(path)
    return name if suffix.lower() in COMPRESSIONS else path


def content_suffix(path: Path) -> str:
    """The suffix that says what a file holds."""
    return PurePath(uncompressed_name(path.name)).suffix.lower()


def _read_bytes(path: Path | zipfile.Path) -> bytes:
    data, suffix = path.read_bytes(), PurePath(path.name).suffix.lower()
    try:
        return COMPRESSIONS[suffix](data) if suffix in COMPRESSIONS else data
    except Exception as error:  # the libraries' errors share no base class
        raise ValueError(f"{path} is not a whole {suffix} file: {error}.") from None


def read_text(path: Path | zipfile.Path, encoding: str | None = None) -> str:
    """Return a file's text, with every line ending turned into a line feed.

    Args:
        path: The file, as a `Path`. If its name ends in .gz, .bz2, .xz or .zst, it is decompressed
            first.
        encoding: The file's encoding. UTF-8, UTF-16 and UTF-32 are recognised without it. Any other
            must be named, as it could only be guessed.
    """
    data = _read_bytes(path)
    encoding = encoding or json.detect_encoding(data)
    try:
        return re.sub("\r\n?", "\n", data.decode(encoding).removeprefix("\ufeff"))
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ValueError(
            f"{path}, line {line}: the byte 0x{error.object[error.start]:02X} is not {encoding}. "
            "Save the file as UTF-8, or name its encoding: for Western Windows, "
            "benchmark.encoding=cp1252 for your own data, or --encoding cp1252 to calibrate."
        ) from None


def read_records(
    path: Path | zipfile.Path, encoding: str | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield a pair `(place, value)` for each JSON value in a file.

    The values stand one after another, as in a .jsonl file, or in an array. The place is a text
    such as `"rows.jsonl, line 3"`, for use in error messages. The arguments are those of
    [`read_text`][kvcomp.read_text].
    """
    text, decoder = read_text(path, encoding), json.JSONDecoder(object_pairs_hook=_unique)
    line, counted, end = 1, 0, 0
    while start := _NOT_SPACE.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: {error}.") from None
        if isinstance(value, list):
            yield from ((f"{path}, row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in pairs:
        if cells.setdefault(name, value) is not value:
            raise ValueError(f"the field {name!r} is given twice")
    return cells


def parse_literal(text: str) -> Any:
    """The value of a JSON or Python literal; None if the text is neither. Nothing is run."""
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about a stray backslash
                return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` if the block succeeds."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give a file name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode  # the user's default; safetensors would make it private
        yield scratch
        scratch.chmod(mode)
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)
