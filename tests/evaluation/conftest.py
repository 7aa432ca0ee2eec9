import gc

import pytest

from kvcomp.engine import prefill
from kvcomp.evaluation.launch import run
from kvcomp.evaluation.results.plots import lines
from tests.evaluation.command import Command


@pytest.fixture
def drawing_command(tmp_path, model_folder, capsys, monkeypatch):
    """The whole command, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    gc.freeze()  # or each command's collection would walk through all of torch
    yield Command(tmp_path, model_folder, capsys)
    gc.unfreeze()


@pytest.fixture
def command(drawing_command, monkeypatch):
    """Only plans and runs, as the summary and the plot take longer than a tiny sweep.

    A test that reads the table sets `command.summarizes = True`.
    """
    summarize = run._summarize
    monkeypatch.setattr(run, "_summarize", lambda *x: drawing_command.summarizes and summarize(*x))
    monkeypatch.setattr(lines, "overview_png", lambda table: b"")
    return drawing_command


@pytest.fixture
def compressed(monkeypatch):
    """The presses of each prompt that is prefilled, with that prompt."""
    calls, real = [], prefill.compress

    def spy(runtime, plans):
        for prompt in dict.fromkeys(plan.prompt for plan in plans):
            calls.append((prompt, [plan.press for plan in plans if plan.prompt is prompt]))
        return real(runtime, plans)

    monkeypatch.setattr(prefill, "compress", spy)
    return calls
