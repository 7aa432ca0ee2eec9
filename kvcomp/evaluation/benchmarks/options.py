"""Checking a benchmark's options, which come as typed on a command line."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any


def listed(value: Any) -> list[Any]:
    """One value or several, as a list without repeats."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return list(dict.fromkeys(value)) if several else [value]


def check_choice(kind: str, value: Any, valid: Collection[str]) -> None:
    if value not in list(valid):
        close = difflib.get_close_matches(str(value), list(valid), n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"Unknown {kind} {value!r}.{hint} Valid names: {', '.join(valid)}.")


def chosen_tasks(benchmark: str, tasks: Any, valid: Collection[str]) -> list[str]:
    """The tasks asked for; None asks for all."""
    names = list(valid) if tasks is None else listed(tasks)
    if not names:
        raise ValueError(f"benchmark.tasks is empty. Valid names: {', '.join(valid)}.")
    for name in names:
        check_choice(f"{benchmark} task", name, valid)
    return names


def check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1; got {value!r}.")


def positive_list(name: str, values: Any) -> list[int]:
    numbers = listed(values)
    for number in numbers or [values]:
        check_positive(name, number)
    return numbers
