"""Failures as values, so that one cell's does not stop the others."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

_OUT_OF_MEMORY = (
    "out of memory",
    "outofmemory",
    "memoryerror",
    "can't allocate memory",
    "not enough memory",
)

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    """An error as text. The error itself would keep its frames' tensors alive."""

    message: str
    traceback: str
    out_of_memory: bool

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        message = f"{type(error).__name__}: {error}"
        memory = any(phrase in message.lower() for phrase in _OUT_OF_MEMORY)
        return cls(message, "".join(traceback.format_exception(error)), memory)


def attempt(function: Callable[..., T], *arguments: Any, **options: Any) -> T | Failure:
    try:
        return function(*arguments, **options)
    except Exception as error:
        return Failure.of(error)


def attempt_each(
    presses: Sequence[int],
    function: Callable[..., Sequence[T | Exception]],
    *arguments: Any,
    **options: Any,
) -> dict[int, T | Failure]:
    """Each press's value or failure, from a call that gives both, or that fails as a whole."""
    values = attempt(function, *arguments, **options)
    if isinstance(values, Failure):
        return dict.fromkeys(presses, values)
    return {
        press: Failure.of(value) if isinstance(value, Exception) else value
        for press, value in zip(presses, values, strict=True)
    }
