"""The engine and the adapter show a decoding press the same progress and the same queries."""

import pytest
import torch
from transformers import DynamicCache

import kvcomp
from kvcomp.engine.request import Request
from tests.support.engine import Bench
from tests.support.runs import feed
from tests.support.tiny import random_ids


class Noting(kvcomp.Press):
    decodes, lookback = True, 0

    def __init__(self, lookback):
        self.lookback, self.asked, self.queries = lookback, [], []

    def compress(self, layer):
        return layer

    def due(self, progress):
        self.asked.append((progress.calls, progress.tokens, progress.new, progress.seen))
        return progress.calls == 3

    def while_decoding(self, layer):
        if layer.index == 1:
            self.queries.append(layer.queries)
        return layer


@pytest.mark.parametrize("lookback, shown", [(0, [1, 1]), (4, [5, 5]), (None, [7, 3])])
def test_the_engine_and_the_adapter_keep_the_same_state(model, lookback, shown):
    bench, ours, theirs, given = Bench(model), Noting(lookback), Noting(lookback), random_ids(6)
    [context], question = bench.compress("Text", [ours]), bench.question("Why?").cut(0, 5)
    bench.run([Request(context, question, given_answer=given.tolist())])
    cache = DynamicCache(config=model.config)
    with theirs(model):
        for ids in (context.prompt.tokens.ids, question.ids, *given[:5].split(1)):
            feed(model, cache, ids[None])
    counts = [(1, 5, 5), (2, 6, 1), (3, 7, 1), (1, 1, 1), (2, 2, 1), (3, 3, 1)]
    expected = [(*own, context.length + 5 + step) for step, own in enumerate(counts)]
    assert ours.asked == theirs.asked == expected
    assert [x.shape[2] for x in ours.queries] == shown
    torch.testing.assert_close(ours.queries, theirs.queries, atol=1e-4, rtol=0)


def test_a_press_that_looks_back_at_nothing_leaves_no_older_queries_to_the_next(model):
    """They would be taken for those of the tokens just before the call."""
    cache, ids, last = DynamicCache(config=model.config), random_ids(1, 12), Noting(4)
    with Noting(4)(model):
        feed(model, cache, ids[:, :6])
        feed(model, cache, ids[:, 6:10])
    with Noting(0)(model):
        feed(model, cache, ids[:, 10:11])
    with last(model):
        feed(model, cache, ids[:, 11:])
    assert [x.shape[2] for x in last.queries] == [1]
