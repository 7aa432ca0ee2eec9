"""`kvcomp-serve`, from its words to Ctrl-C."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from kvcomp.evaluation.serve import cli
from kvcomp.evaluation.serve.app import Server
from tests.support.serving import chat

RUN = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
RUN += "from kvcomp.evaluation.serve.cli import main; sys.exit(main())"


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("KVCOMP_API_KEY", raising=False)


def test_bad_words_are_refused_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, cause in [
            ([f"port={taken.getsockname()[1]}"], "Cannot listen"),
            (["pool_gb=-1"], "pool_gb=-1"),
            (["--port", "1"], "Write port=VALUE"),
            (["api_key=sesame"], "KVCOMP_API_KEY"),
            (["port=0", "press=finch"], "needs to see the question"),
        ]:
            assert cli.main(["model.name=./absent", *words]) == 2
            assert cause in (error := capsys.readouterr().err) and "sesame" not in error


def test_any_address_but_loopback_needs_a_key(monkeypatch, capsys):
    def not_binding(address, **options):
        raise OSError(0, f"It would bind {address[0]}")

    monkeypatch.setattr(socket, "create_server", not_binding)
    for key, host, cause in [
        ("", "0.0.0.0", "needs an API key"),
        (" ", "::", "needs an API key"),
        ("", "0", "needs an API key"),
        ("", "localhost", "would bind 127.0.0.1"),
        ("sesame", "0.0.0.0", "would bind 0.0.0.0"),
    ]:
        monkeypatch.setenv("KVCOMP_API_KEY", key)
        assert cli.main([f"host={host}"]) == 2 and cause in capsys.readouterr().err
    assert cli.main([]) == 2 and "would bind 127.0.0.1" in capsys.readouterr().err


def test_help_and_a_missing_extra(monkeypatch, capsys):
    monkeypatch.setattr(cli, "find_spec", lambda name: None)
    assert cli.main(["--help"]) == 0
    printed = capsys.readouterr().out
    assert all(f"{name}=" in printed for name in cli._Options.model_fields)
    assert cli.main([]) == 2 and "kvcomp[serve]" in capsys.readouterr().err


@pytest.mark.slow
def test_the_fingerprint_tells_settings_apart(model_folder, monkeypatch):
    seen = []
    monkeypatch.setattr(Server, "__init__", lambda self, model, key: seen.append(model.settings))
    monkeypatch.setattr(Server, "run", lambda self, sockets: None)
    variants = ["seed=0", "pool_gb=1", "ratio=0.25", "protect=none", "bits=8", "press=knorm"]
    for word in [*variants, "prefill_chunk_size=8", "model.dtype=bfloat16"]:
        press = [] if word.startswith("press=") else ["press=keydiff"]
        assert cli.main([f"model.name={model_folder}", "port=0", *press, word]) == 0
    same, *different = (x.fingerprint for x in seen)
    assert same == different[0] and len(set(different)) == len(different)


@pytest.mark.slow
def test_it_starts_protects_the_system_prompt_and_ends_at_ctrl_c(model_folder):
    words = [f"model.name={model_folder}", "press=keydiff", "ratio=0.5", "port=0"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RUN, *words], env=environment, **pipes) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                messages = [{"role": x, "content": "A pier. " * 9} for x in ("system", "user")]
                response = chat(SimpleNamespace(http=http), messages, model=str(model_folder))
                usage, unprotected = response.json()["usage"], len(messages[1]["content"])
                evicted = (1 - usage["kept_fraction"]) * usage["context_tokens"]
                assert evicted == pytest.approx(unprotected / 2)
                body = {"messages": messages, "n": 64, "top_k": 2, "stream": True}
                with http.stream("POST", "/chat/completions", json=body) as running:
                    lines = running.iter_lines()
                    next(lines)
                    process.send_signal(signal.SIGINT)
                    assert "The server is stopping." in "".join(lines)
            assert process.wait(timeout=10) == 130
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
