"""The routes, who may call them, and the server that runs them."""

import hmac
import ipaddress
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import Response

from kvcomp.evaluation.serve import chat, completions
from kvcomp.evaluation.serve.jobs import WORKER, Job, error_response
from kvcomp.evaluation.serve.model import ServedModel
from kvcomp.evaluation.serve.protocol import ApiError

# Each runs in a worker thread, as `Work` in jobs.py says.
_ENDPOINTS: dict[str, Callable[[ServedModel, bytes, Job], dict[str, Any] | None]] = {
    "/v1/chat/completions": chat.answer,
    "/v1/completions": completions.answer,
}


class Server(uvicorn.Server):
    def __init__(self, model: ServedModel, api_key: str | None = None) -> None:
        self.jobs: set[Job] = set()
        app = _app(model, api_key, self.jobs)
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                proxy_headers=False,
                timeout_keep_alive=120,  # longer than clients keep theirs, or a reuse may race it
                timeout_graceful_shutdown=2,
            )
        )

    @property
    def has_work(self) -> bool:
        return any(thread.name == WORKER for thread in threading.enumerate())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for job in self.jobs:
            job.cancel.set()
        await super().shutdown(sockets)


def _app(model: ServedModel, api_key: str | None, jobs: set[Job]) -> FastAPI:
    async def check_caller(request: Request) -> None:
        _check_caller(request, api_key)

    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(check_caller)])
    card = {
        "id": model.name,
        "object": "model",
        "created": model.started,
        "owned_by": "kvcomp",
        "max_model_len": model.position_limit,
    }

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        model.check_name(name)
        return card

    async def start_job(request: Request) -> Response:
        return Job(partial(_ENDPOINTS[request.scope["route"].path], model), jobs)

    for path in _ENDPOINTS:
        app.post(path)(start_job)
    for kind in (ApiError, 404, 405, Exception):
        app.add_exception_handler(kind, _in_openais_form)
    return app


async def _in_openais_form(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    if (status := getattr(error, "status_code", 500)) == 500:
        return error_response(ApiError("The server failed. Its log has the details.", status=500))
    routes = ", ".join([*(f"POST {path}" for path in _ENDPOINTS), "GET /v1/models"])
    return error_response(ApiError(f"This server answers only {routes}.", status=status))


def _check_caller(request: Request, api_key: str | None) -> None:
    """Any web page can have a browser call loopback, or point a name of its own at it."""
    headers, host = request.headers, request.headers.get("host", "")
    is_own = headers.get("origin", f"http://{host}") == f"http://{host}"
    if not is_own or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise ApiError("Web pages of other origins may not call this server.", status=403)
    if api_key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if not is_right or scheme.lower() != "bearer":
            raise ApiError("The API key is missing or wrong.", code="invalid_api_key", status=401)
    elif not _names_loopback(host):
        raise ApiError("With no API key set, the Host must be localhost or 127.0.0.1.", status=403)


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return "@" not in host and (name == "localhost" or ipaddress.ip_address(name).is_loopback)
    except ValueError:
        return False
