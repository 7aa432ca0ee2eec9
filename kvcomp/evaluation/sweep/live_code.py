"""What a class does, where no file can be trusted to say, as in a notebook."""

import dis
import hashlib
import inspect
import logging
import pickle
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

_WRAPPERS = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    cached_property: "func",
}
_BOOKKEEPING = ("__dataclass_", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "_abc_")


def described(
    item: Any,
    modules: Collection[str],
    others: set[str] | None = None,
    seen: frozenset[int] = frozenset(),
) -> Any:
    """As JSON: its code, and whatever of `modules` that code reads, such as helpers and weights.

    What it reads of any other module is only named, and `others` gains that module.
    """
    if id(item) in seen:
        return "again"
    others = set() if others is None else others

    def inner(part: Any) -> Any:
        return described(part, modules, others, seen | {id(item)})

    if item is None or isinstance(item, str | bytes | int | float):
        return repr(item)
    if inspect.ismodule(item):
        if item.__name__ in modules:
            return inner({name: x for name, x in vars(item).items() if not name.startswith("__")})
        others.update(x for x in list(sys.modules) if f"{x}.".startswith(f"{item.__name__}."))
        return item.__name__
    if isinstance(item, CodeType):
        return [item.co_code.hex(), item.co_names, inner(item.co_consts)]
    if inspect.isclass(item) or inspect.isfunction(item):
        if item.__module__ not in modules:
            others.add(str(item.__module__))
            return f"{item.__module__}.{item.__qualname__}"
        return inner(getattr(item, "__wrapped__", None) or _members(item))
    for wrapper, attribute in _WRAPPERS.items():
        if isinstance(item, wrapper):
            return inner(getattr(item, attribute))
    if isinstance(item, Mapping):
        return [inner(pair) for pair in item.items()]
    if isinstance(item, list | tuple):
        return list(map(inner, item))
    if isinstance(item, set | frozenset):
        return sorted(map(str, map(inner, item)))
    if isinstance(item, nn.Module) or (
        type(item).__module__ in modules and hasattr(item, "__dict__")
    ):
        return inner([type(item), vars(item)])
    others.add(str(type(item).__module__))
    return _fingerprint(item)


def _fingerprint(item: Any) -> str:
    """What cannot be read never counts as unchanged."""
    try:
        if isinstance(item, Tensor):  # whose pickle holds its address
            flat = item.detach().cpu().flatten().contiguous()
            item = str(item.dtype), tuple(item.shape), flat.view(torch.uint8).numpy().tobytes()
        return hashlib.sha256(pickle.dumps(item)).hexdigest()
    except Exception as error:  # pickling runs the object's own code
        log.warning(
            f"A press's code reads a {type(item).__name__}, which cannot be compared ({error}). "
            "So its stored rows are not reused."
        )
        return uuid.uuid4().hex


def _members(item: Any) -> Any:
    if inspect.isclass(item):
        own = {name: x for name, x in vars(item).items() if not name.startswith(_BOOKKEEPING)}
        return item.__bases__, own
    names = sorted(set(_names(item.__code__)) & item.__globals__.keys())
    read = {name: item.__globals__[name] for name in names}
    enclosed = [cell.cell_contents for cell in item.__closure__ or ()]
    return item.__code__, item.__defaults__, item.__kwdefaults__, read, enclosed


def _names(code: CodeType) -> Iterator[str]:
    """Of globals alone: an attribute such as `layer.keys` is not the notebook's own `keys`."""
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
