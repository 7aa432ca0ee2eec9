"""What stands in a result's key for a user's own function, object or table."""

import functools
import inspect
import json
import sys
from collections.abc import Iterable
from typing import Any

import pandas as pd
import xxhash

from kvcomp.evaluation.sweep.code_keys import press_code
from kvcomp.evaluation.sweep.live_code import attributes_of, described, globals_read
from kvcomp.evaluation.sweep.source_files import code_digest, imported_files

_FINGERPRINT_LENGTH = 8


def fingerprint(parts: Iterable[Any]) -> str:
    """Of JSON values and arrays. The hash is a fast one, as the parts may be many gigabytes."""
    found = xxhash.xxh3_64()
    for part in parts:
        is_array = isinstance(part, memoryview)
        found.update(part if is_array else json.dumps(part, default=_plain).encode())
    return found.hexdigest()[:_FINGERPRINT_LENGTH]


def code_and_state(item: Any, known: frozenset[int] = frozenset()) -> list[Any]:
    """Of a function or an object: its code, as for a press, and the values that it carries.

    `known` has the ids of objects that are keyed elsewhere, such as a model that a hook mentions.
    """
    owners: list[Any] = []  # the functions and classes whose code runs
    carried = _carried(item, owners, known)
    in_files = [x for x in owners if _was_imported(x.__module__)]
    live = {"__main__", *(x.__module__ for x in owners if x not in in_files)}
    used: set[str] = set()
    state = described(carried, live, used, known)
    return [state, press_code(in_files), code_in_files(used)]


def code_in_files(modules: Iterable[str]) -> list[str]:
    """Of these modules and of what they import, but for installed libraries."""
    return sorted(map(code_digest, imported_files(modules, package="presses").values()))


def _was_imported(module: str) -> bool:
    """A notebook was not, and no file says what its code is."""
    return module != "__main__" and getattr(sys.modules.get(module), "__spec__", None) is not None


def _carried(item: Any, owners: list[Any], known: frozenset[int]) -> Any:
    if id(item) in known:
        return None
    if isinstance(item, functools.partial):
        return [_carried(item.func, owners, known), item.args, item.keywords]
    if inspect.ismethod(item):
        return [_carried(x, owners, known) for x in (item.__func__, item.__self__)]
    wrapped = _carried(item.__wrapped__, owners, known) if hasattr(item, "__wrapped__") else None
    if inspect.isfunction(item):
        owners.append(item)
        enclosed = [cell.cell_contents for cell in item.__closure__ or ()]
        # A notebook may have set a constant of an imported module.
        constants = {
            k: x for k, x in globals_read(item).items() if isinstance(x, str | int | float)
        }
        own = item.__code__, item.__defaults__, item.__kwdefaults__, enclosed, constants
        return [item, own, wrapped]
    if wrapped is not None:  # as by functools.cache
        return wrapped
    if inspect.isroutine(item):  # written in C
        return item.__qualname__
    owners.append(kind := item if inspect.isclass(item) else type(item))
    return kind if kind is item else [kind, attributes_of(item)]


def table_rows(data: Any) -> Iterable[Any]:
    """Of a DataFrame or a `datasets.Dataset`, whatever format that has been set to."""
    if isinstance(data, pd.DataFrame):
        return [list(data.columns), *data.itertuples(index=False, name=None)]
    return data.with_format(None)


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):  # whose order differs between processes
        return sorted(map(str, value))
    return value.tolist() if hasattr(value, "tolist") else str(value)
