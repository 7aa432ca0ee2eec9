"""Reading code: whether it is the user's, a digest of its instructions, and whether a hook only
watches the model.
"""

import builtins
import dis
import importlib.metadata
import importlib.util
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kvcomp.keys.digests import digest

# A result's key has their versions, or kvcomp's code. Their own hooks and patches come and go.
PLATFORM = {"kvcomp", "torch", "transformers", "accelerate", "huggingface_hub", "kernels"}
PLATFORM |= {"typing_extensions", *sys.stdlib_module_names} - {"__main__"}
SCALARS = (str, bytes, bool, int, float, complex, type(None), type(...))
LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
FUNCTIONS = (FunctionType, partial, staticmethod, classmethod)

# For `only_watches`.
_LOADS_ONE = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
_WRITES = ("INPLACE", "STORE_SLICE", "DELETE", "IMPORT")
_SIZES = ("shape", "size", "numel", "ndim", "dtype", "device", "layer_idx")
# Attributes and functions that change none of what they are given.
_READS = {name for x in (Tensor, nn.functional, np, np.ndarray, str, time) for name in dir(x)}
_READS -= {"fill", "fill_diagonal", "put", "put_along_axis", "putmask", "place", "copyto"}
_READS |= {*_SIZES, "append", "extend", "get", "items", "keys", "logits", "last_hidden_state"}
_READS |= {"nn", "functional", "linalg", "cat", "tensor", "no_grad", "synchronize"}
_READS |= {"tokenizer", "decode", "batch_decode", "convert_ids_to_tokens"}
_HARMLESS: tuple[Any, ...] = (len, tuple, list, dict, int, float, bool, str, isinstance, type)
_HARMLESS += (print, min, max, sum, round, sorted, range, zip, enumerate)
_HARMLESS += (torch, Tensor, nn.functional, np, time)


def home_of(item: Any) -> str:
    """Where it was written, whatever name it has taken over from a function that it wraps."""
    if inspect.isfunction(item):
        return str(item.__globals__.get("__name__"))
    return str((item if inspect.isclass(item) else type(item)).__module__)


def package_of(item: Any) -> str:
    return home_of(layers_of(item)[-1]).partition(".")[0]


def layers_of(item: Any) -> list[Any]:
    """A callable, and each one that it passes its call on to."""
    if isinstance(item, partial):
        return layers_of(item.func)
    if isinstance(item, staticmethod | classmethod) or inspect.ismethod(item):
        return layers_of(item.__func__)
    wrapped = getattr(item, "__dict__", {}).get("__wrapped__")
    return [item] if wrapped is None else [item, *layers_of(wrapped)]


def is_foreign(item: Any, owner: str = "") -> bool:
    """Whether any of it is from neither the platform nor the package of the module `owner`."""
    packages = {home_of(x).partition(".")[0] for x in layers_of(item)}
    return bool(packages - PLATFORM - {owner.partition(".")[0]})


def is_library(package: str) -> bool:
    if package in PLATFORM or package == "__main__":  # which may be an installed launcher's
        return package in PLATFORM
    module = sys.modules.get(package)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(x in str(place) for place in places for x in ("site-packages", "dist-packages"))


@cache
def version_of(module: str) -> str:
    """Without a build label such as "+cpu", so that another machine can resume."""
    package = module.partition(".")[0]
    if package in PLATFORM:
        return ""
    try:
        return importlib.metadata.version(package).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:  # it is installed under another name
        return str(getattr(sys.modules.get(package), "__version__", "")).partition("+")[0]


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@cache
def instructions(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]


@cache
def code_digest(code: CodeType) -> str:
    """A constant counts where it is loaded, so a docstring does not."""

    def argument(step: dis.Instruction) -> Any:
        if step.opcode not in dis.hasconst:
            return step.arg, step.argrepr
        value = code.co_consts[step.arg or 0]
        if isinstance(value, CodeType):
            return code_digest(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    steps = [[x.opname, argument(x)] for x in instructions(code)]
    return digest([steps, code.co_varnames, getattr(code, "co_exceptiontable", b"").hex()])


def patches_of(*kinds: type) -> dict[str, Any]:
    """Methods that were set on a library's class from elsewhere, as by `LlamaMLP.forward = ...`."""
    return {
        f"{owner.__name__}.{name}": x
        for owner in dict.fromkeys(base for kind in kinds for base in kind.__mro__)
        for name, x in vars(owner).items()
        if isinstance(x, FUNCTIONS) and is_foreign(x, owner.__module__)
    }


@contextmanager
def unwatched(model: nn.Module) -> Iterator[None]:
    """For a call that the user has not asked for, and whose hooks should not take note of it."""
    tables = [x for own in model.modules() for x in (own._forward_pre_hooks, own._forward_hooks)]
    hooks = [(table, key, x) for table in tables for key, x in table.items() if is_foreign(x)]
    if not all(only_watches(x) for *_, x in hooks):  # one may need another's notes
        hooks = []
    try:
        for table, key, _ in hooks:
            table[key] = lambda *_: None
        yield
    finally:
        for table, key, hook in hooks:
            table[key] = hook


def only_watches(hook: Any) -> bool:
    """Whether a hook plainly changes nothing: it counts or times calls, or notes what it sees.

    What such a hook reads changes with every call, so a key that held it would never match.
    """
    if inspect.isfunction(call := inspect.getattr_static(type(hook), "__call__", None)):
        hook = call.__get__(hook)
    [function, *wrapped] = layers_of(hook)
    if wrapped or not inspect.isfunction(function):
        return False
    code, variables = function.__code__, inspect.getclosurevars(function)
    steps = [x for inner in nested(code) for x in instructions(inner)]
    owner = getattr(hook, "__self__", None)
    held = {k: x for k, x in getattr(owner, "__dict__", {}).items() if k in code.co_names}
    space = vars(builtins) | function.__globals__
    values = held | {x.argval: space.get(x.argval) for x in steps if x.opname == "LOAD_GLOBAL"}
    values |= variables.nonlocals
    notes = {name for name, x in values.items() if isinstance(x, list | dict | set)}
    arguments = list(inspect.signature(function).parameters)[owner is not None :]

    def loads_notes(at: int) -> bool:
        return steps[at].argval in notes and not steps[at].opname.endswith(("FAST", "CONST"))

    def returns_nothing(at: int, step: dis.Instruction) -> bool:
        if at >= len(instructions(code)):  # as in a comprehension
            return True
        if step.opname != "RETURN_VALUE":
            return step.opname != "RETURN_CONST" or step.argval is None
        first = next(i for i, x in enumerate(steps) if x.opname.startswith("LOAD"))
        is_one_call = code.co_name == "<lambda>" and not any("JUMP" in x.opname for x in steps)
        if is_one_call and "CALL" in steps[at - 1].opname and loads_notes(first):
            names = (x.argval for x in steps if x.opname in LOADS_ATTRIBUTE)
            method = next((x for x in names if x not in (*_SIZES, "setdefault")), None)
            return method in ("append", "extend") or steps[first + 1].argval in ("add", "update")
        is_none = steps[at - 1].opname == "LOAD_CONST" and steps[at - 1].argval is None
        return is_none and not step.is_jump_target

    def takes_only_sizes(at: int, step: dis.Instruction) -> bool:
        loaded = step.argval if isinstance(step.argval, tuple) else [step.argval]
        if "LOAD_FAST" not in step.opname or not any(x in arguments for x in loaded):
            return True
        use = next(x for x in steps[at + 1 :] if x.opname not in ("LOAD_CONST", "BINARY_SUBSCR"))
        return use.opname in LOADS_ATTRIBUTE and use.argval in _SIZES

    def writes_only_notes(at: int, step: dis.Instruction) -> bool:
        name, value = step.argval, values.get(str(step.argval))
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            is_error = isinstance(value, type) and issubclass(value, BaseException)
            is_value = name in notes or isinstance(value, (*SCALARS, Tensor))
            is_value |= any(hasattr(type(value), x) for x in ("get_vocab", "_sanitize_parameters"))
            return is_value or is_error or any(value is x for x in _HARMLESS)
        if step.opname in LOADS_ATTRIBUTE:
            is_pure = name in _READS and not name.endswith("_") and not hasattr(type(owner), name)
            return is_pure or name in notes or loads_notes(at - 1)
        if step.opname == "STORE_ATTR":
            is_apart = owner is not None and not isinstance(owner, nn.Module)
            return is_apart and steps[at - 1].argval == code.co_varnames[0]
        if step.opname == "STORE_SUBSCR":
            index = at - 1 - (steps[at - 1].opname == "LOAD_ATTR")
            return steps[index].opname in _LOADS_ONE and loads_notes(index - 1)
        in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        return not (in_place or step.opname.startswith(_WRITES))

    def always(check: Callable[[int, dis.Instruction], bool]) -> bool:
        return all(check(at, step) for at, step in enumerate(steps))

    only_counts = (
        not code.co_cellvars and always(takes_only_sizes) and not _reaches_a_model(values, {})
    )
    constants = repr([x.co_consts for x in nested(code)])
    has_output = "'out'" in constants or "'inplace'" in constants
    only_notes = always(writes_only_notes) and not has_output
    return always(returns_nothing) and (only_counts or only_notes)


def _reaches_a_model(item: Any, seen: dict[int, Any]) -> bool:
    if isinstance(item, nn.Module | Tensor) or hasattr(item, "to_diff_dict"):
        return True
    if id(item) in seen or isinstance(item, SCALARS):
        return False
    seen[id(item)] = item
    if isinstance(item, dict | list | tuple | set):
        inside = list(item.values() if isinstance(item, dict) else item)
    elif inspect.isfunction(item):
        inside = [*inspect.getclosurevars(item)[:2], item.__defaults__]
    elif inspect.ismodule(item) and is_library(item.__name__.partition(".")[0]):
        inside = []
    else:
        inside = [
            getattr(item, x, None) for x in ("__dict__", "__self__", "__func__", "func", "args")
        ]
    return any(_reaches_a_model(x, seen) for x in inside)
