"""Digests of JSON values, files, tensors and kvcomp's own source."""

import ast
import hashlib
import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

import kvcomp

log = logging.getLogger(__name__)
_LARGE_FILE = 2**24  # bytes. It takes longer to write than a file's times take to tick.
_WIDTH = 2039  # words of 8 bytes. It is prime, so that no column of a weight lines up with it.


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
    key = {x.relative_to(home).as_posix(): _meaning(x.read_bytes()) for x in files}
    if any(kvcomp._IMPORTED_AT < x.stat().st_mtime <= time.time() for x in files):
        log.warning(
            "kvcomp's files have changed since it was imported, so no stored result is reused, "
            "and no other process will reuse these. Restart Python."
        )
        key["imported at"] = str(kvcomp._IMPORTED_AT)
    return digest(key)


def _meaning(source: bytes) -> str:
    """The syntax tree as one flat text, which is several times quicker to make than nested lists.

    Docstrings are left out. So are empty fields, as new Pythons add some.
    """
    words: list[str] = []

    def add(node: Any) -> None:
        if not isinstance(node, ast.AST):
            words.append(ascii(node))
            return
        words.append(type(node).__name__)
        for name in node._fields:
            value = getattr(node, name)
            if isinstance(value, list):
                items = [x for x in value if not _is_docstring(x)]
            else:
                items = [] if value is None else [value]
            if items:
                words.append(name)
                for item in items:
                    add(item)
        words.append(")")

    add(ast.parse(source))
    return " ".join(words)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def weights_digest(model: nn.Module) -> str:
    """Return a digest of every value of the model's parameters, which any tuning changes.

    A press that remembers what it has measured on a model can tell by this when to measure again.
    It waits for a GPU, so call it in `prepare`. Weights that are offloaded are left out.
    """
    return digest(of_tensors([x for x in model.parameters() if not x.is_meta]))


def of_tensors(tensors: list[Tensor]) -> list[str]:
    """Each is reduced where it lies, and the results come to the host in one copy per device."""
    hashes = [xxhash.xxh3_128(f"{x.dtype} {list(x.shape)}".encode()) for x in tensors]
    by_device = defaultdict(list)
    for found, tensor in zip(hashes, tensors, strict=True):
        for part in stored_tensors(tensor):
            by_device[part.device].append((found, checksums(part)))
    for reduced in by_device.values():
        on_host = torch.cat([x for _, x in reduced]).cpu().numpy()
        for found, x in reduced:
            found.update(on_host[: len(x)].data)
            on_host = on_host[len(x) :]
    return [found.hexdigest() for found in hashes]


def stored_tensors(weight: Any) -> Iterator[Tensor]:
    """The weight itself, or the codes and scales inside one that torchao or quanto has made."""
    if is_traceable_wrapper_subclass(weight):
        for name in weight.__tensor_flatten__()[0]:
            yield from stored_tensors(getattr(weight, name))
    else:
        yield weight.detach().as_subclass(Tensor)


def checksums(tensor: Tensor) -> Tensor:
    """Bytes `[N]` on the tensor's device, which take no wait: the sums of the rows and of the
    columns of its words, and what fills no row.
    """
    data = _bytes(tensor.detach())
    whole = len(data) - len(data) % (8 * _WIDTH)
    if not whole:
        return data.clone()
    data = data.clone() if data.storage_offset() % 8 else data
    words = data[:whole].view(torch.int64).view(-1, _WIDTH)
    return torch.cat([_bytes(words.sum(0)), _bytes(words.sum(1)), data[whole:]])


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)
