"""What stands in a result's key for a user's own function, object or table."""

import functools
import inspect
import json
from collections.abc import Iterable
from typing import Any

import pandas as pd
import xxhash

from kvcomp.evaluation.sweep.code_keys import press_code
from kvcomp.evaluation.sweep.live_code import described

_FINGERPRINT_LENGTH = 8


def fingerprint(parts: Iterable[Any]) -> str:
    """Of JSON values and arrays. The hash is a fast one, as the parts may be many gigabytes."""
    found = xxhash.xxh3_64()
    for part in parts:
        is_array = isinstance(part, memoryview)
        found.update(part if is_array else json.dumps(part, default=_plain).encode())
    return found.hexdigest()[:_FINGERPRINT_LENGTH]


def code_and_state(item: Any) -> list[Any]:
    """Of a function or an object: its code, as for a press, and the values that it carries."""
    if isinstance(item, functools.partial):
        return [code_and_state(item.func), described([item.args, item.keywords], {"__main__"})]
    if inspect.ismethod(item):
        return [code_and_state(item.__self__), item.__name__]
    item = inspect.unwrap(item) if not inspect.isfunction(item) else item  # as of functools.cache
    if inspect.isclass(item):
        return press_code([item])
    if inspect.isroutine(item) and not inspect.isfunction(item):  # written in C
        return [item.__qualname__]
    if inspect.isfunction(item):
        enclosed = [cell.cell_contents for cell in item.__closure__ or ()]
        state = [item.__code__, item.__defaults__, item.__kwdefaults__, enclosed]
        wrapped = [code_and_state(item.__wrapped__)] if hasattr(item, "__wrapped__") else []
        return [press_code([item]), described(state, {item.__module__}), *wrapped]
    kind = type(item)
    attributes = {
        name: value
        for name, value in getattr(item, "__dict__", {}).items()
        if not isinstance(getattr(kind, name, None), functools.cached_property)
    }
    return [kind.__qualname__, press_code([kind]), described(attributes, {kind.__module__})]


def table_rows(data: Any) -> Iterable[Any]:
    """Of a DataFrame or a `datasets.Dataset`, whatever format that has been set to."""
    if isinstance(data, pd.DataFrame):
        return [list(data.columns), *data.itertuples(index=False, name=None)]
    return data.with_format(None)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
