"""Whether code is the user's or a library's, and a digest of a function's instructions."""

import dis
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

from kvcomp.keys.files import digest

# A result's key has their versions, or kvcomp's code. Their own hooks and patches come and go.
PLATFORM = {"kvcomp", "torch", "transformers", "accelerate", "huggingface_hub", "kernels"}
PLATFORM |= {"typing_extensions", *sys.stdlib_module_names} - {"__main__"}
SCALARS = (str, bytes, bool, int, float, complex, type(None), type(...))
LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
FUNCTIONS = (FunctionType, partial, staticmethod, classmethod)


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
