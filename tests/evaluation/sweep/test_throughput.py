"""`cost=true` with an axis of batch sizes."""

import itertools

import pytest

from kvcomp.engine import decode
from kvcomp.evaluation.sweep.cost import Clock
from tests.evaluation.command import samples
from tests.support.pretend import PretendCuda


@pytest.fixture
def steps(monkeypatch):
    """For each decoding step, where each row's compressed keys lie. A step takes a second."""
    found, real = [], decode.step

    def spy(runtime, table, graphs, running):
        found.append([x.context.stack.segments(0)[0].positions.data_ptr() for x in running])
        return real(runtime, table, graphs, running)

    monkeypatch.setattr(decode, "step", spy)
    monkeypatch.setattr(Clock, "now", lambda self: len(found))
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


def test_a_batch_that_fits_only_when_compressed(command, steps):
    command.use(samples(1, 1, length=1000))
    whole = command("press=none", out="probe")["cache_bytes"].item()
    limit = f"memory_limit_gb={4 * whole / 1e9:.9f}"
    results = command("press=knorm", "ratio=0.9", "cost=true", "batch_size=1,8", limit)
    assert results["tokens_per_second_batch_8"].fillna(0).tolist() == [0, 8]
    assert results["tokens_per_second"].tolist() == [1, 8]
    assert "8 answers do not fit in memory together" in command.stdout + command.stderr
