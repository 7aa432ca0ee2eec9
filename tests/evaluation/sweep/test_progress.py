"""A job's progress bar, as a user reads it."""

import re
import sys
from types import SimpleNamespace

import pytest

import kvcomp
from kvcomp.evaluation.sweep import job
from kvcomp.evaluation.sweep.job_store import PendingSample
from tests.evaluation.command import samples

SHOWN = r"(\d+)%\|.*?\| (\d+)/(\d+) compressed, (\d+)/(\d+) answered \[[\d:]+<(.*?)\]"


class Fitting(kvcomp.Press):
    """As Condense, it works on each context in turn, after the prefill that they all share."""

    def compress(self, layer):
        return layer

    def finish(self, context):
        print("[fitting]", file=sys.stderr)


@pytest.fixture(autouse=True)
def _every_step_is_drawn(monkeypatch):
    monkeypatch.setattr(job, "_QUIET_SECONDS", 0)


def test_the_bar_moves_within_a_shared_prefill_and_counts_each_step_once(command, capsys):
    command.use(samples(contexts=3, questions=2, max_new_tokens=2))
    words = [x for x in command.arguments("press=own", "fidelity=true") if not x.startswith("out=")]
    kvcomp.run_sweep(*words, presses={"own": Fitting()}, out="out")
    between_fits = capsys.readouterr().err.split("[fitting]")
    at_each_fit = [re.findall(SHOWN, text)[-1] for text in between_fits]
    assert [x[1:5] for x in at_each_fit] == [
        *((str(done), "6", "0", "12") for done in range(3)),
        ("6", "6", "12", "12"),
    ]


def test_cells_that_fail_count_as_done(command):
    assert command.run("press=finch", "limit=1") == 1  # it needs to see the question
    assert re.findall(SHOWN, command.stderr)[-1] == ("100", "2", "2", "2", "2", "00:00")


def test_each_stage_has_an_estimate_of_its_own(monkeypatch, capsys):
    """100 contexts take 6 s each to compress, and their answers 1 s each."""
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(job, "time", clock)
    asked = [kvcomp.Sample(**x) for x in samples(contexts=100, questions=1, length=1)]
    progress, left = job.ProgressBar([[PendingSample(x, (0,), False, False)] for x in asked]), []
    for note, seconds in ((progress.note_compressed, 6), (progress.note_answered, 1)):
        for sample in asked:
            clock.seconds += seconds
            note(sample, 0)
            left.append(re.findall(SHOWN, capsys.readouterr().err)[-1][-1])
    progress.close()
    assert [left[done - 1] for done in (1, 50, 101, 140)] == ["?", "05:00+", "?", "01:00"]
