"""Each request's work runs in a thread of its own, and is cancelled if its client goes away.

The event loop only moves bytes. A worker never waits for it, so a slow reader stalls nobody.
"""

import asyncio
import json
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from kvcomp.errors import Failure
from kvcomp.evaluation.serve.protocol import MOST_BYTES, MOST_REQUESTS, ApiError

log = logging.getLogger(__name__)

# It returns the reply, or else None once it has sent the chunks of a stream.
Work = Callable[[bytes, "Job"], dict[str, Any] | None]

WORKER = "kvcomp request"  # the name of each such thread
_DONE = b"data: [DONE]\n\n"


def error_response(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status)


class Job(Response):
    """One request, from the first byte of its body until its thread has ended."""

    def __init__(self, work: Work, running: set["Job"]) -> None:
        super().__init__()
        self._work, self._running = work, running
        self.cancel = threading.Event()
        self._loop = asyncio.get_running_loop()
        # A stream's events, if any, and then a whole response, or what ends the stream.
        self._output = asyncio.Queue[bytes | Response | ApiError]()
        self._ended = asyncio.Event()

    def send(self, chunk: dict[str, Any]) -> None:
        """From any thread. Until the first chunk, an error still has a status of its own."""
        self._from_thread(self._output.put_nowait, _event(chunk))

    def send_last(
        self, envelope: dict[str, Any], choices: list[dict[str, Any]], usage: Any, is_apart: bool
    ) -> None:
        """The usage is always sent: in a chunk of its own if it `is_apart`, or else in the last."""
        chunks = [envelope | {"choices": [choice]} for choice in choices]
        if is_apart:
            chunks.append(envelope | {"choices": []})
        chunks[-1]["usage"] = usage
        for chunk in chunks:
            self.send(chunk)

    def check_is_wanted(self) -> None:
        if self.cancel.is_set():
            raise CancelledError

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if len(self._running) >= MOST_REQUESTS:
            message = f"The server has {MOST_REQUESTS} requests already. Try again later."
            refusal = ApiError(message, code="rate_limit_exceeded", status=429)
            return await error_response(refusal)(scope, receive, send)
        self._running.add(self)
        try:
            if (body := await _body_of(Request(scope, receive))) is not None:
                threading.Thread(target=self._run, name=WORKER, args=[body], daemon=True).start()
                del body
                await self._reply(scope, receive, send)
        finally:
            self.cancel.set()
            self._running.remove(self)

    async def _reply(self, scope: Any, receive: Any, send: Any) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            first = await self._output.get()
        finally:
            watcher.cancel()  # a StreamingResponse watches for itself
        if isinstance(first, bytes):
            first = StreamingResponse(self._events(first), media_type="text/event-stream")
        elif isinstance(first, ApiError):
            first = error_response(first)
        await first(scope, receive, send)
        self.cancel.set()
        await self._ended.wait()

    async def _cancel_on_disconnect(self, receive: Any) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.cancel.set()

    async def _events(self, event: bytes) -> AsyncIterator[bytes]:
        while event is not _DONE:
            yield event
            if isinstance(following := await self._output.get(), ApiError):
                yield _event(following.body)
                break
            assert isinstance(following, bytes)
            event = following
        yield _DONE

    def _run(self, body: bytes) -> None:
        self._from_thread(self._output.put_nowait, self._outcome(body))
        self._from_thread(self._ended.set)

    def _outcome(self, body: bytes) -> bytes | Response | ApiError:
        """An error is made anew, as its traceback would keep the request's tensors alive."""
        try:
            reply = self._work(body, self)
            return _DONE if reply is None else JSONResponse(reply)
        except ApiError as error:
            own = error.body["error"]
            return ApiError(str(error), own["param"], own["code"], error.status)
        except CancelledError:  # only a client of a server that is stopping will read this
            return ApiError("The server is stopping.", status=503)
        except Exception as error:
            failure = Failure.of(error)
        log.error(f"A request failed.\n{failure.traceback}")
        cause = "ran out of memory" if failure.out_of_memory else "failed"
        return ApiError(f"The request {cause}. The server's log has the details.", status=500)

    def _from_thread(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop is closed if the server has stopped
            self._loop.call_soon_threadsafe(function, *arguments)


async def _body_of(request: Request) -> bytes | None:
    """None if the client has left."""
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError("The Content-Type must be application/json.", status=415)
    body, size = bytearray(), int(request.headers.get("content-length", 0))
    while max(size, len(body)) <= MOST_BYTES:
        if (message := await request.receive())["type"] != "http.request":
            return None
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MOST_BYTES:
            return bytes(body)
    raise ApiError(f"The body has more than {MOST_BYTES:,} bytes.", status=413)


def _event(chunk: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(chunk, allow_nan=False)}\n\n".encode()
