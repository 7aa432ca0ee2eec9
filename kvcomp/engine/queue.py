"""The requests that wait for a row, read from the caller's stream only as they are needed."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from kvcomp.engine.request import Request


class RequestQueue:
    def __init__(self, stream: Iterable[Request]) -> None:
        self._stream, self._waiting = iter(stream), deque[Request]()
        # The stream's own error is held back, so that the requests before it are still answered.
        self.stream_error: Exception | None = None

    def __iter__(self) -> Iterator[Request]:
        """Look ahead, without taking any."""
        number = 0
        while number < len(self._waiting) or self._read():
            yield self._waiting[number]
            number += 1

    def first(self) -> Request | None:
        return next(iter(self), None)

    def pop(self) -> Request:
        return self._waiting.popleft()

    def put_first(self, requests: Sequence[Request]) -> None:
        self._waiting.extendleft(reversed(requests))

    def _read(self) -> bool:
        try:
            self._waiting.append(next(self._stream))
        except StopIteration:
            return False
        except Exception as error:
            self._stream, self.stream_error = iter(()), error
            return False
        return True
