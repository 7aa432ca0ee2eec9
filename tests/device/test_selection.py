"""On a GPU, selection takes no wait, grows with no row, and is replayed from the step's graph."""

from unittest import mock

import pytest

import kvcomp
from kvcomp.engine import cuda_graphs, decode
from kvcomp.engine.request import Request
from tests.device.test_graphs import ENDLESS, TEXT, assert_close, logits_of, on_gpu
from tests.device.test_graphs import cuda as cuda
from tests.support.engine import Bench, limit_tails
from tests.support.selecting import MeanPages


def per_step(cuda, bench, press, rows):
    """The waits and operations of a step in the middle of the answers."""
    contexts, totals = [bench.compress(TEXT[: 30 + i], [press])[0] for i in range(rows)], []
    for count in (18, 18, 20):
        decoding = bench.decoding(count, **ENDLESS)
        with cuda.counting() as counts:
            bench.run(Request(x, bench.question("?"), decoding) for x in contexts)
        totals.append((counts.waits.total(), counts.operations.total()))
    return [(more - fewer) / 2 for fewer, more in zip(*totals[1:], strict=True)]


@pytest.mark.slow
def test_selection_adds_no_wait_and_the_same_operations_for_any_rows(cuda):
    bench = Bench(on_gpu(layers=1), cuda_graphs=False)
    added = []
    for rows in (2, 5):
        (waits, selected), (plain_waits, plain) = (
            per_step(cuda, bench, press, rows) for press in (MeanPages(budget=16), None)
        )
        assert waits <= plain_waits + 1
        added.append(selected - plain)
    assert added[0] == added[1]


@pytest.mark.slow
def test_a_replayed_step_that_selects_is_a_few_operations(cuda):
    _, operations = per_step(cuda, Bench(on_gpu(layers=1)), MeanPages(budget=16), 2)
    assert operations <= 20


def test_rows_of_several_selectors_come_and_go_under_graphs(cuda, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_STEPS_PER_RECORDING", 2)
    limit_tails(monkeypatch, 24)
    monkeypatch.setattr(cuda_graphs, "TAIL_LIMIT", 24)
    model = on_gpu()
    presses = [MeanPages(budget=16), None, MeanPages(0.5, dense_layers=1), MeanPages(budget=24)]
    lengths = [16, 3, 8, 3, 4, 2]
    with mock.patch.object(decode, "GraphCall", wraps=decode.GraphCall) as replays:
        replayed = logits_of(model, presses, lengths, cuda_graphs=True, max_rows=3)
    assert replays.call_count >= 9
    assert_close(replayed, logits_of(model, presses, lengths, cuda_graphs=False, max_rows=3))


def test_a_replay_counts_reads_and_reports_a_fault(cuda):
    class FailsLate(MeanPages):
        def select(self, step):
            pages = (step.seen[:, :, None, :, None] > 60).long() * 99
            return kvcomp.Selection(pages, newest=1)

    found = []
    for graphs in (True, False):
        bench = Bench(on_gpu(layers=1), cuda_graphs=graphs, counts_reads=True, keep_going=True)
        plans = [bench.plans(TEXT[:length], [FailsLate()])[0] for length in (5, 20)]
        decoding = bench.decoding(24, **ENDLESS)
        with cuda.counting() as counts:
            good, bad = bench.run(Request(x, bench.question("?"), decoding) for x in plans)
        assert counts.operations["capture"] == graphs
        assert "FailsLate.select, in layer 0, chose an index out of range" in bad.message
        found.append(good.bytes_read)
    assert found[0] == found[1]


def test_a_selector_that_waits_runs_without_graphs_and_spares_the_model(cuda, caplog):
    class Waiting(MeanPages):
        def select(self, step):
            assert int(step.seen.max()) > 0
            return super().select(step)

    bench = Bench(on_gpu(layers=1))
    for press, captures in ((Waiting(budget=8), 0), (None, 1)):
        with cuda.counting() as counts:
            [plan] = bench.plans("Hi.", [press])
            bench.run([Request(plan, bench.question("?"), bench.decoding(18, **ENDLESS))])
        assert counts.operations["capture"] == captures
    assert "waits for the device" in caplog.text


def test_a_selector_that_has_failed_is_not_recorded_with_the_other_rows(cuda, fallbacks):
    class Broken(MeanPages):
        def select(self, step):
            raise RuntimeError("a bug")

    bench = Bench(on_gpu(layers=1), keep_going=True)
    decoding = bench.decoding(18, **ENDLESS)
    with cuda.counting() as counts:
        plans = bench.plans("Hi.", [Broken(), None])
        broken, plain = bench.run(Request(x, bench.question("?"), decoding) for x in plans)
    assert "a bug" in broken.message
    assert len(plain.ids) == 18 and counts.operations["capture"] == 1
