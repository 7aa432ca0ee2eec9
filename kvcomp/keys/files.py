"""Digests of JSON values, of files, and of kvcomp's own source."""

import ast
import hashlib
import json
import logging
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

import kvcomp

log = logging.getLogger(__name__)

_LARGE_FILE = 2**24  # bytes. It takes longer to write than a file's times take to tick.


def digest(value: Any) -> str:
    """Of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def of_files(paths: Iterable[Path]) -> str:
    """Of the files' names and whole contents. A process reads an unchanged large file once."""
    found = []
    for path in sorted(paths):
        if path.is_file():
            stat = path.stat()
            read = _file_digest if stat.st_size > _LARGE_FILE else _file_digest.__wrapped__
            found.append([path.name, read(path.resolve(), stat.st_mtime_ns, stat.st_ctime_ns)])
    return digest(found)


@cache
def _file_digest(path: Path, *times: int) -> str:
    found = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_LARGE_FILE):
            found.update(block)
    return found.hexdigest()


@cache  # a process runs the code that it has loaded, whatever happens to the files
def of_kvcomp(*exempt: str, home: Path = Path(__file__).parents[1]) -> str:
    """Of kvcomp's source but for the `exempt` packages, and without comments and layout."""
    files = [x for x in home.rglob("*.py") if not any(home / name in x.parents for name in exempt)]
    key = {x.relative_to(home).as_posix(): _meaning(ast.parse(x.read_bytes())) for x in files}
    if any(kvcomp._IMPORTED_AT < x.stat().st_mtime <= time.time() for x in files):
        log.warning(
            "kvcomp's files have changed since it was imported, so no stored result is reused, "
            "and no other process will reuse these. Restart Python."
        )
        key["imported at"] = kvcomp._IMPORTED_AT
    return digest(key)


def _meaning(node: Any) -> Any:
    """Without docstrings. Empty fields are left out too, as new Pythons add some."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _meaning(value)) for name, value in ast.iter_fields(node)]
        return [type(node).__name__, *(field for field in fields if field[1])]
    if isinstance(node, list):
        return [
            _meaning(x)
            for x in node
            if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))
        ]
    return node
