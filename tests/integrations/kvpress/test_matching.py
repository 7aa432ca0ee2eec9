"""What `compress` returns, against the stock model reading those very tensors."""

import pytest
import torch
import transformers

import kvcomp
from kvcomp.integrations.kvpress import matching
from kvcomp.integrations.kvpress.base import BasePress
from tests.support.reference import assert_equal_logits, eager_twin
from tests.support.runs import ask, check_against_reference, compress, feed, kept_sets, model_state
from tests.support.tiny import random_ids, tiny_model

T = 12
IDS = torch.tensor([[5, 6, 5, 7, 8, 5, 9, 6, 10, 11, 12, 13]])  # so layer 0 has equal values
ROWS = torch.tensor([[9, 2, 0, 7], [3, 11, 5, 1]])  # for each head, in no order
REPEATED = torch.tensor([[4, 1, 4, 4], [0, 2, 2, 3]])
SHUFFLED = torch.stack([torch.arange(T).flip(0), torch.arange(T).roll(5)])
WHOLE = [list(range(T))] * 2


class Returning(BasePress):
    def __init__(self, change, masked=None):
        self.change, self.masked = change, masked

    def compress(self, module, hidden_states, keys, values, attentions, kwargs):
        module.masked_key_indices = self.masked
        return self.change(keys, values)


def rows(tensor, index=ROWS):
    return tensor.take_along_dim(index[None, :, :, None], dim=2)


def choosing(index):
    return lambda k, v: (rows(k, index), rows(v, index))


def stock_logits(model, ids, change, question):
    model, cache = eager_twin(model), transformers.DynamicCache()
    feed(model, cache, ids)
    for layer in cache.layers:
        layer.keys, layer.values = change(layer.keys, layer.values)
    return feed(model, cache, question, position_ids=torch.arange(T, T + 3)[None])


def check(model, change, ids=IDS):
    cache, question = compress(model, Returning(change), ids), random_ids(1, 3)
    kept = kept_sets(model, cache)
    assert_equal_logits(ask(model, cache, question), stock_logits(model, ids, change, question))
    return kept


CHANGES = {
    "in score order": (choosing(ROWS), [[0, 2, 7, 9], [1, 3, 5, 11]]),
    "nothing": (lambda k, v: (k, v), WHOLE),
    "all, in score order": (choosing(SHUFFLED), WHOLE),
    "both edited": (lambda k, v: (k.round(), v.round()), WHOLE),
    "keys edited in place": (lambda k, v: (k.mul_(0.5), v), WHOLE),
    "values edited and chosen": (lambda k, v: (rows(k), rows(v) * 2), ROWS.sort().values.tolist()),
    "values edited and shuffled": (lambda k, v: (rows(k, SHUFFLED), rows(v, SHUFFLED) + 1), WHOLE),
    "a row several times": (choosing(REPEATED), [[1, 4], [0, 2, 3]]),
    "one row over all": (choosing(torch.full((2, T), 3)), WHOLE),
}


@pytest.mark.parametrize("name", CHANGES)
def test_attention_reads_what_compress_returned(model, name):
    change, expected = CHANGES[name]
    assert check(model, change) == dict.fromkeys(range(3), expected)


def test_a_shuffled_edit_goes_to_its_own_positions():
    """Only a sliding window shows an entry that stands at another's position."""
    model, question = tiny_model("mistral", sliding_window=8), random_ids(1, 3)
    shuffled = Returning(CHANGES["values edited and shuffled"][0])
    logits = [
        ask(model, compress(model, press, IDS), question)
        for press in (shuffled, Returning(lambda k, v: (k, v + 1)))
    ]
    assert torch.equal(*logits)


def test_edited_keys_are_placed_by_their_values_if_those_differ(model):
    def change(k, v):
        return rows(k).round(), rows(v)

    assert check(model, change, torch.arange(4, 4 + T)[None])[0] == ROWS.sort().values.tolist()
    with pytest.raises(kvcomp.UnsupportedError, match=r"layer 0.*those values are equal"):
        compress(model, Returning(change), IDS)


def test_equal_entries_each_keep_a_position():
    model = tiny_model("smollm3", no_rope_layers=[0, 1, 1])  # layer 0's keys repeat too
    kept = check(model, choosing(torch.tensor([[5, 2, 3], [0, 5, 2]])))
    assert kept[0] == [[0, 2, 3], [0, 2, 5]]  # of the entries at 0, 2 and 5, the earliest
    assert kept[1] == [[2, 3, 5], [0, 2, 5]]


def test_equal_entries_in_a_sliding_window_are_refused():
    settings = {"sliding_window": 9, "use_sliding_window": True}
    layer_types = ["sliding_attention", "full_attention", "full_attention"]
    model = tiny_model("smollm3", no_rope_layers=[0, 1, 1], layer_types=layer_types, **settings)
    with pytest.raises(kvcomp.UnsupportedError, match="sliding window"):
        compress(model, Returning(choosing(torch.tensor([[5, 3], [5, 3]]))), IDS)


def test_rows_are_compared_and_not_only_their_hashes(model, monkeypatch):
    monkeypatch.setattr(matching, "_factors", lambda width, *_: torch.zeros(width).long())
    with pytest.raises(kvcomp.UnsupportedError, match="positions cannot be told"):
        compress(model, Returning(choosing(ROWS)), IDS)


def test_a_gate_that_is_still_one_gets_its_gradient(model):
    """The rows equal the entries then, and one of them is returned twice."""
    index, gradients = torch.tensor([[4, 1, 4], [0, 2, 3]]), []

    class Gating(kvcomp.Press):
        @torch.enable_grad()
        def compress(self, layer):
            gate = torch.ones((), requires_grad=True)
            keys, values = rows(layer.keys[None], index), rows(layer.values[None], index) * gate
            kept = matching.stored_view("", layer, (keys, values), None)
            weights = kept.bias.exp() * (kept.positions >= 0)
            for total in ((kept.values * weights[..., None]).sum(), values.sum()):
                gradients.extend(torch.autograd.grad(total, gate, retain_graph=True))
            return layer

    compress(model, Gating(), IDS)
    assert len(gradients) == 6
    torch.testing.assert_close(gradients[::2], gradients[1::2], atol=1e-4, rtol=0)


def test_rows_are_matched_in_bfloat16(model):
    press = Returning(lambda k, v: (rows(k).float(), rows(v).float()))
    kept = kept_sets(model, compress(model.bfloat16(), press, IDS))
    assert kept == dict.fromkeys(range(3), ROWS.sort().values.tolist())


@pytest.mark.parametrize(
    "change, masked, expected",
    [
        (lambda k, v: (k, v), (0, 1, list(range(2, T))), [WHOLE[0], [0, 1]]),
        (choosing(ROWS), ([0, 0, 0], [0, 1, 1], [0, 0, -1]), [[0, 2, 7], [5, 11]]),
        (choosing(ROWS), (0, 0, torch.arange(4)), [[], [1, 3, 5, 11]]),
        (choosing(ROWS), ([], [], []), ROWS.sort().values.tolist()),
        (  # a masked row is only padding, and need not be an entry
            lambda k, v: (rows(k).index_fill(2, torch.tensor(0), 0), rows(v)),
            (0, [0, 1], 0),
            [[0, 2, 7], [1, 5, 11]],
        ),
    ],
)
def test_masked_rows_are_evicted_and_freed(model, change, masked, expected):
    press, before = Returning(change, masked), model_state(model)
    ids = torch.cat([IDS, random_ids(1, 5)], dim=1)
    assert check_against_reference(model, press, ids, T) == dict.fromkeys(range(3), expected)
    entry_bytes = kvcomp.cache_bytes(compress(model, press, IDS)) / (3 * sum(map(len, expected)))
    assert 2 * 16 * 4 <= entry_bytes < 2 * 16 * 4 + 16
    assert model_state(model) == before


@pytest.mark.parametrize(
    "change, masked, error, message",
    [
        (lambda k, v: (rows(k) * 2, rows(v) * 2), None, kvcomp.UnsupportedError, "4 rows for 12"),
        (
            lambda k, v: [torch.cat([x, x.mean(2, keepdim=True)], 2) for x in (k, v)],
            None, kvcomp.UnsupportedError, "13 rows for 12.*from-kvpress.md",
        ),
        (lambda k, v: (k[..., :4], v), None, ValueError, r"got \[1, 2, 12, 4\]"),
        (lambda k, v: (rows(k), v), None, ValueError, "must return keys and values of shapes"),
        (lambda k, v: k, None, TypeError, "must return two tensors"),
        (lambda k, v: (k / 0, v), None, ValueError, "NaN or infinite"),
        (choosing(ROWS), (0, 0, [4]), ValueError, r"within the shape \[1, 2, 4\].*got 4"),
        (choosing(ROWS), (0, [1]), ValueError, "got 2 lists"),
        (choosing(ROWS), (0, 0, [0.5]), ValueError, "got torch.float32"),
    ],
)  # fmt: skip
def test_what_cannot_be_stored_is_refused(model, change, masked, error, message):
    before = model_state(model)
    with pytest.raises(error, match=message):
        compress(model, Returning(change, masked), IDS)
    assert model_state(model) == before
