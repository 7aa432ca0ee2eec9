from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache

import kvcomp
from presses import AdaKVPress, KnormPress, SnapKVPress, StreamingLLMPress
from tests.support.runs import compress, kept_sets
from tests.support.tiny import random_ids


def kept(model, press, tokens):
    return kept_sets(model, compress(model, press, random_ids(1, tokens)))


@pytest.mark.parametrize(
    "tokens, ratio, count", [(100, 0.9, 10), (2, 0.6, 1), (1, 0.99, 1), (10, 0.7, 3), (7, 0, 7)]
)
def test_a_ratio_is_the_decimal_that_was_typed(tokens, ratio, count):
    assert kvcomp.kept_count(tokens, ratio) == count


@given(st.integers(1, 10**7), st.integers(0, 999))
def test_kept_count_equals_integer_arithmetic(tokens, thousandths):
    expected = max(1, tokens * (1000 - thousandths) // 1000)
    assert kvcomp.kept_count(tokens, thousandths / 1000) == expected


@pytest.mark.parametrize("ratio", [1, 1.5, -0.1, float("nan"), "0.5", None, True])
def test_a_bad_ratio_is_refused_when_built(ratio):
    with pytest.raises(ValueError, match="compression_ratio"):
        SnapKVPress(compression_ratio=ratio)


@pytest.mark.parametrize(
    "settings", [{"budget": 0}, {"budget": 2.5}, {"budget": 8, "compression_ratio": 0.5}]
)
def test_a_bad_budget_is_refused_when_built(settings):
    with pytest.raises(ValueError, match="budget"):
        KnormPress(**settings)


@pytest.mark.parametrize("tokens, count", [(40, 40), (400, 64)])
def test_a_budget_is_tokens_per_head(model, tokens, count):
    assert {
        len(x) for heads in kept(model, KnormPress(budget=64), tokens).values() for x in heads
    } == {count}
    pooled = kept(model, AdaKVPress(KnormPress(budget=64)), tokens)
    assert {sum(map(len, heads)) for heads in pooled.values()} == {2 * count}


@pytest.mark.parametrize(
    "press, tokens, expected",
    [
        (SnapKVPress(0.6), 2, [1]),
        (SnapKVPress(0.8), 100, list(range(80, 100))),
        (AdaKVPress(SnapKVPress(0.5)), 10, [5, 6, 7, 8, 9]),
        (StreamingLLMPress(0.6), 2, [0]),
        (StreamingLLMPress(0.3), 3, [0, 1]),
        (StreamingLLMPress(0.4), 10, [0, 1, 2, 3, 8, 9]),
    ],
)
def test_short_contexts_keep_sinks_first_and_then_the_newest(model, press, tokens, expected):
    assert list(kept(model, press, tokens).values()) == [[expected] * 2] * 3


@dataclass
class Flat(kvcomp.ScorerPress):
    value: float = 0.0

    def score(self, layer):
        return torch.full(layer.positions.shape, self.value)

    def protected(self, layer):
        return layer.positions >= 17


@pytest.mark.parametrize("value", [0.0, torch.inf, -torch.inf])
def test_with_equal_scores_the_protected_survive_and_ties_go_to_the_earliest(model, value):
    assert kept(model, Flat(0.7, value), 20)[1] == [[0, 1, 2, 17, 18, 19]] * 2
    pooled = AdaKVPress(Flat(0.7, value), alpha_safeguard=0)
    assert kept(model, pooled, 20)[1] == [[0, 1, 2, 3, 4, 5, 17, 18, 19], [17, 18, 19]]


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda s: s * torch.nan, "NaN"),
        (lambda s: s[None], r"shape.*\[2, 20\]"),
        (lambda s: None, "shape"),
    ],
)
def test_a_bad_score_names_the_press_and_the_layer(model, spoil, message):
    class Faulty(KnormPress):
        def score(self, layer):
            return spoil(super().score(layer)) if layer.index == 1 else super().score(layer)

    cache = DynamicCache()
    with pytest.raises(ValueError, match=f"Faulty.score, in layer 1,.*{message}"):
        compress(model, AdaKVPress(Faulty(0.5)), random_ids(1, 20), cache)
    assert cache.layers == []


def test_a_hook_that_passes_a_layer_over_keeps_all_of_it(model):
    class SparesTheFirst(KnormPress):
        def forward_hook(self, module, args, kwargs, output):
            return (
                super().forward_hook(module, args, kwargs, output) if module.layer_idx else output
            )

    assert [len(heads[0]) for heads in kept(model, SparesTheFirst(0.5), 20).values()] == [
        20,
        10,
        10,
    ]
    with pytest.raises(kvcomp.UnsupportedError, match="forward_hook of its own"):
        kept(model, AdaKVPress(SparesTheFirst(0.5)), 20)


def test_a_ratio_that_the_constructor_would_overwrite_is_refused():
    with pytest.raises(TypeError, match="would be overwritten"):
        type("Half", (KnormPress,), {"compression_ratio": 0.5})


def test_a_compress_that_returns_no_view_is_an_error(model):
    class ReturnsAMask(kvcomp.Press):
        def compress(self, layer):
            return layer.positions > 3

    with pytest.raises(TypeError, match=r"ReturnsAMask.compress, in layer 0.*layer.keep"):
        kept(model, ReturnsAMask(), 20)
