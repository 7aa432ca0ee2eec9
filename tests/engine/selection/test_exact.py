"""Under a selector, the logits are those of the stock model with a mask for each query."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import kvcomp
import presses as p
from kvcomp.attention import inputs
from kvcomp.engine.request import Request
from kvcomp.engine.selection import lanes
from tests.support.coding import Encoding
from tests.support.engine import Bench, limit_tails, slow
from tests.support.reference import assert_equal_logits
from tests.support.selecting import MeanPages, selected_logits
from tests.support.tiny import random_ids, tiny_model

TEXT = "The ferry leaves at 7:40, and then it rains all day. "


@pytest.fixture(scope="module")
def model():
    return tiny_model(attention="sdpa")


@dataclass
class After(kvcomp.Press):
    """A selector on what another press has kept."""

    first: kvcomp.Press
    then: kvcomp.SelectorPress
    edits = True

    @property
    def query_selector(self):
        return self.then

    def compress(self, layer):
        return self.first.compress(layer)


def request_on(bench, text, press, question="When?", length=9, by_token=False):
    """A given answer is fed a token at a time only under a decoding press."""
    [plan], idle = bench.plans(text, [press]), p.DecodingPress(p.KnormPress(), 999, 999)
    given = random_ids(length, seed=len(text)).tolist()
    own = idle if by_token else None
    return Request(plan, bench.question(question), given_answer=given, decoding_press=own)


def expected_for(model, request, formula=None, **options):
    context, given = request.context.prompt.tokens.ids, torch.tensor(request.given_answer)
    press = request.context.press
    formula = formula or (press.query_selector.formula if press else lambda *_: None)
    ids = torch.cat([context, request.question.ids, given])
    return selected_logits(model, ids, len(context), formula, **options)[-len(given) - 1 :]


@pytest.mark.parametrize("by_token", [False, True])
def test_rows_of_several_selectors_come_and_go(model, by_token):
    presses = [
        MeanPages(budget=12),
        None,
        MeanPages(budget=20),
        MeanPages(0.6, page_size=1, by_group=True),
        MeanPages(budget=16, dense_layers=2),
        MeanPages(0.5),
    ]
    bench = Bench(model)
    requests = [
        request_on(bench, TEXT[: 20 + 6 * i] * (1 + i // 5), press, "?" * i, 7 - i, by_token)
        for i, press in enumerate(presses)
    ]
    for request, answer in zip(requests, bench.run(requests, max_rows=4), strict=True):
        assert_equal_logits(answer.logits, expected_for(model, request))
    dense = expected_for(model, requests[0], lambda *_: None)
    assert (expected_for(model, requests[0]) - dense).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("gemma2", None),
        ("llama", "eager"),
        *slow(("gpt_oss", None), ("qwen3", "sdpa"), ("gpt2", None), ("gpt_bigcode", None)),
        *slow(("qwen3_5_text", None), ("gemma3_text", None)),
    ],
)
def test_other_models_and_back_ends(family, backend):
    model, press = tiny_model(family, "eager"), MeanPages(budget=12)
    bench = Bench(model, backend=backend or "fastest")
    request = request_on(bench, TEXT[:30], press, length=3)
    types = getattr(model.config, "layer_types", None) or ["full_attention"] * 9

    def formula(layer, *rest):
        return press.formula(layer, *rest) if types[layer] == "full_attention" else None

    assert_equal_logits(bench.run([request])[0].logits, expected_for(model, request, formula))


@pytest.mark.parametrize("step", ["mixed", "own", "narrow"])
def test_after_eviction_codecs_and_a_bias(model, step):
    first, bench = Encoding(step), Bench(model)
    request = request_on(bench, TEXT, After(first, MeanPages(budget=12)), length=5)
    [answer] = bench.run([request])
    assert_equal_logits(answer.logits, expected_for(model, request, stored=first.left))


def test_a_cell_that_evicts_and_selects_beside_others(model):
    bench, left = Bench(model), {}

    class Noting(p.KnormPress):
        def compress(self, layer):
            left[layer.index] = super().compress(layer)
            return left[layer.index]

    presses = [After(Noting(0.3), MeanPages(budget=12)), p.KnormPress(0.1), None]
    plans = bench.plans(TEXT, presses)
    requests = [Request(x, bench.question("?"), given_answer=[9, 8]) for x in plans]
    assert_equal_logits(
        bench.run(requests)[0].logits, expected_for(model, requests[0], stored=left)
    )


@pytest.mark.parametrize("by_token", [False, True])
def test_the_index_grows_past_the_tail_and_the_buffers(model, monkeypatch, by_token):
    limit_tails(monkeypatch, 14)
    monkeypatch.setattr("kvcomp.engine.decode.FORCED_AT_ONCE", 14)
    monkeypatch.setitem(lanes._LEAST_SPARE, "cpu", 2)
    bench = Bench(model)
    request = request_on(bench, "Hi.", MeanPages(budget=12), length=34, by_token=by_token)
    assert_equal_logits(bench.run([request])[0].logits, expected_for(model, request))


def test_many_queries_go_a_few_at_a_time(model, monkeypatch):
    monkeypatch.setitem(inputs._TILE_ELEMENTS, "cpu", 2000)
    request = request_on(bench := Bench(model), TEXT[:20], MeanPages(budget=8), length=2)
    assert_equal_logits(bench.run([request])[0].logits, expected_for(model, request))


def test_a_dense_question_leaves_the_choice_to_the_answer(model):
    bench = Bench(model)
    requests = [request_on(bench, TEXT[:25], MeanPages(budget=8, dense_question=x)) for x in (1, 0)]
    dense, sparse = bench.run(requests)
    first = dense.context.length + len(requests[0].question)
    assert_equal_logits(dense.logits, expected_for(model, requests[0], first=first))
    assert_equal_logits(sparse.logits, expected_for(model, requests[1]))


def test_reading_everything_equals_no_press(model):
    bench = Bench(model)
    presses = None, MeanPages(), MeanPages(budget=999), MeanPages(page_size=64)
    plain, *others = bench.run(request_on(bench, "Hi.", press) for press in presses)
    for answer in others:
        assert_equal_logits(answer.logits, plain.logits)


def test_the_index_is_built_again_after_a_decoding_press_evicts(model):
    """The index is the keys themselves, so it can be compared with those that are stored."""

    @dataclass
    class Comparing(kvcomp.SelectorPress):
        page_size = 4
        errors: list = field(default_factory=list)

        def index(self, pages):
            return {"keys": pages.keys}

        def select(self, step):
            keys = step.index["keys"].flatten(2, 3)
            products = torch.einsum("bhgqd,bhnd->bhgqn", step.queries, keys) * step.scale
            finished = step.visible & (torch.arange(keys.shape[2]) < step.seen.min() // 4 * 4)
            self.errors.append((products - step.logits()).where(finished, 0).abs().max())
            return step.where(step.visible)

    evicting = p.DecodingPress(p.KnormPress(), compression_interval=3, target_size=15)
    bench, press = Bench(model), Comparing()
    requests = [
        Request(plan, bench.question("?"), given_answer=[9] * 8, decoding_press=evicting)
        for plan in bench.plans(TEXT[:20], [press, None])
    ]
    selected, plain = bench.run(requests)
    assert_equal_logits(selected.logits, plain.logits)
    assert max(press.errors) < 1e-4


@dataclass
class Listed(kvcomp.SelectorPress):
    """Reads entries 0, 3 and 5, with weights, and the two newest."""

    own_logits: bool = False

    def select(self, step):
        pages = torch.tensor([5, -1, 0, 3]).expand(*step.queries.shape[:4], -1)
        chances = torch.tensor([0.5, 0, 1, 0.1]).expand_as(pages)
        logits = step.logits().gather(4, pages.clamp(min=0)) * 2 if self.own_logits else None
        return kvcomp.Selection(pages, chances, newest=2, logits=logits)

    def formula(self, layer, head, queries, keys):
        added = torch.full((len(queries), len(keys)), -torch.inf)
        added[:, [5, 0, 3]] = -torch.tensor([0.5, 1, 0.1]).log()
        if self.own_logits:
            added += queries @ keys.T / keys.shape[1] ** 0.5
        added[:, -2:] = 0
        return added


@pytest.mark.parametrize("own_logits", [False, True])
def test_a_list_with_probabilities_and_logits_of_its_own(model, own_logits):
    request = request_on(
        bench := Bench(model), "Hi there.", Listed(own_logits=own_logits), length=2
    )
    assert_equal_logits(bench.run([request])[0].logits, expected_for(model, request))


def test_sinks_and_a_window_lie_within_the_budget(model):
    class Edged(MeanPages):
        def select(self, step):
            scores = -torch.arange(step.index["mean"].shape[2]).sub(3.9).abs()
            return step.top(scores.expand(*step.seen[:, :, None].shape, -1), sinks=5, window=2)

    def formula(layer, head, queries, keys):
        pages = torch.arange(len(keys)) // 4
        always = (pages < 2) | (pages >= (len(keys) - 2) // 4)
        left = 5 - len(pages[always].unique())
        return (always | (pages == 4) | ((pages == 3) & (left > 1)))[None]

    request = request_on(bench := Bench(model), TEXT[:30], Edged(budget=20), length=4)
    assert_equal_logits(bench.run([request])[0].logits, expected_for(model, request, formula))


def test_memory_that_runs_out_as_the_lanes_grow_changes_no_answer(model, monkeypatch, fallbacks):
    monkeypatch.setitem(lanes._LEAST_SPARE, "cpu", 8)
    bench, resize, failures = Bench(model), lanes.Shelf.resize, [torch.OutOfMemoryError()]

    def failing_once(shelf):
        if shelf._group.calls > 1 and failures:
            raise failures.pop()
        resize(shelf)

    monkeypatch.setattr(lanes.Shelf, "resize", failing_once)
    requests = [request_on(bench, x, MeanPages(budget=8), "?", 24, True) for x in ("Hello.", "Hi.")]
    answers = bench.run(requests)
    assert not failures
    assert_equal_logits(answers[0].logits, expected_for(model, requests[0]))


def test_a_write_to_what_a_selector_is_given_reaches_nothing_else(model):
    class Writing(MeanPages):
        def tables(self, context):
            context.keys.zero_()
            return {}

        def select(self, step):
            selection = super().select(step)
            step.queries.zero_(), step.seen.zero_(), step.budget.zero_()
            return selection

    bench = Bench(model)
    plans = bench.plans(TEXT[:20], [Writing(budget=8), None])
    requests = [Request(x, bench.question("?"), given_answer=[9]) for x in plans]
    for request, answer in zip(requests, bench.run(requests), strict=True):
        assert_equal_logits(answer.logits, expected_for(model, request))


def test_a_budget_given_to_top_takes_the_place_of_the_presss(model):
    class Wider(MeanPages):
        def select(self, step):
            scores = torch.einsum("bhgqd,bhpd->bhgqp", step.queries, step.index["mean"])
            return step.top(scores, np.int64(24))

    request = request_on(bench := Bench(model), TEXT[:30], Wider(budget=8), length=1)
    expected = expected_for(model, request, MeanPages(budget=24).formula)
    assert_equal_logits(bench.run([request])[0].logits, expected)
