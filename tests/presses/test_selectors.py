"""Each selector against its formula, which is worked for one query and one head at a time."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import kvcomp
import presses as p
from kvcomp.cache.dense import unpack
from kvcomp.engine.request import Request
from tests.support.engine import Bench
from tests.support.marks import slow_after
from tests.support.reference import assert_equal_logits
from tests.support.selecting import selected_logits
from tests.support.tiny import tiny_model

LONG = "The quick brown fox jumps over the lazy dog, and the ferry leaves at 7:40 from pier nine."
TEXTS = [LONG, "A much shorter text, of few words."]
ANSWER = list(range(20, 27))


@cache
def model():
    return tiny_model(attention="sdpa")


def answered(press, texts=TEXTS, **options):
    """For each text of one batch: its context, all its token ids, and the answer."""
    bench = Bench(model(), **options)
    contexts, question = [bench.compress(x, [press])[0] for x in texts], bench.question("Who?")
    answers = bench.run([Request(x, question, given_answer=ANSWER) for x in contexts])
    ids = [torch.cat([x.prompt.tokens.ids, question.ids, torch.tensor(ANSWER)]) for x in contexts]
    return list(zip(contexts, ids, answers, strict=True))


def stored_by(context):
    layers = {x: unpack(context.stack.layers[x]) for x in context.stack.layers}
    return {
        i: x if x.bias is not None else replace(x, bias=0 * x.positions) for i, x in layers.items()
    }


def assert_follows(press, formula, texts=TEXTS):
    """`formula(selector, context)` gives the `choose` of `selected_logits`."""
    for context, ids, answer in answered(press, texts):
        stored = stored_by(context)
        choose = formula(press.selector, context)
        expected = selected_logits(model(), ids, context.length, choose, stored)
        assert_equal_logits(answer.logits, expected[-len(answer.logits) :])


def budget_of(press, entries):
    return press.budget or kvcomp.kept_count(entries, press.compression_ratio)


def best(scores, count):
    return scores.argsort(descending=True, stable=True).argsort() < count


def quest(press, context):
    def choose(layer, head, queries, keys):
        budget, size = budget_of(press, len(keys)), press.page_size
        if layer < press.dense_layers or len(keys) <= budget:
            return None
        bounds = [(queries[:, None] * page).amax(1).sum(1) for page in keys.split(size)]
        scores = torch.stack(bounds, dim=1)
        scores = scores.sum(0, keepdim=True) if press.by_group else scores
        if press.own_page:
            scores[:, -1] = torch.inf
        return best(scores, max(3, budget // size)).repeat_interleave(size, 1)[:, : len(keys)]

    return choose


QUEST = p.QuestPress(budget=16, page_size=4, dense_layers=1)


@pytest.mark.parametrize(
    "press",
    slow_after(
        2,
        [
            QUEST,
            p.QuestPress(0.7, page_size=4, by_group=True, own_page=True, dense_layers=0),
            p.QuestPress(budget=16),
        ],
    ),
)
def test_quest(press):
    assert_follows(press, quest)


@pytest.mark.parametrize(
    "first",
    slow_after(
        1,
        [
            p.CondensePress(1 / 3, questions=False),
            p.KVzipPress(0.5),
            p.AdaKVPress(p.KeyDiffPress(0.4)),
            p.KIVIPress(2, 8, 10),
            p.ComposedPress([p.KeyDiffPress(0.2), p.KVzipPress(0.3)]),
        ],
    ),
    ids=lambda x: type(x).__name__,
)
def test_a_selector_chooses_among_what_the_press_before_it_stores(first):
    composed, bench = p.ComposedPress([first, QUEST]), Bench(model())
    alone, together = (bench.compress(LONG, [x])[0] for x in (first, composed))
    assert together.cache_bytes - together.index_bytes == alone.cache_bytes
    assert torch.equal(stored_by(together)[1].keys, stored_by(alone)[1].keys)
    assert_follows(composed, quest, [LONG])
