import copy

import pytest
import torch
from transformers import DynamicCache

import kvcomp
from presses import AdaKVPress, KnormPress, SnapKVPress
from tests.support.reference import assert_equal_logits
from tests.support.runs import CACHE, ask, compress, feed, headwise, kept_sets, reachable_storages
from tests.support.tiny import random_ids

ENTRY_BYTES = 2 * 16 * 4


def test_adakv_at_90_percent_of_8000_tokens_holds_little_but_the_kept_entries(model):
    cache = DynamicCache()
    with AdaKVPress(SnapKVPress(0.9))(model), torch.no_grad():
        model.model(random_ids(1, 8000), **{CACHE: cache})
    kept = kept_sets(model, cache)
    assert [sum(map(len, heads)) for heads in kept.values()] == [1600] * 3
    assert any(len(first) != len(second) for first, second in kept.values())
    for asked in (0, 10):
        if asked:
            ask(model, cache, random_ids(1, asked))
        held = sum(reachable_storages(cache).values())
        assert 1 <= held / (3 * 2 * (800 + asked) * ENTRY_BYTES) <= 1.10
        assert kvcomp.cache_bytes(cache) == held


def test_appending_never_copies_the_kept_entries_and_seldom_the_tail(model):
    cache = compress(model, headwise(), random_ids(1, 200))
    layer, tails = cache.layers[0], []
    address = layer.segments(0)[0].keys.data_ptr()
    with kvcomp.attach(model):
        for token in random_ids(1, 100).split(1, dim=1):
            feed(model, cache, token)
            tails.append(layer.tail[0])
    assert layer.segments(0)[0].keys.data_ptr() == address
    assert len({tail.data_ptr() for tail in tails}) <= 6
    assert cache.get_seq_length() == 300


def test_dense_keys_are_the_stock_ones_at_the_kept_positions(model):
    ids, stock = random_ids(1, 20), DynamicCache()
    feed(model, stock, ids)
    cache = compress(model, KnormPress(0.5), ids)
    for head, positions in enumerate(kvcomp.kept_positions(cache, 0)[0]):
        assert torch.equal(cache.layers[0].keys[0, head], stock.layers[0].keys[0, head, positions])
    assert kvcomp.kept_positions(stock, 0) == [[list(range(20))] * 2]
    with pytest.raises(AttributeError, match="kept_positions"):
        _ = compress(model, headwise(), ids).layers[0].keys
    with pytest.raises(IndexError, match="3 layers"):
        kvcomp.kept_positions(cache, 3)


def test_crop_takes_back_a_question_but_not_the_context(model):
    cache, question = compress(model, headwise(), random_ids(1, 30)), random_ids(1, 5, seed=1)
    first = ask(model, cache, question)
    cache.crop(-5)
    assert torch.equal(ask(model, cache, question), first)
    with pytest.raises(ValueError, match="at most the 5"):
        cache.crop(-6)


def test_a_deep_copy_goes_its_own_way(model):
    cache, question = compress(model, headwise(), random_ids(1, 30)), random_ids(1, 5, seed=1)
    twin = copy.deepcopy(cache)
    first = ask(model, cache, question)
    assert twin.get_seq_length() == 30
    assert torch.equal(ask(model, twin, question), first)


@pytest.mark.parametrize("rows", [[2, 0], [1], [0, 0, 2, 2], [1, 1, 0]])
def test_selecting_rows(model, rows):
    ids, question = random_ids(3, 36), random_ids(len(rows), 4, seed=1)
    cache, direct = (
        compress(model, headwise(), ids[:, :30]),
        compress(model, headwise(), ids[rows, :30]),
    )
    ask(model, cache, ids[:, 30:])
    ask(model, direct, ids[rows, 30:])
    cache.batch_select_indices(torch.tensor(rows))
    assert kvcomp.cache_bytes(cache) <= kvcomp.cache_bytes(direct)
    assert_equal_logits(ask(model, cache, question), ask(model, direct, question))


def test_a_reset_cache_serves_the_bare_model(model):
    ids = random_ids(1, 20)
    cache = compress(model, headwise(), ids)
    cache.reset()
    assert cache.get_seq_length() == 0
    assert torch.equal(feed(model, cache, ids), feed(model, None, ids))


def test_a_cache_made_in_inference_mode_goes_on_outside_it(model):
    ids = random_ids(1, 26)
    with torch.inference_mode():
        cache = compress(model, headwise(), ids[:, :20])
        ask(model, cache, ids[:, 20:23])
    expected = ask(model, compress(model, headwise(), ids[:, :20]), ids[:, 20:])[:, 3:]
    assert_equal_logits(ask(model, cache, ids[:, 23:]), expected)
