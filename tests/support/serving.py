"""A server on a loopback port, in a thread of the test's own process."""

import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx

from kvcomp.evaluation.serve.app import Server
from kvcomp.evaluation.serve.model import ServedModel, Settings
from kvcomp.model.chat import ChatTemplate


@contextmanager
def serving(model, tokenizer, press=None, api_key=None, **settings):
    """Yields its `url`, an `http` client for that, the `served` model and the running `jobs`."""
    settings = Settings(**{"name": "tiny", **settings})
    served = ServedModel(model, ChatTemplate(tokenizer), press, settings)
    server = Server(served, api_key)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as http:
                yield SimpleNamespace(url=url, http=http, served=served, jobs=server.jobs)
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.005)
