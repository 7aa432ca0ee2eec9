"""The bytes that a selector holds and reads, against sums that are worked out by hand."""

import gc
import weakref

import pytest
import torch

import kvcomp
import presses as p
from experiments.race.meters import OperationCounter
from kvcomp.engine.request import Request
from kvcomp.engine.selection import lanes
from tests.engine.selection.test_exact import TEXT, After, expected_for, request_on
from tests.support.engine import Bench, limit_tails
from tests.support.selecting import MeanPages
from tests.support.tiny import tiny_model

LAYERS, HEADS, SIZE = 3, 2, 16  # of the tiny model
VECTOR = 2 * SIZE  # bytes, in 16 bits


@pytest.fixture(scope="module")
def model():
    return tiny_model(attention="sdpa")


def seen_by_queries(request):
    """Of those that give the answer's logits."""
    first = len(request.context.prompt.tokens) + len(request.question)
    return range(first, first + len(request.given_answer) + 1)


def test_the_index_is_counted_and_grows(model):
    bench = Bench(model)
    requests = [request_on(bench, TEXT, press, length=20) for press in (None, MeanPages())]
    plain, selected = bench.run(requests)
    line = LAYERS * HEADS * SIZE * 4
    assert (
        selected.context.cache_bytes - plain.context.cache_bytes == plain.context.length // 4 * line
    )
    added = (selected.peak_cache_bytes - plain.peak_cache_bytes) / line
    assert seen_by_queries(requests[0])[-1] // 4 - added in (0, 1)


def test_a_float32_model_in_16_bits_has_its_index_so(model):
    bench = Bench(model)
    plans = [*bench.plans(TEXT, [MeanPages()]), *bench.plans(TEXT, [MeanPages()], in_16_bits=True)]
    wide, narrow = bench.run(Request(x, bench.question("?"), given_answer=[9]) for x in plans)
    assert wide.context.index_bytes == 2 * narrow.context.index_bytes


@pytest.mark.parametrize("by_token", [False, True])
def test_query_heads_are_charged_their_union_and_the_index(model, by_token, monkeypatch):
    limit_tails(monkeypatch, 24)
    press, bench, sizes = MeanPages(budget=12, dense_layers=1), Bench(model, counts_reads=True), []
    other = request_on(bench, TEXT[:9], MeanPages(budget=8, dense_layers=1), "?" * 9, 2, by_token)
    request = request_on(bench, TEXT, press, "?", 12, by_token)

    def counting(layer, head, queries, keys):
        mask = press.formula(layer, head, queries, keys)
        if len(keys) in seen_by_queries(request):
            index = -(-len(keys) // 4) * VECTOR
            union = len(keys) if mask is None else int(mask.any(0).sum())
            sizes.append(2 * VECTOR * union + index * (layer > 0))
        return mask

    expected_for(model, request, counting)
    whole = LAYERS * HEADS * 2 * VECTOR * sum(seen_by_queries(request))
    assert bench.run([other, request])[1].bytes_read == (sum(sizes), whole)


def test_the_keys_that_a_selector_looks_at_are_charged_as_they_are_stored(model):
    class Oracle(kvcomp.SelectorPress):
        def select(self, step):
            return step.where(step.logits().new_ones(step.visible.shape).cumsum(4) <= 3)

    class Coding(kvcomp.Press):
        def compress(self, layer):
            return layer.encode(kvcomp.MinMaxCodec(4), kvcomp.MinMaxCodec(2), layer.positions > 0)

    request = request_on(bench := Bench(model, counts_reads=True), TEXT, After(Coding(), Oracle()))
    coded, key, value = len(request.context.prompt.tokens) - 1, SIZE // 2 + 4, SIZE // 4 + 4
    keys = (coded * key + (seen - coded) * VECTOR for seen in seen_by_queries(request))
    expected = LAYERS * HEADS * sum(own + VECTOR + 2 * value for own in keys)
    assert bench.run([request])[0].bytes_read.read == expected


def test_a_press_that_evicts_reads_what_it_holds(model):
    bench = Bench(model, counts_reads=True)
    plans = bench.plans(TEXT, [None, p.KnormPress(budget=10), p.KnormPress(budget=70)])
    requests = [Request(x, bench.question("?"), given_answer=[9, 9]) for x in plans]
    for request, answer, kept in zip(requests, bench.run(requests), (None, 10, 70), strict=True):
        length = answer.context.length
        entries = sum(
            seen - length + min(kept or length, length) for seen in seen_by_queries(request)
        )
        assert answer.bytes_read.read == pytest.approx(LAYERS * HEADS * 2 * VECTOR * entries)


@pytest.mark.parametrize("family", ["gemma2", "llama4_text"])
def test_no_press_reads_the_whole_cache_under_a_window(family):
    request = request_on(bench := Bench(tiny_model(family), counts_reads=True), TEXT, None)
    read, whole = bench.run([request])[0].bytes_read
    assert read == pytest.approx(whole)
    assert whole < 0.7 * LAYERS * HEADS * 2 * VECTOR * sum(seen_by_queries(request))


def test_no_lane_keeps_a_context_alive(model):
    bench, idle = Bench(model), []
    gc.disable()
    try:
        asked = (request_on(bench, TEXT, MeanPages(budget=8), length=1) for _ in range(3))
        for answer in (x for _, x in bench.engine.generate(asked, max_rows=1)):
            assert [x() for x in idle[:-1]] == [None] * len(idle[:-1])
            idle.append(weakref.ref(answer.context.stack))
    finally:
        gc.enable()
    assert len(idle) == 3


def test_random_numbers_are_uniform_and_follow_the_seed_alone(model):
    drawn = []

    class Drawing(kvcomp.SelectorPress):
        def select(self, step):
            drawn.append((step.random()[-1, ..., :40], step.random()[-1, ..., :40]))
            return step.where(step.visible)

    def draws(*seeds):
        bench, press = Bench(model), Drawing()
        drawn.clear()
        texts = [TEXT * 2] * (len(seeds) - 1) + [TEXT]
        bench.run(
            Request(bench.plans(text, [press])[0], bench.question("?"), given_answer=[], seed=seed)
            for text, seed in zip(texts, seeds, strict=True)
        )
        return torch.stack([torch.stack(pair) for pair in drawn])

    alone = draws(1)
    assert torch.equal(alone, draws(5, 1))
    assert abs(alone.mean() - 0.5) < 0.01 and abs(alone.var() - 1 / 12) < 0.005
    neighbours = [alone.movedim(axis, 0)[:2].flatten(1) for axis in range(alone.ndim)]
    for pair in [*neighbours, torch.stack([alone, draws(2)]).flatten(1)]:
        assert torch.corrcoef(pair)[0, 1].abs() < 4 / pair.shape[1] ** 0.5


def test_the_budgets_of_a_sweep_share_one_index(model):
    presses = MeanPages(budget=8), MeanPages(budget=16), MeanPages(budget=8, page_size=2)
    small, large, other = (x.index for x in Bench(model).compress(TEXT, presses))
    assert small.parts is large.parts and other.page_size == 2
    assert small.made_by != large.made_by


def test_a_long_row_does_not_get_the_lanes_of_many_short_ones(model, monkeypatch):
    monkeypatch.setattr(lanes, "_SHORT_LANE", 256)
    bench, press, sizes = Bench(model), MeanPages(budget=8), []
    load = lanes.Group.load

    def noting(group, *arguments):
        lane = load(group, *arguments)
        sizes.append((group.lane_room, group.entry_room))
        return lane

    monkeypatch.setattr(lanes.Group, "load", noting)
    texts = [TEXT[:20]] * 4 + [TEXT * 3, TEXT * 16]
    bench.run((request_on(bench, x, press, length=1) for x in texts), max_rows=4)
    assert sizes[3][0] == 4
    assert [rows for rows, _ in sizes[4:]] == [1, 2]


def test_a_step_allocates_nothing_that_grows_but_a_few_copies_of_the_scores(model):
    bench, press, sizes = Bench(model), p.QuestPress(budget=48, dense_layers=0), []
    for repeats in (2, 12):
        [context], totals = bench.compress(TEXT * repeats, [press]), []
        for count in (2, 3):
            decoding = bench.decoding(count, eos_token_id=None)
            with OperationCounter() as counter:
                bench.run([Request(context, bench.question("?"), decoding)])
            totals.append(counter.allocated)
        sizes.append(totals[1] - totals[0])
    scores = LAYERS * HEADS * 2 * 4 * (10 * len(TEXT) // 16)  # two query heads, in float32
    assert scores <= sizes[1] - sizes[0] <= 5 * scores  # a copy of the index would be 16 times
