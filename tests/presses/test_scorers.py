"""Scorers against their formulas. test_peer.py has those that the peer's tokens settle."""

import numpy as np
import pytest
import torch

import presses as p
from tests.support.runs import compress, kept_sets
from tests.support.stock import Reading, best, pooled, softmax, standardised, stock_layers
from tests.support.tiny import random_ids, tiny_model

IDS = random_ids(1, 60)


def read(model, what, ids=IDS):
    press = Reading(what)
    compress(model, press, ids)
    return press.found


def test_random_is_uniform_seeded_and_differs_by_layer(model):
    ids = random_ids(1, 1000)
    first, again, other = (
        kept_sets(model, compress(model, p.RandomPress(0.5, s), ids)) for s in (1, 1, 2)
    )
    assert first == again != other
    sets = [set(head) for heads in first.values() for head in heads]
    assert all(215 < len(a & b) < 285 for a in sets for b in sets if a is not b)  # 250 ± 8
    assert all(215 < len(a & set(range(500))) < 285 for a in sets)


def test_pyramid_budgets_are_the_published_examples():
    model, ids = tiny_model(attention="sdpa", num_hidden_layers=4), random_ids(1, 4096)

    def counts(ratio):
        return [
            len(x[0])
            for x in kept_sets(model, compress(model, p.PyramidKVPress(ratio), ids)).values()
        ]

    assert counts(0.5) == [3994, 2697, 1399, 102]
    # The authors' code has 64 + (1872, 1264, 656, 48) for a mean of 1024.
    assert counts(0.75) == [1936, 1328, 720, 112]


@pytest.mark.parametrize("budget", [8, 64, 96, 128, 250, 290])
def test_a_pyramid_is_never_flat_and_has_its_mean(budget):
    model = tiny_model(attention="sdpa", num_hidden_layers=3)
    cache = compress(model, p.PyramidKVPress(budget=budget), random_ids(1, 300))
    first, middle, last = (len(x[0]) for x in kept_sets(model, cache).values())
    assert first > middle == budget > last and abs(first + last - 2 * budget) <= 1


def test_a_pyramid_that_loses_its_budgets_in_a_wrapper_says_so():
    assert p.DecodingPress(p.PyramidKVPress()).differs_from_paper == "equal layers"
    assert not p.DecodingPress(p.SnapKVPress()).differs_from_paper


def leverage(model, sketch, interior):
    """The diagonal of the ridge hat matrix, from layer 0's own key projection."""
    block = model.model.layers[0]
    keys = block.self_attn.k_proj(block.input_layernorm(model.model.embed_tokens(IDS[0])))
    keys = keys.detach().double().numpy().reshape(60, 2, 16).transpose(1, 0, 2)[:, interior]
    sketched = (keys - keys.mean(1, keepdims=True)) @ sketch.double().numpy()
    grams = sketched @ sketched.transpose(0, 2, 1)
    return standardised(
        np.stack([np.diag(g @ np.linalg.inv(g + 0.01 * np.eye(len(g)))) for g in grams])
    )


def test_leverage(model):
    press = p.LeverageScorePress(sketch_dimension=6, seed=3)
    scores, sketch = read(model, lambda layer: (press.score(layer), press.sketch(layer)))[0]
    np.testing.assert_allclose(scores, leverage(model, sketch, slice(None)), atol=1e-4)


@pytest.mark.parametrize("blending, weight", [(None, 0.4), (2.0, 2.0)])
def test_compactor_with_a_short_last_chunk(model, monkeypatch, blending, weight):
    sketch = torch.randn(2, 16, 6, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(p.LeverageScorePress, "sketch", lambda *_: sketch)
    press = p.CompactorPress(0.4, chunk_size=20, sketch_dimension=6, blending=blending)
    scores, queries = read(model, lambda layer: (press.score(layer), layer.queries))[0]
    stock, attention = stock_layers(model, IDS)[0], np.zeros((2, 60))
    for own in (slice(8, 28), slice(28, 48), slice(48, 56)):
        logits = np.einsum("hgqd,htd->hgqt", queries[:, :, own].double(), stock.keys[:, own])
        attention[:, own] = softmax(logits).sum(2).mean(1) + (20 - logits.shape[2]) / 20
    weighed = (attention * np.linalg.norm(stock.values, axis=-1))[:, 8:56]
    expected = standardised(np.stack([pooled(head, 3) for head in weighed]))
    expected += weight * leverage(model, sketch, slice(8, 56))
    np.testing.assert_allclose(scores[:, 8:56], expected, atol=1e-3)


def test_lagkv_ranks_within_blocks_and_survives_a_constant_channel(model):
    model.model.layers[0].self_attn.v_proj.weight.data[0] = 0
    kept = kept_sets(model, compress(model, p.LagKVPress(budget=36, lag_size=12), IDS))[0]
    for head in kept:  # 4 sinks, 3 scored blocks, and 20 tokens with no block after them
        assert np.histogram(head, [0, 4, 16, 28, 40, 60])[0].tolist() == [4, 4, 4, 4, 20]


@pytest.mark.parametrize("family", ["phi3", "gemma3_text", "gpt_oss", "cohere", "smollm3", "gpt2"])
def test_the_rotation_for_a_position_is_the_models_own(family):
    def turned(layer):
        return layer.keys_before_rope[:, 41] @ layer.mean_rotation(torch.tensor([41]))

    model = tiny_model(family, **({"no_rope_layer_interval": 2} if family == "smollm3" else {}))
    for index, (ours, stock) in read(model, lambda x: (turned(x), x.keys[:, 41])).items():
        torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0, msg=f"layer {index}")


def test_rkv(model):
    press = p.RKVPress(20, window_size=4, kernel_size=3, mix_lambda=0.3)
    kept = kept_sets(model, compress(model, press, IDS))
    queries = read(model, lambda layer: layer.queries.double().numpy())
    for index, layer in enumerate(stock_layers(model, IDS)):
        for head, keys in enumerate(layer.keys):
            importance = softmax((queries[index][head, :, -4:] @ keys[:-4].T / 4).max(0)).mean(0)
            importance = np.array([importance[max(0, i - 1) : i + 2].max() for i in range(56)])
            units = keys / np.linalg.norm(keys, axis=1, keepdims=True)
            cosines = units @ units.T - np.eye(60)
            for row in cosines:
                row[max([0, *np.flatnonzero(row > 0.5)])] = 0
            scores = 0.3 * importance - 0.7 * softmax(cosines.mean(0))[:56]
            assert kept[index][head] == [*best(scores, 16), 56, 57, 58, 59]


def test_criticalkv_raises_negative_scores_before_it_weighs_them(model):
    class Raised(p.KnormPress):
        def score(self, layer):
            norms = layer.keys.norm(dim=-1)
            return norms.amax(1, keepdim=True) - norms

    signed, raised = (
        kept_sets(model, compress(model, p.CriticalKVPress(scorer(0.5)), IDS))
        for scorer in (p.KnormPress, Raised)
    )
    assert signed == raised
    assert "twice" in p.CriticalAdaKVPress(p.ExpectedAttentionPress(0.5)).differs_from_paper


def test_dropkv_is_how_far_the_outputs_move_without_an_entry(model):
    found = read(model, p.DropKVPress(window_size=5, kernel_size=3).score)
    for index, stock in enumerate(stock_layers(model, IDS)):
        for head, values in enumerate(stock.values):
            moves = np.zeros(60)
            for weights in stock.attention[head, :, -5:].reshape(-1, 60):
                for entry in range(60):
                    others = np.delete(weights, entry)
                    without = others @ np.delete(values, entry, axis=0) / others.sum()
                    moves[entry] += np.square(without - weights @ values).sum() / 2
            np.testing.assert_allclose(found[index][head], pooled(moves, 3), rtol=2e-3, atol=1e-7)
