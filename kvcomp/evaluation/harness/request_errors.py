"""Errors that say which of a task's documents has caused them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lm_eval.api.instance import Instance

from kvcomp.errors import UnsupportedError


class RequestError(ValueError):
    """`number` counts the requests of one call from 0."""

    def __init__(self, number: int, reason: str) -> None:
        super().__init__(number, reason)
        self.number, self.reason, self.place = number, reason, f"Request {number}"

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@contextmanager
def checking_request(number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, UnsupportedError) as error:
        raise RequestError(number, str(error)) from error


@contextmanager
def naming_documents(requests: Sequence[Instance]) -> Iterator[None]:
    """The harness hands some methods only texts and tokens, so those know a request by number."""
    try:
        yield
    except RequestError as error:
        if (request := requests[error.number]).task_name is not None:
            error.place = f"Task {request.task_name}, doc_id {request.doc_id}"
        raise
