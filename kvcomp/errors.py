"""What errors share, and how every command ends when it meets one."""

import difflib
import functools
import os
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

_OUT_OF_MEMORY = (
    "out of memory",
    "outofmemory",
    "memoryerror",
    "can't allocate memory",
    "not enough memory",
)
# The switches that users of Hydra and of lm-evaluation-harness know. Each works for all commands.
_SHOW_TRACEBACK = {"HYDRA_FULL_ERROR": "1", "LMEVAL_LOG_LEVEL": "DEBUG"}


class UnsupportedError(NotImplementedError):
    """Raised when kvcomp refuses a model, a cache or an option that it cannot compute exactly."""


class FailedWorkError(RuntimeError):
    """Raised at the end of a run whose input was good, but some of whose work failed."""


BAD_INPUT = (ValueError, TypeError, OSError, ImportError, UnsupportedError)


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


def unknown(what: str, name: str, valid: Iterable[str]) -> str:
    """The message for a mistyped name, with the valid ones."""
    names = sorted(valid)
    listed = textwrap.fill(
        f"Valid names: {', '.join(names) or 'there are none'}.", 100, break_on_hyphens=False
    )
    return f"There is no {what} {name!r}.{did_you_mean(name, names)}\n{listed}"


def explain(error: BaseException) -> str:
    """An error's message, to quote in another. Its type is named unless the message is enough."""
    is_enough = isinstance(error, ValueError | OSError | UnsupportedError)
    return str(error) if is_enough else f"{type(error).__name__}: {error}"


def as_command(
    name: str, *, when_stopped: str = "Stopped."
) -> Callable[[Callable[[list[str]], None]], Callable[..., int]]:
    """Turn a function of a command line's words into an entry point that returns the exit status.

    Bad input is printed as one message, and gives the status 2, as argparse's own errors do. Work
    that ran and failed gives 1, and so does any other error, which keeps its traceback.

    Args:
        name: The command's name, with which its messages begin.
        when_stopped: What to print after Ctrl-C, which gives the status 130.
    """

    def decorate(function: Callable[[list[str]], None]) -> Callable[..., int]:
        @functools.wraps(function)
        def main(words: Sequence[str] | None = None) -> int:
            try:
                function(list(sys.argv[1:] if words is None else words))
            except KeyboardInterrupt:
                print(f"\n{when_stopped}", file=sys.stderr)
                return 130
            except (*BAD_INPUT, FailedWorkError) as error:
                if any(os.environ.get(key) == value for key, value in _SHOW_TRACEBACK.items()):
                    raise
                print(f"{name}: {error}", file=sys.stderr)
                return 1 if isinstance(error, FailedWorkError) else 2
            return 0

        return main

    return decorate
