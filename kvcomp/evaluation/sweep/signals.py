"""Keeping an error that a signal's handler raises apart from the errors of the work itself."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class Interrupted(BaseException):
    """No `Exception`, so that nothing records it as the failure of a press, and goes on."""


@contextmanager
def handlers_interrupt() -> Iterator[None]:
    """After a Slurm job's last requeue, submitit's handler raises an ordinary error."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # no other runs a handler
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    signal.signal(number, _interrupting(handler))
                    undo.callback(signal.signal, number, handler)
        yield


def _interrupting(handler: Callable[[int, Any], Any]) -> Callable[[int, Any], None]:
    def handle(number: int, frame: Any) -> None:
        try:
            handler(number, frame)
        except Exception as error:
            raise Interrupted(str(error)) from error

    return handle
