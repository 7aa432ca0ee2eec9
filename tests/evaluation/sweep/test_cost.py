"""Time, memory and tokens per second for each cell, against amounts that are known beforehand."""

import itertools
from types import SimpleNamespace

import pytest

from kvcomp.engine import decode
from kvcomp.evaluation.results.columns import COST_COLUMNS
from kvcomp.evaluation.sweep import cost
from kvcomp.evaluation.sweep.model import Model
from tests.evaluation.command import samples
from tests.support.pretend import PretendCuda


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


@pytest.mark.slow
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


# With an axis of batch sizes.


@pytest.fixture
def steps(monkeypatch):
    """For each decoding step, where each row's compressed keys lie. A step takes a second."""
    found, real = [], decode.step

    def spy(runtime, table, graphs, running):
        found.append([x.context.stack.segments(0)[0].positions.data_ptr() for x in running])
        return real(runtime, table, graphs, running)

    monkeypatch.setattr(decode, "step", spy)
    monkeypatch.setattr(cost.Clock, "now", lambda self: len(found))
    return found


def test_each_batch_size_is_timed_with_a_context_for_every_answer(command, steps, compressed):
    command.use(samples(1, 1))
    results = command("press=knorm", "cost=true", "batch_size=1,3")
    assert results["setting"].nunique() == 1 and len(results) == 2
    assert results["tokens_per_second_batch_1"].tolist() == [1, 1]
    assert results["tokens_per_second_batch_3"].tolist() == [3, 3]
    assert results["tokens_per_second"].tolist() == [3, 3]
    runs = [(count, len(list(own))) for count, own in itertools.groupby(map(len, map(set, steps)))]
    assert runs[-3:] == [(3, 16), (1, runs[-2][1]), (3, 16)]


@pytest.mark.slow
def test_on_a_gpu_the_steps_are_timed_as_they_overlap(command, steps):
    command.use(samples(1, 1))
    with PretendCuda() as cuda, cuda.counting() as counts:
        cuda.read_by_reference()
        results = command("press=none", "cost=true", "batch_size=2")
    assert results["tokens_per_second_batch_2"].tolist() == [2]
    assert sum("graph" in queued for queued in counts.left_queued) >= 8


def test_a_rerun_times_only_the_new_batch_size(command, steps):
    command.use(samples(1, 1))
    command("press=none", "cost=true", "batch_size=2")
    steps.clear()
    results = command("press=none", "cost=true", "batch_size=2,4")
    assert list(map(len, steps)) == [4] * 16
    assert results[["tokens_per_second_batch_2", "tokens_per_second_batch_4"]].values.tolist() == [
        [2, 4]
    ]


@pytest.mark.slow
def test_a_batch_that_fits_only_when_compressed(command, steps):
    command.use(samples(1, 1, length=1000))
    whole = command("press=none", out="probe")["cache_bytes"].item()
    limit = f"memory_limit_gb={4 * whole / 1e9:.9f}"
    results = command("press=knorm", "ratio=0.9", "cost=true", "batch_size=1,8", limit)
    assert results["tokens_per_second_batch_8"].fillna(0).tolist() == [0, 8]
    assert results["tokens_per_second"].tolist() == [1, 8]
    assert "8 answers do not fit in memory together" in command.stdout + command.stderr
