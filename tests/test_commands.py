"""All commands end alike when something goes wrong."""

import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

from kvcomp.errors import FailedWorkError, as_command

PROJECT = (Path(__file__).parents[1] / "pyproject.toml").read_text()
SCRIPTS = dict(re.findall(r'(\S+) = "(.+)"', PROJECT.split("[project.scripts]")[1].split("[")[0]))
# Each command's bad input, and what its message must name.
BAD_INPUT = {
    "kvcomp": (["limit=0"], "limit"),
    "kvcomp-calibrate": (["kvzap", "--model", "m", "--data", "absent", "--out", "x"], "absent"),
    "kvcomp-lm-eval": (["--tasks", "absent"], "not installed"),
    "kvcomp-report": (["absent"], "absent"),
    "kvcomp-score": (["absent"], "absent"),
    "kvcomp-serve": (["port=absent"], "port=absent"),
    "kvcomp-table": (["absent"], "absent"),
}


@pytest.fixture(autouse=True)
def no_tracebacks(monkeypatch):
    for name in ("HYDRA_FULL_ERROR", "LMEVAL_LOG_LEVEL"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("name", sorted(SCRIPTS.keys() | BAD_INPUT.keys()))
def test_bad_input_gives_one_line_and_the_status_2(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # The harness takes seconds to import. Its own tests give it bad input.
    monkeypatch.setattr("kvcomp.evaluation.harness.cli.find_spec", lambda name: None)
    words, cause = BAD_INPUT[name]
    assert resolve_name(SCRIPTS[name])(words) == 2
    printed = capsys.readouterr()
    [line] = printed.err.splitlines()
    assert line.startswith(f"{name}: ") and cause in line
    assert printed.out == "" and list(tmp_path.iterdir()) == []


def raising(error):
    @as_command("mine")
    def main(words):
        raise error

    return main


def test_failed_work_and_ctrl_c_have_their_own_status(capsys):
    assert raising(FailedWorkError("Two cells failed."))([]) == 1
    assert raising(KeyboardInterrupt())([]) == 130
    assert capsys.readouterr().err == "mine: Two cells failed.\n\nStopped.\n"


def test_a_fault_keeps_its_traceback_and_so_does_bad_input_on_request(monkeypatch):
    with pytest.raises(KeyError):
        raising(KeyError("a fault"))([])
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(ValueError, match="bad input"):
        raising(ValueError("bad input"))([])
