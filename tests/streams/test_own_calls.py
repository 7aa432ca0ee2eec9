"""Streams past the model's limit under `with press(model)`."""

import warnings

import pytest
import torch
import transformers

import kvcomp
import presses as p
from kvcomp import UnsupportedError
from tests.streams.dense import DenseStream
from tests.support.reference import assert_equal_logits
from tests.support.runs import compress, feed, generate, kept_sets, left_pad
from tests.support.tiny import random_ids, tiny_model

LIMIT = 24
IDS = random_ids(1, 60)
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": LIMIT // 2}


def short_model(family="llama", rope=None, **settings):
    settings |= {
        "max_position_embeddings": LIMIT,
        "rope_parameters": rope and {"rope_theta": 1e4, **rope},
    }
    return tiny_model(family, "sdpa", **settings)


def stream(inner=None, interval=1, size=12):
    return p.DecodingPress(p.KeyRerotationPress(inner or p.StreamingLLMPress()), interval, size)


@pytest.fixture(autouse=True)
def _no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.parametrize(
    "family, rope",
    [
        ("llama", YARN),
        ("llama", {"rope_type": "dynamic", "factor": 2.0}),
        ("phi3", None),
        ("cohere", None),
    ],
)
def test_one_layer_equals_a_fresh_run_on_the_kept_tokens(family, rope):
    """With one layer, a key depends on nothing but its token and its position."""
    model = short_model(family, rope, num_hidden_layers=1)
    with stream()(model):
        output = generate(
            model, None, IDS[:, :14], 24, return_dict_in_generate=True, output_logits=True
        )
    ids = output.sequences[:, :-1]
    kept = torch.cat([ids[:, :4], ids[:, -9:]], dim=1)
    assert_equal_logits(output.logits[-1], feed(model, None, kept)[:, -1])


@pytest.mark.parametrize(
    "press",
    [
        stream(),
        stream(p.AdaKVPress(p.SnapKVPress(window_size=3, kernel_size=1)), 2, 7),
        p.KeyRerotationPress(p.H2OPress(budget=9)),
        p.PrefillDecodingPress(p.KeyRerotationPress(p.KnormPress(0.5)), stream(p.KeyDiffPress())),
    ],
)
@pytest.mark.slow
def test_several_layers_equal_the_dense_stream(press):
    model, cache = short_model(), transformers.DynamicCache()
    dense = DenseStream(short_model())
    with press(model):
        for call in IDS.split([14, 1, 1, 6, 1, 5, 1, 1, 6, 1, 1, 1, 6, 6, 1, 8], dim=1):
            assert_equal_logits(feed(model, cache, call)[0], dense.feed(call[0]))
            dense.keep(kept_sets(model, cache))


def test_a_sliding_window_frees_the_sinks_and_equals_the_stock_model():
    model = short_model("mistral")
    cache, wide = transformers.DynamicCache(), tiny_model("mistral")
    with stream(size=16)(model):
        logits = torch.cat([feed(model, cache, call) for call in IDS.split(5, dim=1)], dim=1)
    assert_equal_logits(logits, feed(wide, None, IDS))


def test_generate_reads_a_padded_batch_in_chunks():
    model, rows = short_model(), [IDS[0, :40], IDS[0, 20:57]]
    ids, mask = left_pad(rows)
    with stream()(model):
        output = generate(model, None, ids, 3, attention_mask=mask, prefill_chunk_size=8)
    for row, first, new in zip(rows, (8, 5), output[:, 40:].tolist(), strict=True):
        dense = DenseStream(model)
        for call in [row[:first], *row[first:].split(8)]:
            logits = dense.feed(call)
            dense.keep_window(12)
        for token in new:
            assert token == logits[-1].argmax()
            logits = dense.feed([token])
            dense.keep_window(12)


def test_remembered_queries_move_with_the_keys():
    class Watching(p.StreamingLLMPress):
        def score(self, layer):
            seen.append((layer.queries[:, :, -4:], layer.keys))
            return super().score(layer)

    model, seen, cache = (
        short_model(rope=YARN, num_hidden_layers=1),
        [],
        transformers.DynamicCache(),
    )
    with stream(Watching())(model):
        for call in IDS[:, :20].split([14, 1, 1, 1, 1, 1, 1], dim=1):
            feed(model, cache, call)
    compress(model, Watching(0.5), torch.cat([IDS[:, :4], IDS[:, 11:20]], dim=1))
    torch.testing.assert_close(seen[-2], seen[-1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family, dtype", [("llama", torch.bfloat16), ("phi3", torch.float16)])
def test_rounding_does_not_add_up_in_16_bits(family, dtype):
    class Walking(kvcomp.Press):
        def compress(self, layer):
            exact = layer.rotated_keys(layer.positions, layer.positions + 150).float()
            for repeated in (False, True):
                turned = layer
                for step in range(150):
                    old = layer.positions + step
                    turned = turned.edit(keys=turned.rotated_keys(old, old + 1, repeated=repeated))
                errors.append(float((turned.keys.float() - exact).norm() / exact.norm()))
            return layer

    errors, eps = [], torch.finfo(dtype).eps
    compress(tiny_model(family, num_hidden_layers=1).to(dtype), Walking(), IDS)
    assert errors[1] < eps < errors[0] / 2


def test_a_stream_in_bfloat16_holds_the_keys_of_a_fresh_run():
    model, ids = tiny_model(num_hidden_layers=1).bfloat16(), random_ids(1, 130)
    cache = transformers.DynamicCache()
    with stream(size=64)(model):
        for call in ids.split([64] + [1] * 66, dim=1):
            feed(model, cache, call)
    fresh = transformers.DynamicCache()
    feed(model, fresh, torch.cat([ids[:, :4], ids[:, -60:]], dim=1))
    ours, theirs = cache.layers[0].keys.float(), fresh.layers[0].keys.float()
    assert (ours - theirs).norm() / theirs.norm() < torch.finfo(torch.bfloat16).eps
    assert ours[:, :, :4].equal(theirs[:, :, :4])


def test_the_cache_does_not_grow():
    model, cache, sizes = short_model(), transformers.DynamicCache(), []
    with stream()(model):
        for call in IDS.split(10, dim=1):
            feed(model, cache, call)
            sizes.append(kvcomp.cache_bytes(cache))
    assert len(set(sizes[1:])) == 1


def test_positions_that_do_pass_the_limit_are_refused():
    model = short_model(num_hidden_layers=1)
    with pytest.raises(ValueError, match="reaches 25 positions"), stream(size=24)(model):
        generate(model, None, IDS[:, :22], 5)


def test_the_newest_tokens_are_told_apart_after_sixteen_million():
    model = short_model(num_hidden_layers=1)
    cache = compress(model, stream(), IDS[:, :12])
    state = cache.layers[0].state
    state.start, state.counts = state.start + 2**26, state.counts + 2**26
    model.config.max_position_embeddings = 2**27
    with p.DecodingPress(p.StreamingLLMPress(n_sink=0), 1, 3)(model):
        feed(model, cache, IDS[:, :7])
    assert kvcomp.kept_positions(cache, 0)[0][0] == [2**26 + x for x in (16, 17, 18)]


def test_what_cannot_stream_is_refused():
    class Holder(kvcomp.Press):
        inner, decodes = stream(), True

    model = short_model()
    with pytest.raises(UnsupportedError, match="no `finish_decoding`"), Holder()(model):
        pass
    with pytest.raises(TypeError, match="step of its own"):
        p.KeyRerotationPress(stream())

    class Skipping(p.KnormPress):
        def finish(self, context):
            context.continue_at(16)

    cache = compress(model, Skipping(), IDS[:, :14])
    with pytest.raises(UnsupportedError, match="moved this context"), stream()(model):
        feed(model, cache, IDS[:, :1])
