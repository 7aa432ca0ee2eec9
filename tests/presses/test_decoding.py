"""Eviction while decoding, and chunked prefill."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from transformers import DynamicCache, StaticCache

import kvcomp
import presses as p
from tests.support.marks import slow_after
from tests.support.reference import assert_equal_logits, reference_logits
from tests.support.runs import ask, feed, generate, headwise
from tests.support.stock import best, stock_layers
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline

IDS = random_ids(1, 60)
CONTEXT = "The quick brown fox jumps over the lazy dog, twice."


@dataclass
class FirstChannel(kvcomp.ScorerPress):
    per_token = True

    def score(self, layer):
        return layer.hidden_states[:, 0][layer.query_columns()]


def history(model, press, calls, layer=0):
    """Head 0's positions after each call."""
    cache, held = DynamicCache(), []
    with press(model):
        for ids in IDS[:, : sum(calls)].split(calls, dim=1):
            feed(model, cache, ids)
            held.append(kvcomp.kept_positions(cache, layer)[0][0])
    return held, cache


@pytest.mark.parametrize(
    "inner", slow_after(1, [p.SnapKVPress(window_size=4), p.AdaKVPress(p.KeyDiffPress())])
)
@pytest.mark.parametrize("static", slow_after(1, [False, True]))
@pytest.mark.slow
def test_200_tokens_under_a_budget_of_32(model, inner, static):
    cache, sizes, newest = StaticCache(model.config, 220) if static else DynamicCache(), [], []

    def watch(ids, scores):
        heads = kvcomp.kept_positions(cache, 1)[0]
        assert all(head == sorted(set(head)) for head in heads)
        sizes.append(sum(map(len, heads)) / 2)
        newest.append(cache.get_seq_length())
        return scores

    with p.DecodingPress(inner, 8, 32)(model):
        generate(model, cache, IDS[:, :20], 200, logits_processor=[watch])
    assert (max(sizes), min(sizes[20:])) == (32 + 7, 32)
    assert newest == list(range(20, 220))


def test_the_schedule_counts_calls_and_a_long_call_triggers_it(model):
    scores = -np.linalg.norm(stock_layers(model, IDS)[0].keys[0], axis=1)  # layer 0 sees no cache
    held, _ = history(model, p.DecodingPress(p.KnormPress(0.9), 3, 10), [20, 5, 1, 1, 1, 10])
    assert [len(x) for x in held] == [20, 25, 26, 10, 11, 10]
    assert held[3] == best(scores[:27], 10)
    assert held[5] == best(scores[:38], 10)


def test_a_ratio_counts_evicted_tokens_too(model):
    press = p.CompressionRatioDecodingPress(p.KnormPress(), 2, 0, 0.75)
    assert [len(x) for x in history(model, press, [36, 2, 2, 2, 2])[0]] == [36, 38, 10, 12, 11]


def test_one_press_for_the_prefill_and_another_for_later(model):
    press = p.PrefillDecodingPress(
        p.KnormPress(0.5), p.DecodingPress(p.StreamingLLMPress(n_sink=0), 2, 4)
    )
    held, _ = history(model, press, [20, 1, 1])
    assert held[0] == history(model, p.KnormPress(0.5), [20])[0][0]
    assert held[2] == [*held[0][-2:], 20, 21]


def test_buffered_queries_keep_their_own_rotation(model):
    press = p.DecodingPress(p.SnapKVPress(window_size=4, kernel_size=1), 6, 15, 3)
    attention = stock_layers(model, IDS)[2].attention[0, :, 32:36, :32].mean((0, 1))
    held, _ = history(model, press, [30, 1, 1, 1, 1, 1, 1], layer=2)
    assert held[-1] == [*best(attention, 11), 32, 33, 34, 35]


def first_channel(model):
    return (
        model.model.layers[0]
        .input_layernorm(model.model.embed_tokens(IDS[0]))[:, 0]
        .detach()
        .numpy()
    )


@pytest.mark.parametrize("decoding", [False, True])
def test_dms(model, decoding):
    scores = first_channel(model)
    held, _ = history(
        model, p.DMSPress(FirstChannel(), 0.2, 5, decoding), [30, 4, 1, 1, 1, 1, 1, 1]
    )
    window_start = 35 if decoding else 25
    assert held[-1] == [i for i in range(40) if i >= window_start or scores[i] >= 0.2]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: p.AdaKVPress(x, 1.0)])
def test_a_score_of_a_tokens_own_input_outlives_that_input(model, wrap):
    held, _ = history(
        model, p.DecodingPress(wrap(FirstChannel()), 3, 12, 0), [30, 2, 1, 1, 1, 1, 1]
    )
    assert held[-1] == best(first_channel(model)[:37], 12)


def test_cam(model, monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda shape, generator: torch.full(shape, 0.5))
    press = p.CAMPress(p.StreamingLLMPress(n_sink=2), 8, 12, merge_budget=3)
    held, cache = history(model, press, [30] + [1] * 8)
    assert held[-1] == [0, 1, *range(28, 38)]
    stock, merged = stock_layers(model, IDS)[0], 0
    for head, values in enumerate(stock.values):
        attention, expected = stock.attention[head, :, 30:38].mean(0).sum(0), values.copy()
        for token in range(20, 28):  # the 8 best of the evicted
            if attention[token] / attention[28:31].mean() > 0.5:
                expected[28:31] += values[token] / 3
                merged += 1
        np.testing.assert_allclose(cache.layers[0].values[0, head], expected[held[-1]], atol=1e-4)
    assert 0 < merged < 16


def test_rkv_runs_after_the_prompt_and_then_by_tokens(model):
    held, _ = history(model, p.RKVPress(12, 4, compression_interval=5), [30, 3, 1, 1, 1])
    assert [len(x) for x in held] == [12, 15, 16, 12, 13]
    assert held[3][-4:] == [31, 32, 33, 34]


@pytest.mark.parametrize(
    "press",
    slow_after(
        1,
        [
            p.PrefillDecodingPress(
                headwise(0.3), p.DecodingPress(p.AdaKVPress(p.SnapKVPress(window_size=2)), 3, 16)
            ),
            p.DMSPress(FirstChannel(), 0.0, 4, decoding=True),
            p.CAMPress(p.KnormPress(), 3, 16, seed=0),
            p.RKVPress(16, 4, compression_interval=3),
        ],
    ),
)
def test_batches_several_questions_and_saved_contexts(pipe, press, tmp_path):
    contexts, questions, settings = (
        [CONTEXT, "Short."],
        ["Who?", "What of the dog?"],
        {"max_new_tokens": 9},
    )
    alone = [
        [pipe(c, question=q, press=press, **settings)["answer"] for q in questions]
        for c in contexts
    ]
    together = pipe(contexts, questions=questions, press=press, batch_size=2, **settings)
    assert [result["answers"] for result in together] == alone
    assert alone[0] != pipe(CONTEXT, questions=questions, **settings)["answers"]

    compressed = pipe.compress(CONTEXT, press=press)
    assert pipe(compressed, questions=questions, **settings) == together[0]
    compressed.save(tmp_path / "context")
    loaded = kvcomp.CompressedContext.load(tmp_path / "context")
    assert pipe(loaded, questions=questions, press=press, **settings) == together[0]
    with pytest.raises(ValueError, match="Pass it again"):
        pipe(loaded, questions=questions)
    assert pipe.chat(CONTEXT, press=press, **settings).ask(questions[0]) == alone[0][0]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_later_chunks_see_only_survivors_and_the_cache_stays_small(family):
    evictions, sizes = {}, []

    class Watched(p.AdaKVPress):
        def compress(self, layer):
            sizes.append(int((layer.positions >= 0).sum()) / 2)
            layer = super().compress(layer)
            evictions.setdefault(layer.seen, {})[layer.index] = [
                x[x >= 0].tolist() for x in layer.positions
            ]
            return layer

    pipe, text = tiny_pipeline(tiny_model(family), use_chat_template=False), CONTEXT[:48]
    context = pipe.compress(
        text, press=Watched(p.SnapKVPress(budget=8, window_size=2)), prefill_chunk_size=12
    )
    assert (list(evictions), max(sizes)) == ([12, 24, 36, 48], 8 + 12)
    ids = torch.tensor([pipe.tokenizer.encode(text + "Why?")])
    expected = reference_logits(pipe.model, ids, list(evictions.items()))[48:]
    assert_equal_logits(ask(pipe.model, context.to_cache(pipe.model), ids[:, 48:])[0], expected)


def test_chunks_with_a_ratio_a_batch_or_no_press(pipe):
    assert pipe.compress("x" * 94, press=headwise(0.75), prefill_chunk_size=9).kept_fraction == 0.25
    cake = p.CAKEPress(window_size=2, compression_ratio=0.75)
    assert pipe.compress("x" * 94, press=cake, prefill_chunk_size=9).kept_fraction == 0.25
    assert pipe(CONTEXT, prefill_chunk_size=5, max_new_tokens=5) == pipe(CONTEXT, max_new_tokens=5)
    settings = {"press": headwise(), "prefill_chunk_size": 16, "max_new_tokens": 5}
    assert pipe([CONTEXT, "Hi"], batch_size=2, **settings) == [
        pipe(x, **settings) for x in (CONTEXT, "Hi")
    ]
    with pytest.raises(ValueError, match="KVzipPress needs the whole context"):
        pipe(CONTEXT, press=p.KVzipPress(0.5), prefill_chunk_size=8)


@pytest.mark.parametrize(
    "press",
    [p.DecodingPress(p.KnormPress(), 50, 64), p.CAMPress(p.KnormPress(), 50, 64), p.RKVPress(64)],
)
def test_a_conversation_is_back_at_its_target_after_each_turn(pipe, press):
    chat = pipe.chat(CONTEXT, press=press, max_new_tokens=3)
    for _ in range(2):
        chat.ask("Hi?")
        assert round(chat.context.kept_fraction * chat.context.num_tokens) == 64


@pytest.mark.parametrize("interval", [1, 3])
def test_h2o_sums_all_attention_that_an_entry_has_received(model, interval):
    """In layer 0, where a query's weights over the survivors are the stock ones, renormalised."""
    calls, attention = [30, 4] + [1] * 20, stock_layers(model, IDS)[0].attention[0]
    held, _ = history(model, p.H2OPress(budget=13, compression_interval=interval), calls)
    received, kept, since, seen = np.zeros(60), [], 0, 0
    for count, found in zip(calls, held, strict=True):
        for token in range(seen, seen + count):
            kept.append(token)
            for weights in attention[:, token, kept]:
                received[kept] += weights / weights.sum()
        seen, since = seen + count, since + count
        if since >= interval:
            older, since = kept[:-6], 0
            kept = [older[i] for i in best(received[older], 7)] + kept[-6:]
        assert found == kept
