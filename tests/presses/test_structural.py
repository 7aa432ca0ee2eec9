"""Budgets, wrappers and edits against their formulas."""

import numpy as np
import pytest
import torch
from transformers import DynamicCache

import kvcomp
import presses as p
from tests.support.reference import assert_equal_logits, eager_twin
from tests.support.runs import ask, compress, feed, generate, kept_sets
from tests.support.stock import Reading, best, pooled, stock_layers
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline, tiny_tokenizer
from tests.support.vision import IMAGE, picture, vision_pipeline

IDS = random_ids(1, 60)


def kept(model, press, ids=IDS):
    return kept_sets(model, compress(model, press, ids))


def test_per_layer_ratios(model):
    found = kept(model, p.PerLayerCompressionPress(p.KnormPress(), [0.9, 0.5, 1]))
    for index, (layer, count) in enumerate(zip(stock_layers(model, IDS), [6, 30, 0], strict=True)):
        assert found[index] == [best(-np.linalg.norm(keys, axis=1), count) for keys in layer.keys]
    with pytest.raises(ValueError, match=r"2 compression_ratios.*3 layers"):
        kept(model, p.PerLayerCompressionPress(p.KnormPress(), [0.1, 0.2]))


def test_simlayerkv_trims_the_layers_over_the_threshold(model):
    masses = [
        x.attention[:, :, -2:].mean((0, 1, 2))[[0, 1, 2, 3, *range(38, 58)]].sum()
        for x in stock_layers(model, IDS)
    ]
    threshold = float(np.mean(sorted(masses)[:2]))
    for index, heads in kept(model, p.SimLayerKVPress(threshold, 2, 20)).items():
        assert heads[0] == (
            [0, 1, 2, 3, *range(40, 60)] if masses[index] > threshold else list(range(60))
        )


@pytest.mark.parametrize("cascading", [False, True])
def test_cake(model, cascading):
    windows = [layer.attention[:, :, -4:, :-4] for layer in stock_layers(model, IDS)]
    wishes = np.array(
        [(-(a * np.log(a + 1e-10)).sum()) ** 2 * a.var(2, ddof=1).sum() ** 0.5 for a in windows]
    )
    shares = np.floor(48 * wishes / wishes.sum()).astype(int)
    shares[: 48 - shares.sum()] += 1
    found = kept(model, p.CAKEPress(20, 4, tau1=0.5, tau2=2, gamma=5, cascading=cascading))
    assert len(set(shares)) > 1
    for index, attention in enumerate(windows):
        scores = (attention.mean(2) + 5 * attention.var(2, ddof=1)).mean(1)
        assert found[index] == [
            [*best(pooled(x, 5), shares[index]), 56, 57, 58, 59] for x in scores
        ]


def test_cascading_cake_never_holds_the_whole_cache(model):
    held, cache = [], DynamicCache()
    model.model.layers[2].register_forward_pre_hook(
        lambda *_: held.append(sum(sum(x.segments(0)[0].lengths) for x in cache.layers[:2]))
    )
    compress(model, p.CAKEPress(20, 4, cascading=True), IDS, cache)
    assert held == [2 * (48 + 2 * 4)]


def test_half_and_then_a_fifth_save_60_percent_by_the_tensors(pipe):
    press, text = (
        p.ComposedPress([p.KnormPress(0.5), p.KeyDiffPress(0.2)]),
        "abcdefghij" * 99 + "abcd",
    )
    full, pressed = pipe.compress(text), pipe.compress(text, press=press)
    assert pressed.kept_fraction == 0.4
    assert pressed.cache_bytes / full.cache_bytes == pytest.approx(0.4, abs=1e-3)


def test_a_later_press_lines_up_with_the_survivors(model):
    first = p.AdaKVPress(p.KnormPress(0.4))
    survivors = kept(model, first)
    recent = kept(model, p.ComposedPress([first, p.StreamingLLMPress(budget=6, n_sink=0)]))
    attended = kept(
        model, p.ComposedPress([first, p.SnapKVPress(budget=9, window_size=1, kernel_size=1)])
    )
    for index, layer in enumerate(stock_layers(model, IDS)):
        for head, own in enumerate(survivors[index]):
            assert recent[index][head] == own[-6:]
            weights = layer.attention[head, :, -1][:, own]
            scores = (weights / weights.sum(1, keepdims=True)).mean(0)[:-1]
            assert attended[index][head] == [own[i] for i in best(scores, 8)] + own[-1:]


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "family, rope",
    [
        ("llama", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}),
        ("llama", {"rope_type": "llama3", "original_max_position_embeddings": 32, **LLAMA3}),
        ("phi3", None),
        ("cohere", None),
    ],
)
def test_rerotation_equals_feeding_only_the_survivors(family, rope):
    """With one layer, a key depends on nothing but its token and its position."""
    model = tiny_model(
        family, num_hidden_layers=1, rope_parameters=rope and {"rope_theta": 1e4, **rope}
    )
    press, question = p.KeyRerotationPress(p.StreamingLLMPress(0.7)), random_ids(1, 5, seed=1)
    cache, survivors = compress(model, press, IDS), IDS[:, [0, 1, 2, 3, *range(46, 60)]]
    np.testing.assert_allclose(
        cache.layers[0].keys[0], stock_layers(model, survivors)[0].keys, atol=1e-4
    )
    expected = feed(model, None, torch.cat([survivors, question], 1))[:, -5:]
    assert_equal_logits(ask(model, cache, question), expected)
    with press(model):
        output = generate(model, None, IDS, 2, return_dict_in_generate=True, output_logits=True)
    expected = feed(model, None, torch.cat([survivors, output.sequences[:, -2:-1]], 1))[:, -1]
    assert_equal_logits(output.logits[1], expected)


def test_rerotating_chunk_after_chunk_and_across_a_save(tmp_path):
    pipe = tiny_pipeline(tiny_model(num_hidden_layers=1), use_chat_template=False)
    press, text = (
        p.KeyRerotationPress(p.StreamingLLMPress(budget=10, n_sink=2)),
        "The quick brown fox jumps over it",
    )
    pipe.compress(text, press=press, prefill_chunk_size=7).save(tmp_path / "context")
    cache = kvcomp.CompressedContext.load(tmp_path / "context").to_cache(pipe.model)
    ids = torch.tensor([pipe.tokenizer.encode(text[:2] + text[-8:] + "why")])
    assert_equal_logits(ask(pipe.model, cache, ids[:, -3:]), feed(pipe.model, None, ids)[:, -3:])


@pytest.mark.parametrize("threshold, fraction", [(0, 1), (0.3, 0.5), (0.5, 0.99)])
def test_merging(model, threshold, fraction):
    cache = compress(model, p.MergingPress(p.KnormPress(0.5), threshold, fraction), IDS)
    stock, survivors = stock_layers(model, IDS)[1], kvcomp.kept_positions(cache, 1)[0][0]
    keys, values = (
        stock.keys[0] / np.linalg.norm(stock.keys[0], axis=1, keepdims=True),
        stock.values[0],
    )
    cosines = {e: keys[survivors] @ keys[e] for e in range(60) if e not in survivors}
    cut = np.quantile(
        [x.max() if x.max() >= threshold else -1e9 for x in cosines.values()], 1 - fraction
    )
    sums, weights = values[survivors].copy(), np.ones(30)
    for e, row in cosines.items():
        if row.max() >= max(threshold, cut):
            own, theirs = np.linalg.norm(values[e]), np.linalg.norm(values[survivors[row.argmax()]])
            weights[row.argmax()] += (weight := row.max() * own / (own + theirs))
            sums[row.argmax()] += weight * values[e]
    assert weights.max() > 1
    np.testing.assert_allclose(cache.layers[1].values[0, 0], sums / weights[:, None], atol=1e-4)


def test_think_stores_narrower_keys(pipe, tmp_path):
    model, reading = pipe.model, Reading(lambda layer: layer.queries.numpy())
    compress(model, reading, IDS)
    cache = compress(model, p.ThinKPress(0.75, window_size=8), IDS)
    for head, keys in enumerate(stock_layers(model, IDS)[2].keys):
        scores = (reading.found[2][head, :, -8:] ** 2).mean((0, 1)) * (keys**2).mean(0)
        expected = keys * np.isin(np.arange(16), best(scores, 4))
        np.testing.assert_allclose(cache.layers[2].keys[0, head], expected, atol=1e-4)

    full, narrow = pipe.compress("x" * 500), pipe.compress("x" * 500, press=p.ThinKPress(0.75))
    assert narrow.cache_bytes / full.cache_bytes == pytest.approx(
        (20 * 4 + 2) / (32 * 4 + 2), abs=1e-3
    )
    narrow.save(tmp_path / "context")
    loaded = kvcomp.CompressedContext.load(tmp_path / "context")
    assert pipe([loaded, full], batch_size=2, max_new_tokens=4) == pipe(
        [narrow, full], max_new_tokens=4
    )


@pytest.mark.parametrize("normalize", [False, True])
def test_finch(model, normalize):
    found = kept(model, p.FinchPress(0.5, 30, normalize, question_length=5))
    for index, layer in enumerate(stock_layers(model, IDS)):
        weights = np.arange(55, 60)[:, None] if normalize else 1
        for head, scores in enumerate((layer.attention[:, :, -5:] * weights).mean((1, 2))):
            later = [30 + i for i in best(scores[30:55], 10)]
            assert found[index][head] == [*best(scores[:30], 15), *later, *range(55, 60)]


def test_finch_takes_its_question_from_the_pipeline(pipe):
    cache, press = DynamicCache(), p.FinchPress(0.9)
    pipe("Some text to read.", question="Is it so?", press=press, cache=cache, max_new_tokens=1)
    assert kvcomp.kept_positions(cache, 0) == [[list(range(24, 33))] * 2]
    with pytest.raises(ValueError, match="in one call"):
        pipe.compress("Some text.", press=press)
    with pytest.raises(ValueError, match="found no question"):
        kept(pipe.model, press)


def test_fastv():
    pipe = vision_pipeline("llava")
    inputs = pipe.processor(text=["See <image> What?"], images=[[picture(0)]], return_tensors="pt")
    ids = inputs.pop("input_ids")
    found = kept_sets(pipe.model, compress(pipe.model, p.FastVPress(0.75, 2), ids, **inputs))
    attention = pipe.model(ids, **inputs, output_attentions=True).attentions[1][0, :, -1].mean(0)
    scores = attention.masked_fill(ids[0] != IMAGE, torch.inf).detach().numpy()
    everything = [list(range(26))] * 2
    assert found == {0: everything, 1: everything, 2: [best(scores, 10 + 4)] * 2}


def test_kvgrad_equals_autograd_through_one_pass_of_the_stock_model(model):
    tokenizer, stock = tiny_tokenizer(template=None), eager_twin(model)
    cue = tokenizer.encode("\n\nRepeat the previous context exactly.\n")
    outputs, last = [], []
    for block in stock.model.layers:
        block.self_attn.register_forward_hook(lambda m, _, out: outputs.append(out[0]))
    stock.model.norm.register_forward_pre_hook(lambda m, args: last.append(args[0]))
    whole = torch.cat([IDS, torch.tensor([cue]), IDS], 1)
    stock(whole, use_cache=False)
    gradients = torch.autograd.grad(last[0][0, 60:].square().sum(), outputs)

    scores = []
    for block, layer, gradient in zip(
        stock.model.layers, stock_layers(model, whole), gradients, strict=True
    ):
        weight = block.self_attn.o_proj.weight.detach().numpy().T.reshape(2, 2, 16, 64)
        norms = np.linalg.norm(np.einsum("htd,hgdw->hgtw", layer.values[:, :60], weight), axis=-1)
        pull = gradient[0, 60:].norm(dim=-1).numpy()[:, None]
        scores.append((layer.attention[:, :, 60:, :60] * norms[:, :, None] * pull).max((1, 2)))
    scores = np.stack(scores)
    scores[:, :, :4] = np.inf
    with p.KVgradPress(0.5)(model, tokenizer=tokenizer), torch.inference_mode():
        feed(model, cache := DynamicCache(), IDS)
    found = [
        120 * i + 60 * h + x
        for i, heads in kept_sets(model, cache).items()
        for h in range(2)
        for x in heads[h]
    ]
    assert found == best(scores.flatten(), 180)


def test_kvzip_protects_the_template_unless_told_not_to(pipe):
    for protect, prefix in [(True, [0, 1, 2, 3, 4, 5]), (False, [0, 1])]:
        press = p.KVzipPress(0.5, n_sink=2, protect_prefix=protect)
        cache = pipe.compress("The quick brown fox jumps.", press=press).to_cache(pipe.model)
        assert list(kept_sets(pipe.model, cache, before=6).values()) == [[prefix] * 2] * 3
    with pytest.raises(kvcomp.UnsupportedError, match="token ids"):
        pipe([torch.ones(9, 64)], press=press)
    with pytest.raises(ValueError, match="needs a tokenizer"):
        kept(pipe.model, press)


@pytest.mark.parametrize(
    "last, options",
    [
        (p.KVzipPress(0.5), {}),
        (p.CAKEPress(window_size=2, compression_ratio=0.5), {}),
        (p.CAKEPress(window_size=2, compression_ratio=0.5), {"prefill_chunk_size": 30}),
        (p.KeyDiffPress(0.5), {"prefill_chunk_size": 30}),
    ],
)
def test_a_ratio_after_a_budget_is_a_share_of_that_budget(pipe, last, options):
    press = p.ComposedPress([p.KnormPress(budget=40), last])
    assert pipe.compress("abcdefg " * 11 + "abcdef", press=press, **options).kept_fraction == 0.2


@pytest.mark.parametrize(
    "press", [p.ChunkKVPress(p.KnormPress(budget=4)), p.ChunkPress(p.KnormPress(budget=4), 5)]
)
def test_a_budget_smaller_than_the_chunks_still_holds(model, press):
    assert {len(head) for heads in kept(model, press).values() for head in heads} == {4}


@pytest.mark.parametrize("press", [p.KVzipPress(0.6), p.KVComposePress(False, 0.6)])
def test_a_budget_across_layers_leaves_each_head_one_of_two_tokens(pipe, press):
    cache = pipe.compress("ab", press=press, use_chat_template=False).to_cache(pipe.model)
    assert {len(head) for heads in kept_sets(pipe.model, cache).values() for head in heads} == {1}


def test_position_ids_count_the_original_text_on_a_rerotated_context(pipe):
    context = pipe.compress("Some text to read.", press=p.KeyRerotationPress(p.KeyDiffPress(0.5)))
    given = ask(
        pipe.model,
        context.to_cache(pipe.model),
        IDS[:, :5],
        position_ids=torch.arange(24, 29)[None],
    )
    assert_equal_logits(given, ask(pipe.model, context.to_cache(pipe.model), IDS[:, :5]))


def test_losing_narrow_keys_is_not_silent(pipe):
    chat = pipe.chat("Some text.", press=p.ThinKPress(0.5), max_new_tokens=1)
    chat.ask("?")  # a turn alone leaves them narrow
    chat = pipe.chat(chat.context, press=p.KnormPress(0.1), recompress=True, max_new_tokens=1)
    with pytest.warns(UserWarning, match="full width again"):
        chat.ask("?")


def test_presses_with_other_options_are_unequal():
    assert p.KVComposePress(agg_task="mean") != p.KVComposePress()
    decoding = [p.CompressionRatioDecodingPress(p.KnormPress(), 8, 8, x) for x in (0.5, 0.5, 0.75)]
    assert decoding[0] == decoding[1] != decoding[2]


def test_entropy_gating_keeps_a_window_that_begins_inside_a_chunk(model):
    """That chunk looks spiky, and would otherwise give only 4 of its 7 protected tokens."""
    press = p.EntropyGatedChunkKVPress(p.SnapKVPress(0.75, window_size=17))
    ids = torch.randint(4, 200, (1, 120), generator=torch.Generator().manual_seed(0))
    for heads in kept_sets(model, compress(model, press, ids)).values():
        assert set(range(103, 120)) <= set(heads[0])
