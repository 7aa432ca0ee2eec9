"""A failing cell is recorded, and stops nothing else."""

import signal
import time

import pytest
import torch

from kvcomp.engine import decode, prefill
from kvcomp.evaluation.benchmarks import base as benchmark
from kvcomp.evaluation.sweep import answers
from kvcomp.evaluation.sweep.measures import fidelity
from kvcomp.evaluation.sweep.peak_memory import peak_memory


def test_two_of_four_cells_raise(command, compressed, monkeypatch):
    command.summarizes = True
    told, spy = [], prefill.compress

    def note_log(*arguments, **options):
        [log] = command.folder.glob("out/logs/*/0/kvcomp.log")
        told.append(log.read_text().count("failed on sample"))
        return spy(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(prefill, "compress", note_log)
        assert command.run("press=broken,knorm", "ratio=0.25,0.5", "batch_size=4") == 1
    assert told == [0, 2], "both errors are logged before the second context starts"
    closing = command.stderr.partition("Some work failed")[2]
    assert closing.count("this press is broken") == 2
    assert "broken ratio=0.25" in closing
    assert command.results()["press"].value_counts().to_dict() == {"knorm": 8, "none": 4}
    assert len(command.records("error")) == 8
    assert "knorm" in command.stdout

    compressed.clear()
    assert command.run("press=broken,knorm", "ratio=0.25,0.5") == 1
    assert {type(x).__name__ for _, presses in compressed for x in presses} == {"BrokenPress"}


def test_after_running_out_of_memory_together_cells_run_alone(command, monkeypatch, fallbacks):
    expected = command("press=knorm,keydiff", out="roomy").query("press != 'none'")
    real = decode.step

    def cramped(runtime, table, graphs, running):
        """Holds one compressed cache, and no whole one."""
        buffers = {id(x.context.stack.layers): x.context for x in running}
        if sum(len(x.stack.layers[0][0].keys) / (2 * x.length) for x in buffers.values()) > 0.6:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return real(runtime, table, graphs, running)

    monkeypatch.setattr(decode, "step", cramped)
    assert command.run("press=knorm,keydiff") == 1
    assert command.results().equals(expected.reset_index(drop=True))
    assert [error["out_of_memory"] for error in command.records("error")] == [True] * 4
    assert "- none, on" in command.stderr


def test_a_press_that_cannot_run_in_the_setting_fails_alone(command):
    assert command.run("press=finch,kvzip,knorm", "prefill_chunk_size=16", "fidelity=true") == 1
    assert "needs the whole context in one call" in command.stderr
    assert command.results().dropna(subset="kl_divergence")["press"].value_counts().to_dict() == {
        "knorm": 4,
        "none": 4,
    }
    assert command.run("press=finch", out="blind") == 1
    assert "Set query_aware=true" in command.stderr


def test_a_slow_answer_does_not_hold_back_the_storing_of_others(command, monkeypatch):
    command.samples[0] |= {"max_new_tokens": 30, "generation": {"eos_token_id": 999}}
    command.use(command.samples)
    stored, real = [], decode.step

    def note_stored(*arguments):
        stored.append(len(command.records("row")))
        return real(*arguments)

    monkeypatch.setattr(decode, "step", note_stored)
    assert len(command("press=knorm")) == 8
    assert stored[5:] == [6] * 25


def test_a_question_that_is_too_long_fails_alone(command):
    command.samples[0]["question"] = "x" * 9000
    command.use(command.samples)
    assert command.run() == 1
    assert "limit is 8192" in command.stderr
    assert set(command.results()["sample_id"]) == {"0-1", "1-0", "1-1"}


def test_a_failing_metric_loses_no_prediction(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(benchmark, "score_row", lambda *_: 1 / 0)
        assert command.run() == 1
    unscored, scored = command.results(), command()
    assert unscored["score"].isna().all()
    assert scored["score"].notna().all()
    assert unscored["prediction"].equals(scored["prediction"])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_logits_that_are_not_finite_have_no_fidelity(bad, side):
    logits = torch.zeros(2, 3, 5)
    logits[..., 0] = -torch.inf  # a token that the model never writes
    assert fidelity(*logits) == {"kl_divergence": 0, "top1_agreement": 1}
    logits[side, 1, 2] = bad
    with pytest.raises(ValueError, match="not finite"):
        fidelity(*logits)


def test_a_cell_whose_logits_are_not_finite_fails_alone(command, monkeypatch):
    def overflowing(baseline, cell):
        return fidelity(baseline, cell if cell is baseline else cell * torch.nan)

    monkeypatch.setattr(answers, "fidelity", overflowing)
    assert command.run("press=knorm", "fidelity=true") == 1
    assert "knorm ratio=0.5, on" in command.stderr
    measured = command.results().groupby("press")["top1_agreement"].count()
    assert measured.to_dict() == {"none": 4, "knorm": 0}


def test_a_scheduler_that_gives_up_ends_the_job_and_blames_no_press(command, monkeypatch):
    def give_up(*_):
        raise RuntimeError("Job not requeued because: timed-out too many times.")

    monkeypatch.setattr(decode, "step", lambda *_: signal.raise_signal(signal.SIGUSR2))
    before = signal.signal(signal.SIGUSR2, give_up)
    try:
        assert command.run() == 1
    finally:
        assert signal.signal(signal.SIGUSR2, before) is give_up
    assert "It was interrupted. Job not requeued" in command.stderr
    assert not command.records("error")


def test_each_memory_peak_belongs_to_its_own_job():
    def job(size):
        with peak_memory(torch.device("cpu")) as peak:
            held = torch.ones(size, dtype=torch.uint8)
            deadline = time.monotonic() + 10
            while peak.bytes < 0.9 * size and time.monotonic() < deadline:
                time.sleep(0.01)
            del held
        return peak.bytes

    assert 360e6 <= job(400_000_000) < 450e6
    assert 45e6 <= job(50_000_000) < 100e6
