"""A server on a loopback port, in a thread of the test's own process."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx

from kvcomp.evaluation.serve.app import Server
from kvcomp.evaluation.serve.model import ServedModel, Settings
from kvcomp.model.chat import ChatTemplate
from tests.support.agents import RESPONSE_TEMPLATE, TEMPLATE
from tests.support.scripted import scripted


@contextmanager
def serving(model, tokenizer, press=None, api_key=None, **settings):
    """Yields its `url`, an `http` client for that, the `served` model and the running `jobs`."""
    settings = Settings(**{"name": "tiny", **settings})
    served = ServedModel(model, ChatTemplate(tokenizer), press, settings)
    server = Server(served, api_key)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as http:
                yield SimpleNamespace(url=url, http=http, served=served, jobs=server.jobs)
        finally:
            server.should_exit = True
            thread.join()


def calling_model():
    """It reasons and calls `tide`. After the tool's result, it answers."""
    call = json.dumps({"name": "tide", "arguments": {"day": 3}})
    first = ["\n", "<think>", "Look it up.", "</think>", "<call>", call, "</call>", "<|im_end|>"]
    after_result = "{% if add_generation_prompt and messages[-1].role == 'tool' %}\t{% endif %}"
    chain = [*first, "\t", "At", " six", " o'clock.", "<|im_end|>"]
    model, tokenizer = scripted(chain, TEMPLATE + after_result, attention="sdpa")
    model.lm_head.weight.data *= 10  # so that sampling follows the script too
    tokenizer.response_template = RESPONSE_TEMPLATE
    return model, tokenizer


def chat(server, messages="Which pier?", **body):
    """The response to a short greedy request. A text is the user's one message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    body = {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 6} | body
    return server.http.post("/chat/completions", json=body)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.005)
