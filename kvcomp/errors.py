"""What errors share."""

import difflib
import traceback
from collections.abc import Iterable
from dataclasses import dataclass

_OUT_OF_MEMORY = (
    "out of memory",
    "outofmemory",
    "memoryerror",
    "can't allocate memory",
    "not enough memory",
)


class UnsupportedError(NotImplementedError):
    """Raised when kvcomp refuses a model, a cache or an option that it cannot compute exactly."""


@dataclass(frozen=True)
class Failure:
    """An error as a value, so that other work can go on.

    It holds only text, as the error itself would keep its frames' tensors alive.
    """

    message: str
    traceback: str
    out_of_memory: bool

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        message = f"{type(error).__name__}: {error}"
        memory = any(phrase in message.lower() for phrase in _OUT_OF_MEMORY)
        return cls(message, "".join(traceback.format_exception(error)), memory)


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence to add to a message, if a valid name is close."""
    close = difflib.get_close_matches(name, sorted(valid), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
