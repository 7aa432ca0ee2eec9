"""Channels that are far larger than the rest must ruin neither `bits` nor 16-bit storage."""

import pytest
import torch

import kvcomp
import presses as p
from kvcomp.cache.dense import unpack
from kvcomp.cache.layers import Layers
from kvcomp.cache.segment import Segment
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.request import Request
from tests.support.engine import Bench
from tests.support.reference import assert_equal_logits
from tests.support.tiny import random_ids, tiny_model

CONTEXT = "The quick brown fox jumps over the lazy dog, twice. " * 2
ANSWER = random_ids(1, 20)[0].tolist()


def with_outlier(kind, size):
    """The same function at any size. The model has no RoPE, so a key bias changes no weight."""
    model = tiny_model("gpt2", hidden_size=128, num_attention_heads=2)
    with torch.no_grad():
        for attention in (block.attn for block in model.transformer.h):
            if kind == "key bias":
                attention.c_attn.bias[[128 + 5, 128 + 69]] = size
            elif kind == "value bias":
                attention.c_attn.bias[256 + 5] = size
                attention.c_proj.bias -= size * attention.c_proj.weight[5]
            elif size and kind == "key scale":
                attention.c_attn.weight[:, 128 + 5] *= size
                attention.c_attn.weight[:, 5] /= size
            elif size:
                attention.c_attn.weight[:, 256 + 5] *= size
                attention.c_proj.weight[5] /= size
    return model


def logits(model, press=None, backend=None, **options):
    bench = Bench(model, backend=backend)
    [plan] = bench.plans(CONTEXT, [press], **options)
    [answer] = bench.run([Request(plan, bench.question("Who?"), given_answer=ANSWER)])
    return answer.logits


@pytest.mark.parametrize("kind", ["key bias", "value bias", "key scale", "value scale"])
@pytest.mark.parametrize("options", [{}, {"chunk_size": 40}, {"in_16_bits": True}])
def test_four_bits_lose_about_as_much_with_an_outlier_as_without(kind, options):
    plain, press = with_outlier(kind, 0), p.StreamingLLMPress(0.2)
    exact = logits(plain, press, **options)
    usual, found = (
        (logits(x, press, bits=4, **options) - exact).abs().mean()
        for x in (plain, with_outlier(kind, 128))
    )
    assert found < 2 * usual


@pytest.mark.parametrize("kind", ["key bias", "value scale"])
def test_the_kernel_reads_balanced_entries_as_they_decode(kind, tmp_path):
    model = with_outlier(kind, 64)
    bench = Bench(model)
    [context] = bench.compress(CONTEXT, [p.AdaKVPress(p.KeyDiffPress(0.5))], bits=4)
    assert any(x.tables for own in context.stack.all_segments() for x in own.codings.values())
    kvcomp.CompressedContext(context).save(tmp_path / "context")
    loaded = kvcomp.CompressedContext.load(tmp_path / "context")._context
    ours, decoded = (
        x.run([Request(own, x.question("Who?"), given_answer=ANSWER)])[0].logits
        for x, own in ((bench, context), (Bench(model, backend="eager"), loaded))
    )
    assert_equal_logits(ours, decoded)


@pytest.mark.parametrize("at_once", [1, 128])
def test_a_bias_that_rope_turns_gets_new_tables_now_and_then(at_once):
    total = 40 + 8 * 128 // (4 if at_once == 1 else 1)
    keys, values = torch.randn(2, 2, total, 64, generator=torch.Generator().manual_seed(0))
    angles = torch.linspace(0, 1, total)
    keys[:, :, 31] += 200 * angles.cos()
    keys[:, :, 63] += 200 * angles.sin()
    positions, stack, start = torch.arange(total).expand(2, -1), SegmentStack({}), 0
    for stop in range(40, total + 1, at_once):
        new = Layers.of(
            {0: (Segment.pack(*(x[:, start:stop] for x in (keys, values, positions))),)}
        )
        stack, start = SegmentStack(Layers([*stack.layers.slabs, *new.slabs])).copied_out(4), stop
    errors = (unpack(stack.segments(0)).keys - keys)[..., :31]
    assert errors.std() < 0.4  # with no bias it is 0.09, and with no tables over 3
    assert 1 < len(stack.segments(0)) < 10
    assert not any(x.codings["values"].tables for x in stack.all_segments())


@pytest.mark.parametrize(
    ("press", "options"),
    [
        (p.KIVIPress(8, 8, 8), {}),
        (p.KIVIPress(8, 8, 8), {"chunk_size": 40}),
        (None, {"in_16_bits": True}),
        (None, {"in_16_bits": True, "bits": 8}),
    ],
)
def test_numbers_beyond_float16_are_stored_in_16_bits(press, options, caplog):
    model = with_outlier("value scale", 2.0**17)
    found = logits(model, press, **options)
    assert found.isfinite().all()
    if press is None:  # KIVI's groups of values have no balance
        assert (found - logits(model)).abs().mean() < 0.05 * found.std()


def test_a_codec_falls_back_to_bfloat16_only_where_it_must():
    vectors, positions = torch.tensor([[[1.0, 7e4]]]), torch.zeros(1, 1)
    assert kvcomp.HalfCodec().encode(vectors / 2, positions).codes.dtype == torch.float16
    for codec in (kvcomp.HalfCodec(), kvcomp.MinMaxCodec(8)):
        decoded = codec.decode(codec.encode(vectors, positions), positions, 2)
        torch.testing.assert_close(decoded.float(), vectors, rtol=2**-8, atol=0)
