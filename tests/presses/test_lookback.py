"""A decoding press buffers only the queries that its inner press reads."""

import copy
from functools import partial

import pytest
from transformers import DynamicCache

import kvcomp
import presses as p
from tests.presses.learned import published
from tests.support.marks import slow_after
from tests.support.runs import feed
from tests.support.tiny import random_ids

BUFFER = 9
IDS = random_ids(1, 50)
SNAP = p.SnapKVPress(window_size=4)
WRAPPERS = [
    p.AdaKVPress,
    p.CriticalKVPress,
    p.CriticalAdaKVPress,
    p.MergingPress,
    lambda x: p.ChunkKVPress(x, 3),
    lambda x: p.EntropyGatedChunkKVPress(x, 3, 1),
]
LOOKBACKS = [
    (SNAP, 3),
    (p.TOVAPress(), 0),
    (p.ObservedAttentionPress(), BUFFER),
    *[(wrap(SNAP), 3) for wrap in WRAPPERS],
    *[(wrap(p.KnormPress()), 0) for wrap in WRAPPERS],
    (p.AdaKVPress(p.ObservedAttentionPress()), BUFFER),
    (p.RandomPress(seed=0), 0),
    (p.KnormPress(), 0),
    (p.StreamingLLMPress(), 0),
    (p.KeyDiffPress(), 0),
    (p.LagKVPress(lag_size=4), 0),
    (p.CURPress(), 0),
    (p.DropKVPress(window_size=4), 3),
    (p.SnapKVPress(window_size=12), BUFFER),
    (p.PyramidKVPress(window_size=3), 2),
    (p.ExpectedAttentionPress(), BUFFER),
    (p.CapPress(), BUFFER),
]


def decoding(inner):
    return p.DecodingPress(inner, 5, 20, BUFFER)


def name(value):
    return "-".join(type(x).__name__ for x in value.walk()) if hasattr(value, "walk") else None


def run(model, press):
    """Every layer's positions after each call, and the bytes at the end."""
    cache, held = DynamicCache(), []
    with press(model):
        for ids in IDS.split([30, 3] + [1] * 17, dim=1):
            feed(model, cache, ids)
            held.append([kvcomp.kept_positions(cache, i) for i in range(len(cache.layers))])
    return held, kvcomp.cache_bytes(cache)


def check_against_the_full_buffer(model, press, lookback):
    assert press.lookback == lookback
    full = copy.copy(press)
    full.__class__ = type("Full", (type(press),), {"lookback": BUFFER})
    (held, size), (expected, full_size) = run(model, press), run(model, full)
    assert held == expected
    assert sum(map(len, held[-1][0][0])) < 2 * 50, "something was evicted"
    assert (size < full_size) == (lookback < BUFFER)


@pytest.mark.parametrize(("inner", "lookback"), slow_after(4, LOOKBACKS), ids=name)
def test_a_shorter_buffer_keeps_the_same_positions(model, inner, lookback):
    check_against_the_full_buffer(model, decoding(inner), lookback)


@pytest.mark.parametrize(
    ("build", "weights", "lookback"),
    slow_after(
        1,
        [
            (p.QFilterPress, published.qfilter, 0),
            (p.ExpectedAttentionStatsPress, published.expected_attention_stats, 0),
            (partial(p.TriAttentionPress, window_size=4), published.tri_attention, 0),
            (p.LUKVPress, published.lukv, BUFFER),
            (lambda weights: p.LUKVPress(SNAP, weights=weights), published.lukv, 3),
        ],
    ),
)
def test_learned_presses(model, tmp_path, build, weights, lookback):
    inner = build(weights=weights(tmp_path / "weights"))
    check_against_the_full_buffer(model, decoding(inner), lookback)


@pytest.mark.parametrize(("inner", "lookback"), [(p.KnormPress(), 0), (SNAP, 3)], ids=name)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: p.CAMPress(x, 5, 20, BUFFER, seed=0),
        lambda x: p.CompressionRatioDecodingPress(x, 5, BUFFER),
        lambda x: p.PrefillDecodingPress(p.ObservedAttentionPress(0.2), decoding(x)),
    ],
    ids=["cam", "ratio", "prefill"],
)
def test_the_other_decoding_presses(model, wrap, inner, lookback):
    check_against_the_full_buffer(model, wrap(inner), lookback)


def read_queries(self, layer):
    return layer.queries


def subclass(base, method):
    return type("Mine", (base,), {method: read_queries})


def test_code_of_a_users_own_gets_the_full_buffer():
    knorm, patched = p.KnormPress(), p.KnormPress()
    patched.score = lambda layer: layer.queries
    inners = [
        subclass(kvcomp.ScorerPress, "score")(),
        subclass(p.KnormPress, "score")(),
        subclass(p.SnapKVPress, "protected")(window_size=2),
        subclass(p.AdaKVPress, "choose")(knorm),
        p.AdaKVPress(subclass(p.KnormPress, "score")()),
        patched,
    ]
    presses = [
        *map(decoding, inners),
        subclass(p.DecodingPress, "while_decoding")(knorm, 5, 20, BUFFER),
        subclass(p.PrefillDecodingPress, "while_decoding")(None, decoding(knorm)),
    ]
    assert [press.lookback for press in presses] == [BUFFER] * 8
