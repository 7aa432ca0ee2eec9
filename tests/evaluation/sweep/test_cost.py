"""Time and memory for each cell, against amounts that are known beforehand."""

from types import SimpleNamespace

import pytest

from kvcomp.evaluation.results.columns import COST_COLUMNS
from kvcomp.evaluation.sweep import cost
from kvcomp.evaluation.sweep.model import Model


def test_times_are_those_of_a_model_with_a_known_speed(command, monkeypatch):
    """On this clock a token takes a second to read, and the model's first call an hour more."""
    command.summarizes = True
    command("limit=1")  # the answers first, so that the timing starts on a cold model
    read, load = [], Model._load

    def slowed(self):
        pipe = load(self)
        pipe.model.get_input_embeddings().register_forward_hook(
            lambda _, inputs, output: read.append(inputs[0].numel() + (0 if read else 3600))
        )
        pipe.model.generation_config.eos_token_id = list(range(1, pipe.model.config.vocab_size))
        return pipe

    monkeypatch.setattr(Model, "_load", slowed)
    monkeypatch.setattr(cost, "time", SimpleNamespace(perf_counter=lambda: sum(read)))
    results = command("limit=1", "cost=true")
    context, question, *steps = read[-6:]
    assert [context] * 2 == results["context_tokens"].tolist()
    assert steps == [1] * 4, "an end token does not cut the run short"
    assert results["first_token_seconds"].tolist() == [context + question] * 2
    assert results["seconds_per_token"].tolist() == results["tokens_per_second"].tolist() == [1, 1]
    assert f" {1000 * (context + question)} " in command.stdout


def test_each_peak_belongs_to_its_own_cell(command):
    results = command("press=hungry", "press.megabytes=200,50,0", "limit=1", "cost=true")
    peaks = results.set_index("press_options")["peak_memory_bytes"]
    assert peaks["megabytes=200"] - peaks["megabytes=50"] == 150e6
    assert 50e6 < peaks["megabytes=50"] <= 50e6 + peaks["megabytes=0"]
    assert results["cache_bytes"][0] < peaks[""] < 10e6


def test_cost_is_added_to_a_finished_folder_and_then_kept(command, compressed, monkeypatch):
    with monkeypatch.context() as patch:  # a failed measurement keeps the answers
        patch.setattr(cost.CostMeter, "measure", lambda *_: 1 / 0)
        assert command.run("cost=true") == 1
    before = command.results()
    assert len(before) == 8
    compressed.clear()
    after = command("cost=true")
    assert {len(presses) for _, presses in compressed} == {1}, "only cells alone were run"
    assert len(command.records("row")) == 8
    assert before[COST_COLUMNS].isna().all(axis=None)
    timed = [*COST_COLUMNS, "tokens_per_second"]
    assert after.drop(columns=timed).equals(before.drop(columns=COST_COLUMNS))
    assert after.dropna(subset=COST_COLUMNS)["sample_id"].tolist() == ["0-0", "1-0"] * 2
    assert command("fidelity=true")[COST_COLUMNS].equals(after[COST_COLUMNS])
    monkeypatch.setattr(Model, "_load", lambda _: pytest.fail("the model was loaded"))
    assert command("cost=true")[COST_COLUMNS].equals(after[COST_COLUMNS])
