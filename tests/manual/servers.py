"""The servers that a page starts: in this process, on the tiny model, and on free ports."""

import queue
import re
import threading
from unittest import mock

from kvcomp.evaluation.serve import cli
from kvcomp.evaluation.serve.app import Server

_running = []  # each server, with its thread
_in_place_of = {}  # by what the page says, what is there in this run


def start(words, model):
    started, run = queue.Queue(), Server.run

    def noting(server, sockets):
        started.put((server, sockets[0].getsockname()[1]))
        run(server, sockets)

    def command():
        started.put(cli.main([*others, f"model.name={model}", "port=0", "max_tokens=8"]))

    given = dict(word.partition("=")[::2] for word in words)
    others = [x for x in words if not x.startswith(("&", "port=", "model.name=", "budget="))]
    if "budget" in given:  # the tiny tokenizer has a token for each byte of what is protected
        others.append(f"budget={4 * int(given['budget'])}")
    with mock.patch.object(Server, "run", noting):
        (thread := threading.Thread(target=command, daemon=True)).start()
        outcome = started.get(timeout=120)
    assert isinstance(outcome, tuple), f"{words} ended with the status {outcome}."
    _running.append((outcome[0], thread))
    _in_place_of[f"127.0.0.1:{given.get('port', 8000)}/"] = f"127.0.0.1:{outcome[1]}/"
    _in_place_of[given.get("model.name", str(model))] = str(model)


def redirected(text):
    """A client's code, so that it calls those servers, and nothing else on this machine."""
    addresses = re.findall(r"(?:127\.0\.0\.1|localhost):\d+/", text)
    assert {*addresses} <= _in_place_of.keys(), f"The page has not started all of {addresses}."
    for written, there in _in_place_of.items() if addresses else ():
        text = text.replace(written, there)
    return text


def stop_all():
    for server, thread in _running:
        server.should_exit = True
        thread.join()
    _running.clear()
    _in_place_of.clear()
