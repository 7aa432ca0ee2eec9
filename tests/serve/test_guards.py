"""What the server refuses, and that a client who fails or leaves harms no other."""

import gc
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import presses
from kvcomp.engine.context import Context
from kvcomp.evaluation.serve import jobs
from kvcomp.evaluation.serve.chat_reply import ReplyStream
from kvcomp.evaluation.serve.model import SharedEncoder
from tests.support.agents import TIDE
from tests.support.serving import chat, serving, wait_until
from tests.support.tiny import tiny_model, tiny_tokenizer

JSON = {"content-type": "application/json"}
HELLO = [{"role": "user", "content": "Hello"}]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert not any(name.startswith("access-control") for name in response.headers)
    return f"{error['code']}: {error['message']}"


def said(role="user", **fields):
    return {"messages": [{"role": role, **fields}, *HELLO]}


def test_what_is_not_honoured_is_refused_by_name(server):
    image = {"type": "image_url", "image_url": {"url": "file:///picture.png"}}
    half = {"function": {"name": "tide", "arguments": '{"day": "\\ud800"}'}}
    for body, cause in [
        ({"best_of": 2}, "unsupported_parameter: best_of"),
        ({"press": {"_target_": "os.system"}}, "press is not supported"),
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"chat_template_kwargs": {"bos_token": "<|im_end|>"}}, "bos_token is not supported"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "enable_thinking"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"reasoning_effort": "<|im_end|>"}, "reasoning_effort: Input should be"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"parallel_tool_calls": False}, "parallel_tool_calls"),
        ({"skip_special_tokens": True}, "skip_special_tokens"),
        ({"tools": [TIDE], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [TIDE | {"function": {"name": "tide", "strict": True}}]}, "strict_tools=false"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"tools": [TIDE] * 1025}, "at most 1024"),
        ({"temperature": "0"}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_completion_tokens": 7}, "differ"),
        ({"max_tokens": 9000}, "context_length_exceeded"),
        ({"n": 129}, "128"),
        ({"stop": ["x"] * 65}, "at most 64"),
        ({"stop": ""}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}, "the assistant's"),
        (said("<|im_end|>", content="Hi"), "messages.0.role"),
        (said(content=[image]), "messages.0.content.0"),
        (said(), "no content"),
        ({"messages": [{"tool_calls": [0] * 1000}] * 17}, "16,384 tool calls"),
        ({"metadata": {"ids": [1, 2**64]}}, "64 bits"),
        (said("assistant", tool_calls=[half]), "surrogate"),
    ]:
        assert cause in refusal(chat(server, **body))
    assert "model_not_found" in refusal(chat(server, model="gpt2"), 404)


def test_what_asks_for_nothing_is_accepted(server):
    neutral = {"parallel_tool_calls": True, "response_format": {"type": "text"}, "user": "me"}
    neutral |= {"logit_bias": {}, "logprobs": False, "stop": None, "top_k": -1, "audio": None}
    neutral |= {"tools": [TIDE], "tool_choice": "none", "skip_special_tokens": False}
    neutral |= {"spaces_between_special_tokens": False}
    assert chat(server, **neutral).json()["choices"] == chat(server).json()["choices"]


def test_a_body_must_be_plain_json_of_a_bounded_size(server, monkeypatch):
    def post(content, headers=JSON):
        return server.http.post("/chat/completions", content=content, headers=headers)

    def with_schema(value):
        tool = {"type": "function", "function": {"name": "f", "parameters": {"x": "VALUE"}}}
        body = {"messages": HELLO, "max_tokens": 1, "tools": [tool]}
        return json.dumps(body).replace('"VALUE"', value)

    assert post(with_schema("[" * 50 + "]" * 50)).status_code == 200
    for value, cause in [
        *(("[" * depth + "]" * depth, "nested") for depth in (70, 100_000)),
        *((number, "NaN") for number in ("NaN", "-Infinity", "1e999")),
        ("9" * 30, "64 bits"),
        ("9" * 5000, "digits"),
        ('{"\\ud800": 1}', "surrogate"),
        ("", "not JSON"),
    ]:
        assert cause in refusal(post(with_schema(value)))
    assert "not JSON" in refusal(post(b"\xff")) and "dictionary" in refusal(post("[]"))
    for headers in ({}, {"content-type": "text/plain"}):
        assert "Content-Type" in refusal(post(with_schema("1"), headers), 415)
    monkeypatch.setattr(jobs, "MOST_BYTES", 100)
    for content in (with_schema("1"), iter([b" " * 60, b" " * 60])):  # the second is chunked
        assert "100 bytes" in refusal(post(content), 413)


def test_a_prompt_that_is_far_too_long_is_refused_before_it_is_tokenised(server, monkeypatch):
    encoder, text = server.served.builder.encoder, "tide " * 10_000
    assert encoder.surely_exceeds(text, 49_000) and not encoder.surely_exceeds(text, 50_000)
    monkeypatch.setattr(SharedEncoder, "encode", None)
    for response in (
        chat(server, text),
        chat(server, **said("assistant", content=text)),
        server.http.post("/completions", json={"prompt": text}),
        server.http.post("/completions", json={"prompt": [[5] * 9000, "The next."]}),
    ):
        assert "context_length_exceeded" in refusal(response)


def test_a_prompt_that_is_slow_to_tokenise_holds_up_no_other(server, monkeypatch):
    encode, begun, other_is_done = SharedEncoder.encode, threading.Event(), threading.Event()

    def slowly(*arguments, **options):
        if not begun.is_set():
            begun.set()
            assert other_is_done.wait(5)
        return encode(*arguments, **options)

    monkeypatch.setattr(SharedEncoder, "encode", slowly)
    with ThreadPoolExecutor(1) as client:
        slow = client.submit(chat, server, "<|im_end|>")
        assert begun.wait(5) and chat(server, stream=True).status_code == 200
        other_is_done.set()
        assert slow.result().status_code == 200


def test_only_its_routes_are_served_and_not_to_web_pages(server):
    root = server.url.removesuffix("/v1")
    for path in ("/docs", "/redoc", "/openapi.json", "/v1/models/gpt2"):
        refusal(server.http.get(root + path), 404)
    refusal(server.http.options("/chat/completions"), 405)
    for headers in (
        {"origin": "https://example.org"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"host": "example.org", "origin": "http://example.org"},
        {"host": "127.0.0.1.example.org"},
    ):
        refusal(server.http.get("/models", headers=headers), 403)
        refusal(server.http.post("/chat/completions", headers=headers, json={}), 403)
    for headers in ({"origin": root}, {"host": "localhost:9"}, {"host": "[::1]:9"}):
        assert server.http.get("/models", headers=headers).json()["data"][0]["id"] == "tiny"


def test_a_key_is_needed_once_one_is_set_and_a_folders_path_stays_private(tmp_path):
    with serving(tiny_model(), tiny_tokenizer(), api_key="sesame", name=str(tmp_path)) as server:
        for given in (b"", b"Bearer sesam", b"Basic sesame", b"Bearer s\xe9same"):
            response = server.http.get("/models", headers={"authorization": given})
            assert "invalid_api_key" in refusal(response, 401)
        refusal(chat(server), 401)
        server.http.headers.update({"authorization": "Bearer sesame", "host": "node7:8000"})
        for name in (str(tmp_path), tmp_path.name):
            assert chat(server, model=name).json()["model"] == tmp_path.name
        assert str(tmp_path) not in server.http.get("/models").text + chat(server).text


@contextmanager
def long_request(server, **body):
    """A client that reads nothing, and leaves at the end of the block."""
    body = json.dumps({"messages": HELLO, "max_tokens": 8000, **body})
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
        client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_answer_and_frees_its_cache(server, stream, monkeypatch):
    def contexts():
        return sum(type(x) is Context for x in gc.get_objects())

    alone, steps = chat(server).json()["choices"], []
    gc.collect()
    before = contexts()
    hook = server.served.parts.root.lm_head.register_forward_hook(lambda *_: steps.append(1))
    with hook, long_request(server, stream=stream):
        wait_until(lambda: len(steps) > 3)
        assert chat(server).json()["choices"] == alone
        wait_until(lambda: len(server.jobs) == 1)
        assert contexts() > before
        monkeypatch.setattr(jobs, "MOST_REQUESTS", 1)
        assert "rate_limit_exceeded" in refusal(chat(server), 429)
    wait_until(lambda: not server.jobs, seconds=2)
    assert contexts() == before  # with no collection of garbage
    assert chat(server).json()["choices"] == alone


def test_a_client_that_leaves_while_it_waits_costs_no_prefill(server, monkeypatch):
    calls = []
    monkeypatch.setattr(server.served, "tokenizing", threading.Semaphore(1))
    layer = server.served.parts.decoder.layers[0]
    with layer.register_forward_hook(lambda *_: calls.append(1)):
        with server.served.tokenizing:
            with long_request(server, max_tokens=5):
                wait_until(lambda: server.jobs)
            wait_until(lambda: all(job.cancel.is_set() for job in list(server.jobs)))
        wait_until(lambda: not server.jobs)
    assert not calls


def test_one_requests_failure_is_its_own_and_tells_the_client_nothing(
    fallbacks, caplog, monkeypatch
):
    class Picky(presses.KnormPress):
        def score(self, layer):
            if layer.keys.shape[1] > 100:
                raise ValueError("/secret/path")
            return super().score(layer)

    texts, together = ["Which pier?", "x" * 200, "Which boat?"], threading.Barrier(3)

    def ask(text):
        together.wait()
        return chat(server, text)

    with serving(
        tiny_model(attention="sdpa"), tiny_tokenizer(), Picky(0.5), pool_bytes=0
    ) as server:
        with ThreadPoolExecutor(3) as clients:
            first, failed, last = clients.map(ask, texts)
        assert "secret" not in refusal(failed, 500) and "/secret/path" in caplog.text
        for response, text in ((first, texts[0]), (last, texts[2])):
            assert response.json()["choices"] == chat(server, text).json()["choices"]
        assert refusal(chat(server, texts[1], stream=True), 500) == refusal(failed, 500)
        monkeypatch.setattr(ReplyStream, "rest_of", lambda *_: 1 / 0)  # once it has begun
        *_, error, done, _ = chat(server, texts[0], stream=True).text.split("\n\n")
        assert json.loads(error.removeprefix("data: ")) == failed.json() and "[DONE]" in done
