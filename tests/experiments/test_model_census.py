"""The census tells a right result from a wrong one, a refusal and a crash."""

from dataclasses import replace

import pytest

from experiments.model_census.__main__ import main
from kvcomp.engine import hooks

pytestmark = pytest.mark.filterwarnings("ignore:With batch_size=2")


def outcomes(capsys):
    return [line.split()[:2] for line in capsys.readouterr().out.splitlines()[:-2]]


def test_a_right_model_is_exact_and_a_refusal_is_no_failure(capsys):
    assert main(["mistral", "bloom"]) == 0
    assert outcomes(capsys) == [["mistral", "exact"], ["bloom", "refused"]]


def test_a_window_that_is_one_token_too_long_is_wrong(monkeypatch, capsys):
    def longer(**settings):
        return replace(rule(**settings), window=settings["window"] + 1)

    rule = hooks.AttentionRule
    monkeypatch.setattr(hooks, "AttentionRule", longer)
    assert main(["mistral"]) == 1
    assert outcomes(capsys) == [["mistral", "wrong"]]


def test_an_error_that_is_no_refusal_is_a_crash(monkeypatch, capsys):
    monkeypatch.setattr("kvcomp.attach", None)
    assert main(["mistral"]) == 1
    assert outcomes(capsys) == [["mistral", "crashed"]]
