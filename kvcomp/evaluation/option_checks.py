"""Checking one option of a benchmark or a command, which comes as it was typed."""

from collections.abc import Collection, Iterable
from typing import Any

from kvcomp.errors import did_you_mean
from kvcomp.press.budget import check_count


def listed(value: Any) -> list[Any]:
    """One value or several, as a list without repeats."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return list(dict.fromkeys(value)) if several else [value]


def check_choice(kind: str, value: Any, valid: Collection[str]) -> None:
    if value not in list(valid):
        hint = did_you_mean(str(value), valid)
        raise ValueError(f"Unknown {kind} {value!r}.{hint} Valid names: {', '.join(valid)}.")


def chosen_tasks(benchmark: str, tasks: Any, valid: Collection[str]) -> list[str]:
    """The tasks asked for; None asks for all."""
    names = list(valid) if tasks is None else listed(tasks)
    if not names:
        raise ValueError(f"benchmark.tasks is empty. Valid names: {', '.join(valid)}.")
    for name in names:
        check_choice(f"{benchmark} task", name, valid)
    return names


def check_positive(name: str, value: Any, optional: bool = False) -> None:
    if not (optional and value is None):
        check_count(name, value, least=1)


def positive_list(name: str, values: Any) -> list[int]:
    numbers = listed(values)
    for number in numbers or [values]:
        check_positive(name, number)
    return numbers
