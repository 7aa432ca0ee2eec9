import pytest
import torch
from transformers import DynamicCache, QuantizedCache, StaticCache

import kvcomp
import presses as p
from tests.support.engine import Bench
from tests.support.reference import assert_equal_logits
from tests.support.runs import (
    MASKED_BACKENDS,
    ask,
    compress,
    feed,
    headwise,
    kept_sets,
    reachable_storages,
)
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline

IDS = random_ids(1, 46)
CONTEXT = "The quick brown fox jumps over the lazy dog, twice."
both_widths = pytest.mark.parametrize("bits", [8, 4])


def rounded(vectors, bits):
    """Each vector to the nearest of 2^bits levels between its extremes."""
    low, high = vectors.aminmax(dim=-1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    return low + ((vectors - low) / step).round() * step


@both_widths
@pytest.mark.parametrize("backend", MASKED_BACKENDS)
def test_a_quantized_cache_equals_the_stock_model_on_rounded_entries(bits, backend):
    model = tiny_model(attention=backend)
    cache = compress(
        model, p.KnormPress(0.5), IDS[:, :40], QuantizedCache("hqq", model.config, bits)
    )
    stock = DynamicCache()
    feed(model, stock, IDS[:, :40])
    for layer, heads in zip(stock.layers, kept_sets(model, cache).values(), strict=True):
        slots = torch.tensor(heads)[None, :, :, None]
        layer.keys, layer.values = (
            rounded(x.take_along_dim(slots, 2), bits) for x in (layer.keys, layer.values)
        )
    expected = feed(model, stock, IDS[:, 40:], position_ids=torch.arange(40, 46)[None])
    assert_equal_logits(ask(model, cache, IDS[:, 40:]), expected)
    cache.reset()
    assert_equal_logits(feed(model, cache, IDS), feed(model, None, IDS))


@both_widths
def test_head_wise_entries_really_shrink(bits):
    pipe = tiny_pipeline(tiny_model(head_dim=64))
    context = pipe.compress("x" * 994, press=headwise(0.5), bits=bits)
    held = sum(reachable_storages(context.to_cache(pipe.model)).values())
    assert context.cache_bytes == 3 * (1000 * (2 * (64 * bits // 8 + 8) + 2) + 12)
    assert held < 1.001 * context.cache_bytes


@both_widths
@pytest.mark.parametrize(
    "press",
    [
        None,
        headwise(),
        p.ThinKPress(0.2),
        p.PerLayerCompressionPress(p.KnormPress(), [1, 0, 0.5]),
        p.DecodingPress(p.KnormPress(), 2, 20),
    ],
)
@pytest.mark.slow
def test_every_way_in_gives_the_same_answers(pipe, bits, press, tmp_path):
    asked = {"questions": ["Who?", "What of it?"], "max_new_tokens": 5}
    context = pipe.compress(CONTEXT, press=press, bits=bits)
    expected = pipe(context, **asked)
    assert (
        pipe(CONTEXT, press=press, cache=QuantizedCache("hqq", pipe.model.config, bits), **asked)
        == expected
    )
    assert (
        pipe(CONTEXT, press=press, bits=bits, cache=StaticCache(pipe.model.config, 99), **asked)
        == expected
    )
    assert pipe([CONTEXT, "Hi"], press=press, bits=bits, batch_size=2, **asked)[0] == expected
    assert pipe([pipe.compress("Hi"), context], batch_size=2, **asked)[1] == expected
    context.save(tmp_path / "context")
    decoding = {"press": press} if press and press.decodes else {}
    assert (
        pipe(kvcomp.CompressedContext.load(tmp_path / "context"), **decoding, **asked) == expected
    )

    bench = Bench(pipe.model)
    plans = bench.plans(CONTEXT, [press, press])
    plans[0].bits = bits
    narrow, wide = bench.ask(plans, asked["questions"], 5)
    assert list(map(bench.text, narrow)) == expected["answers"]
    assert context.cache_bytes == narrow[0].context.cache_bytes < wide[0].context.cache_bytes
    assert narrow[0].peak_cache_bytes < wide[0].peak_cache_bytes


def test_a_conversation_stays_quantized_and_does_not_drift(pipe):
    chat = pipe.chat(CONTEXT, press=p.KnormPress(0.5), bits=4, max_new_tokens=2)
    before = chat.context.to_cache(pipe.model).layers[1].keys
    for _ in range(3):
        chat.ask("And?")
    layer = chat.context.to_cache(pipe.model).layers[1]
    assert layer.segments(0)[0].keys.dtype == torch.uint8
    torch.testing.assert_close(layer.keys[:, :, : before.shape[2]], before)


def test_other_widths_are_refused(pipe):
    with pytest.raises(ValueError, match="8 or 4 bits; got 2"):
        pipe(CONTEXT, cache=QuantizedCache("hqq", pipe.model.config, 2))
    with pytest.raises(ValueError, match="8 or 4 bits; got 16"):
        pipe(CONTEXT, bits=16)
