"""What is particular to shared KV, chunked and latent attention. See also test_families.py."""

import peft
import pytest
import torch
from transformers import DynamicCache

import kvcomp
import presses as p
from kvcomp.attention.cpu import ragged as cpu_ragged
from kvcomp.engine.request import Request
from tests.support.engine import Bench
from tests.support.reference import assert_equal_logits, reference_logits
from tests.support.runs import (
    ask,
    check_against_reference,
    compress,
    feed,
    headwise,
    kept_sets,
    left_pad,
)
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline

IDS = random_ids(1, 48)
KINDS = ["gemma4_text", "llama4_text", "deepseek_v3"]


def stock_cache(model, ids):
    cache = DynamicCache(config=model.config)
    feed(model, cache, ids)
    return cache


def stock_numbers(cache):
    held = (getattr(x, side, None) for x in cache.layers for side in ("keys", "values"))
    return sum(tensor.numel() for tensor in held if tensor is not None)


@pytest.mark.parametrize("family", ["gemma4_text", "deepseek_v3"])
def test_a_whole_context_takes_the_bytes_of_the_models_own_cache(family):
    pipe = tiny_pipeline(tiny_model(family))
    context = pipe.compress("Some text to read.")
    masks = [context.kept_mask(layer) for layer in context.layers]
    positions_and_offsets = sum(2 * int(x.sum()) + 4 * (len(x) + 1) for x in masks)
    stock = stock_cache(pipe.model, random_ids(1, context.num_tokens))
    assert context.cache_bytes - positions_and_offsets == 4 * stock_numbers(stock)


@pytest.mark.parametrize("family", [*KINDS, "gemma3n_text", "deepseek_v2"])
def test_the_cpu_kernel_equals_the_reference(family, monkeypatch):
    calls, attend = [], cpu_ragged.attend
    monkeypatch.setattr(cpu_ragged, "attend", lambda inputs: calls.append(1) or attend(inputs))
    model = tiny_model(family, "sdpa")
    check_against_reference(model, headwise(), IDS, 40)
    assert len(calls) == 4 * model.config.num_hidden_layers


@pytest.mark.parametrize("family", KINDS)
def test_a_padded_plain_cache_under_attach_equals_the_stock_model(family):
    model, (ids, mask) = tiny_model(family), left_pad([random_ids(40), random_ids(33, seed=1)])
    ours = ask(model, DynamicCache(config=model.config), ids, attention_mask=mask, logits_to_keep=9)
    assert_equal_logits(ours, feed(model, None, ids, attention_mask=mask)[:, -9:])


@pytest.mark.parametrize("family", [*KINDS, "gemma3n_text", "deepseek_v2"])
def test_rotated_keys_are_those_that_the_model_makes_at_the_new_positions(family):
    class Turning(kvcomp.Press):
        def compress(self, layer):
            old, zero = layer.positions + layer.next_position_id - 48, layer.positions * 0
            seen[layer.index] = layer.keys, layer.rotated_keys(old, old + 9)
            torch.testing.assert_close(layer.rotated_keys(old, zero), layer.keys_before_rope)
            assert layer.queries_before_rope.shape == layer.queries.shape
            torch.testing.assert_close(
                layer.queries_before_rope.norm(dim=3), layer.queries.norm(dim=3)
            )
            return layer

    model, seen = tiny_model(family), {}
    compress(model, Turning(), IDS)
    turned = seen[0][1]
    compress(model, Turning(), IDS, position_ids=torch.arange(9, 57)[None])
    torch.testing.assert_close(turned, seen[0][0], atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
def test_check_press_works_on_such_a_model(family):
    press = p.KeyRerotationPress(p.SnapKVPress(0.5, window_size=4))
    kvcomp.check_press(press, model=tiny_model(family))
    kvcomp.check_press(headwise(0.5), model=tiny_model(family))


@pytest.mark.parametrize("family", ["gemma3n_text", "deepseek_v3"])
def test_presses_with_fitted_weights_are_refused_before_any_download(family):
    with pytest.raises(kvcomp.UnsupportedError, match=r"shared KV|latent attention"):
        compress(tiny_model(family), p.QFilterPress(0.5), IDS)


@pytest.mark.parametrize("family", ["gemma3n_text", "llama4_text"])
def test_a_prefill_builds_no_logits_but_one_tokens(family):
    pipe, counts = tiny_pipeline(tiny_model(family)), []
    pipe.model.lm_head.register_forward_hook(lambda _, x, __: counts.append(x[0].shape[1]))
    pipe.compress("Some text to read.", press=headwise())
    assert sum(counts) <= 1


# Shared KV.


def test_a_replay_gives_the_model_its_ids_and_embeddings_are_refused():
    class Replaying(kvcomp.Press):
        def compress(self, layer):
            return layer

        def finish(self, context):
            context.replay(IDS[0, 40:], lambda x: keys.update({x.index: x.keys[:, -8:]}))

    model, keys = tiny_model("gemma3n_text"), {}
    compress(model, Replaying(), IDS[:, :40])
    expected = stock_cache(model, IDS).layers[1].keys[0, :, -8:]
    torch.testing.assert_close(keys[1], expected, atol=1e-4, rtol=0)
    with pytest.raises(kvcomp.UnsupportedError, match="embeddings have no ids"):
        tiny_pipeline(model).compress(torch.ones(5, 64))


def test_only_layers_with_a_cache_take_a_ratio():
    model, ratios = tiny_model("gemma4_text"), [0.9, 0.5]
    cache = compress(model, p.PerLayerCompressionPress(p.KnormPress(), ratios), IDS)
    assert [len(heads[0]) for heads in kept_sets(model, cache).values()] == [4, 24, 4, 24, 24]
    with pytest.raises(ValueError, match="2 layers with a cache of their own"):
        compress(model, p.PerLayerCompressionPress(p.KnormPress(), [0.5] * 5), IDS)


def test_layers_that_share_kv_hold_nothing_and_keep_what_their_source_keeps():
    model = tiny_model("gemma4_text")
    kept = kept_sets(model, compress(model, headwise(), IDS))
    assert kept[2] == kept[0] and kept[3] == kept[4] == kept[1] != kept[0]
    assert tiny_pipeline(model).compress("Some text.").layers == [0, 1]


def test_a_press_cannot_change_what_later_readers_see_in_the_same_call():
    class Overwriting(kvcomp.Press):
        def compress(self, layer):
            layer.values.zero_()
            return layer.keep(layer.positions > 45)

    model = tiny_model("gemma4_text")
    with Overwriting()(model):
        logits = feed(model, None, IDS)
    assert_equal_logits(logits, feed(model, None, IDS))


@pytest.mark.parametrize("backend", [None, "eager"])
def test_readers_that_skip_all_but_the_last_tokens(backend):
    model = tiny_model("gemma4_text", "sdpa")
    cache = compress(model, headwise(), IDS[:, :30], backend=backend, logits_to_keep=1)
    expected = reference_logits(model, IDS, [(30, kept_sets(model, cache))])
    assert_equal_logits(ask(model, cache, IDS[:, 30:], backend, logits_to_keep=3)[0], expected[-3:])


def test_a_reader_of_another_layer_is_refused():
    model = tiny_model("gemma4_text", layer_types=["full_attention"] * 5)
    reader = model.model.layers[2].self_attn

    def misdirect(module, args, kwargs):
        shared = {k: (x.flip(2), y.flip(2)) for k, (x, y) in kwargs["shared_kv_states"].items()}
        return args, {**kwargs, "shared_kv_states": shared}

    reader.register_forward_pre_hook(misdirect, with_kwargs=True)
    with pytest.raises(kvcomp.UnsupportedError, match="keys and values of layer 1"):
        compress(model, headwise(), IDS)


# Chunks.


@pytest.mark.parametrize("length, in_chunk", [(43, range(22, 43)), (44, []), (45, [44])])
def test_a_chunked_layer_holds_only_the_chunk_of_the_next_token(length, in_chunk):
    model = tiny_model("llama4_text", "sdpa")
    cache = compress(model, p.KnormPress(budget=30), IDS[:, :length])
    kept = kept_sets(model, cache)
    assert kept[0] == [list(in_chunk)] * 2 and list(map(len, kept[1])) == [30, 30]
    expected = reference_logits(model, IDS, [(length, kept)])[length:]
    assert_equal_logits(ask(model, cache, IDS[:, length:])[0], expected)


def test_under_re_rotation_a_nope_layer_goes_by_the_new_positions():
    model = tiny_model("llama4_text", "sdpa", num_hidden_layers=1, no_rope_layers=[0])
    press = p.KeyRerotationPress(p.StreamingLLMPress(budget=10))
    kept = torch.cat([IDS[:, :4], IDS[:, 34:]], dim=1)
    expected = feed(model, None, kept)[:, 10:]
    assert_equal_logits(ask(model, compress(model, press, IDS[:, :40]), IDS[:, 40:]), expected)

    bench = Bench(model)
    [plan], question = bench.plans("Some text to read. " * 2, [press]), bench.question("Why?")
    [answer] = bench.run([Request(plan, question, given_answer=[9])])
    context = plan.prompt.tokens.ids
    kept = torch.cat([context[:4], context[-6:], question.ids])[None]
    assert_equal_logits(answer.logits[0], feed(model, None, kept)[0, -1])


def test_a_press_that_chooses_chunks_can_be_left_with_no_token():
    model, press = tiny_model("llama4_text"), p.EntropyGatedChunkKVPress(p.KeyDiffPress(0.5))
    assert kept_sets(model, compress(model, press, IDS[:, :44]))[0] == [[], []]


# Latents.


def test_a_hook_on_the_layer_that_expands_latents_is_honoured():
    model = tiny_model("deepseek_v3")
    model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda _, __, x: 1.08 * x)
    check_against_reference(model, headwise(), IDS, 40)


@pytest.mark.parametrize(
    "settings, inputs, cause",
    [
        ({"lora_bias": True}, {}, "has a bias"),
        ({"lora_dropout": 0.5}, {}, "has dropout"),
        ({}, {"adapter_names": ["default", "__base__"]}, "differs by row"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_that_is_no_matrix_is_refused_on_that_layer(settings, inputs, cause):
    config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=True, **settings)
    model = peft.get_peft_model(tiny_model("deepseek_v3"), config).train("lora_dropout" in settings)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.03)
    with pytest.raises(kvcomp.UnsupportedError, match=cause):
        compress(model, headwise(), IDS.expand(2, -1), **inputs)


def test_latents_are_read_back_and_cropped_as_transformers_holds_them():
    model = tiny_model("deepseek_v3")
    ours, stock = (
        compress(model, p.StreamingLLMPress(budget=14), IDS[:, :40]),
        stock_cache(model, IDS[:, :40]),
    )
    kept = [*range(4), *range(30, 40)]
    for own, layer in zip(ours.layers, stock.layers, strict=True):
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        torch.testing.assert_close(
            (own.keys, own.values), (layer.keys, layer.values), atol=1e-4, rtol=0
        )
    by_hand = ask(model, stock, IDS[:, 40:], attention_mask=torch.ones(1, 48))
    assert_equal_logits(by_hand, ask(model, ours, IDS[:, 40:]))


@pytest.mark.parametrize(
    "press",
    [p.ThinKPress(0.5), p.KIVIPress(), p.TurboQuantPress(), p.AttentionMatchingPress(0.5)],
    ids=lambda press: type(press).__name__,
)
def test_a_press_that_takes_keys_and_values_apart_is_refused_on_latents(press):
    with pytest.raises(
        kvcomp.UnsupportedError, match=f"{type(press).__name__} .* has latent attention"
    ):
        tiny_pipeline(tiny_model("deepseek_v3")).compress("Some text to read. " * 9, press=press)


def test_a_latent_layer_of_another_layout_is_refused():
    model = tiny_model("deepseek_v3")
    module = model.model.layers[1].self_attn
    expand = module.expand_kv
    module.expand_kv = lambda *latents: [x.flip(3) for x in expand(*latents)]
    with pytest.raises(kvcomp.UnsupportedError, match="not linear in the latents"):
        compress(model, headwise(), IDS)
