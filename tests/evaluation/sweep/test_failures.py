"""A failing cell is recorded, and stops nothing else."""

import time

import torch

from kvcomp.evaluation.sweep import ledger
from kvcomp.evaluation.sweep.memory import peak_memory
from kvcomp.pipeline import cells


def test_two_of_four_cells_raise(command, compressed, monkeypatch):
    told, spy = [], cells.compress_cells

    def note_log(*arguments, **options):
        [log] = command.folder.glob("out/logs/*/0/kvcomp.log")
        told.append(log.read_text().count("failed on sample"))
        return spy(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(cells, "compress_cells", note_log)
        assert command.run("press=broken,knorm", "ratio=0.25,0.5") == 1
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


def test_after_running_out_of_memory_together_cells_run_alone(command, monkeypatch):
    expected = command("press=knorm,keydiff", out="roomy").query("press != 'none'")
    real = cells.answer_cells

    def cramped(pipe, chosen, *arguments, **options):
        """Holds one compressed cache, and no whole one."""
        answers = real(pipe, chosen, *arguments, **options)
        if sum(own[0].kept_fraction for own in answers) > 0.6:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return answers

    monkeypatch.setattr(cells, "answer_cells", cramped)
    assert command.run("press=knorm,keydiff") == 1
    assert command.results().equals(expected.reset_index(drop=True))
    assert [error["out_of_memory"] for error in command.records("error")] == [True] * 4
    assert "- none, on" in command.stderr


def test_a_question_that_is_too_long_fails_alone(command):
    command.samples[0]["question"] = "x" * 9000
    command.use(command.samples)
    assert command.run() == 1
    assert "limit is 8192" in command.stderr
    assert set(command.results()["sample_id"]) == {"0-1", "1-0", "1-1"}


def test_a_failing_metric_loses_no_prediction(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ledger, "score_row", lambda *_: 1 / 0)
        assert command.run() == 1
    unscored, scored = command.results(), command()
    assert unscored["score"].isna().all()
    assert scored["score"].notna().all()
    assert unscored["prediction"].equals(scored["prediction"])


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
