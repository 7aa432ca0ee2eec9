"""What a class does, where no file can be trusted to say, as in a notebook."""

import dis
import hashlib
import inspect
import logging
import pickle
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, partial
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
            name = f"{item.__module__}.{item.__qualname__}"
            is_lambda = inspect.isfunction(item) and item.__name__ == "<lambda>"
            return [name, inner(inspect.unwrap(item).__code__)] if is_lambda else name
        return inner(getattr(item, "__wrapped__", None) or _members(item))
    if isinstance(item, partial):
        return inner([item.func, item.args, item.keywords])
    if inspect.ismethod(item):
        return inner([item.__func__, item.__self__])
    if callable(item) and "__wrapped__" in getattr(item, "__dict__", ()):  # as by functools.cache
        return inner(item.__wrapped__)
    for wrapper, attribute in _WRAPPERS.items():
        if isinstance(item, wrapper):
            return inner(getattr(item, attribute))
    if isinstance(item, Mapping):
        return [inner(pair) for pair in item.items()]
    if isinstance(item, list | tuple):
        return list(map(inner, item))
    if isinstance(item, set | frozenset):
        return sorted(map(str, map(inner, item)))
    if isinstance(item, nn.Module) or type(item).__module__ in modules:
        return inner([type(item), attributes_of(item)])
    if hasattr(type(item), "itertuples"):  # equal DataFrames have different pickles
        return inner([list(item.columns), *item.itertuples(name=None)])
    others.add(str(type(item).__module__))
    return _fingerprint(item)


def attributes_of(item: Any) -> dict[str, Any]:
    """Its slots too, and not what it has worked out as a `cached_property`."""
    kind = type(item)
    slots = (x for base in kind.__mro__[:-1] for x in vars(base).values())
    names = [*getattr(item, "__dict__", ()), *(x.__name__ for x in slots if _is_slot(x))]
    given = (x for x in names if not isinstance(getattr(kind, x, None), cached_property))
    return {name: getattr(item, name, None) for name in given}


def _is_slot(member: Any) -> bool:
    return inspect.ismemberdescriptor(member) and not member.__name__.startswith("__")


def globals_read(function: Any) -> dict[str, Any]:
    names = sorted(set(_names(function.__code__)) & function.__globals__.keys())
    return {name: function.__globals__[name] for name in names}


def _fingerprint(item: Any) -> str:
    """What cannot be read never counts as unchanged."""
    try:
        if isinstance(item, Tensor):  # whose pickle holds its address
            flat = item.detach().cpu().flatten().contiguous()
            item = str(item.dtype), tuple(item.shape), flat.view(torch.uint8).numpy().tobytes()
        return hashlib.sha256(pickle.dumps(item)).hexdigest()
    except Exception as error:  # pickling runs the object's own code
        log.warning(
            f"A press, a metric or other code of yours reads a {type(item).__name__}, which cannot "
            f"be compared ({error}). So its stored rows are not reused."
        )
        return uuid.uuid4().hex


def _members(item: Any) -> Any:
    if inspect.isclass(item):
        own = {name: x for name, x in vars(item).items() if not name.startswith(_BOOKKEEPING)}
        return item.__bases__, {name: x for name, x in own.items() if not _is_slot(x)}
    enclosed = [cell.cell_contents for cell in item.__closure__ or ()]
    return item.__code__, item.__defaults__, item.__kwdefaults__, globals_read(item), enclosed


def _names(code: CodeType) -> Iterator[str]:
    """Of globals alone: an attribute such as `layer.keys` is not the notebook's own `keys`."""
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
