"""Gradients through the entries that a press keeps unchanged equal the masked stock model's."""

import copy

import pytest
import torch
import transformers

import kvcomp
import presses as p
from tests.gradients.support import (
    CONTEXT,
    IDS,
    Step,
    assert_equal_gradients,
    gradient,
    masked_logits,
    run,
)
from tests.support.runs import CACHE, ask, generate, headwise, kept_sets, left_pad
from tests.support.tiny import random_ids, tiny_model


def check(model, press, backend=None, cache=None):
    logits, evictions, _ = run(model, press, backend, cache)
    assert any(len(head) < seen for seen, kept in evictions for x in kept.values() for head in x)
    expected = gradient(masked_logits(model, evictions), model.parameters())
    assert_equal_gradients(gradient(logits, model.parameters()), expected)


@pytest.mark.parametrize(
    "family, backend",
    [
        ("llama", "eager"),
        ("llama", "sdpa"),
        ("llama", None),
        ("gemma2", "sdpa"),  # windows and a cap
        ("gpt_oss", "eager"),  # sinks
        ("qwen3_5_text", None),  # recurrent layers
        ("gemma4_text", None),  # shared KV
        ("llama4_text", None),  # chunks
        ("deepseek_v3", None),  # latents
    ],
)
def test_over_several_calls(family, backend):
    check(tiny_model(family), headwise(), backend)


def test_in_a_static_cache():
    model = tiny_model()
    check(model, headwise(), "sdpa", transformers.StaticCache(model.config, max_cache_len=40))


@pytest.mark.parametrize(
    "press",
    [
        p.H2OPress(budget=12, compression_interval=2),
        p.DecodingPress(p.AdaKVPress(p.SnapKVPress(window_size=3)), 2, 12),
        p.CAKEPress(window_size=4, cascading=True, compression_ratio=0.5),
        p.KVgradPress(0.5),
        p.ComposedPress([headwise(0.3), p.SnapKVPress(0.3, window_size=4)]),
    ],
    ids=lambda press: type(press).__name__,
)
def test_after_decoding_presses_finish_and_wrappers(press):
    check(tiny_model(), press)


def test_after_a_replay_over_recurrent_layers():
    check(tiny_model("qwen3_5_text"), p.KVgradPress(0.5))


def test_in_a_padded_batch():
    model, cache = tiny_model(), transformers.DynamicCache()
    rows = [IDS[0], random_ids(20, seed=3)]
    ids, mask = left_pad(rows)
    with headwise()(model, backend="sdpa"):
        model(ids[:, :-7], attention_mask=mask[:, :-7], **{CACHE: cache})
    with kvcomp.attach(model, backend="sdpa"):
        logits = model(ids[:, -7:], attention_mask=mask, **{CACHE: cache}).logits
    expected = [
        masked_logits(model, [(len(x) - 7, kept_sets(model, cache, row))], x, len(x) - 7)
        for row, x in enumerate(rows)
    ]
    assert_equal_gradients(
        gradient(logits.flatten(0, 1), model.parameters()),
        gradient(torch.cat(expected), model.parameters()),
    )


class ChoosingLate(p.KnormPress):
    def compress(self, layer):
        return layer

    @torch.no_grad()
    def finish(self, context):
        for index, layer in context.layers.items():
            context.layers[index] = super().compress(layer)


class HookWithoutGradients(p.KnormPress):
    @torch.no_grad()
    def forward_hook(self, *arguments):
        return super().forward_hook(*arguments)


def two_choices(layer):
    return p.KnormPress(0.6).compress(headwise(0.3).compress(layer))


@pytest.mark.parametrize(
    "press",
    [
        Step(torch.no_grad()(two_choices)),
        Step(torch.inference_mode()(two_choices)),
        ChoosingLate(0.5),
        HookWithoutGradients(0.5),
    ],
    ids=["no_grad", "inference_mode", "finish", "hook"],
)
def test_a_press_that_chooses_without_gradients_cuts_nothing(press):
    check(tiny_model(), press)


def by_numpy(layer):
    return layer.keep(torch.from_numpy(layer.keys.numpy()[..., 0] > 0))


class NumpyInFinish(Step):
    def finish(self, context):
        context.layers.update({i: by_numpy(layer) for i, layer in context.layers.items()})


@pytest.mark.parametrize("press", [Step(by_numpy), NumpyInFinish(lambda layer: layer)])
def test_code_that_autograd_refuses_runs_without_it_and_says_so(press):
    with pytest.warns(UserWarning, match="cannot run with gradients on.*numpy"):
        check(tiny_model(), press)


def test_a_deep_copy_of_the_cache_keeps_the_graph_and_goes_its_own_way():
    model, cache = tiny_model(), transformers.DynamicCache()
    with p.PrefillDecodingPress(headwise(), p.RKVPress(20, 4))(model):
        model(IDS[:, :CONTEXT], **{CACHE: cache})
        first = model(IDS[:, CONTEXT:-3], **{CACHE: cache}).logits[0]
    twin = copy.deepcopy(cache)
    with kvcomp.attach(model):
        generate(model, cache, random_ids(1, 1), attention_mask=torch.ones(1, CONTEXT + 5))
        logits = torch.cat([first, model(IDS[:, -3:], **{CACHE: twin}).logits[0]])
    expected = masked_logits(model, [(CONTEXT, kept_sets(model, twin))])
    assert_equal_gradients(*(gradient(x, model.parameters()) for x in (logits, expected)))


def test_a_cache_that_a_call_without_gradients_has_cut_refuses_a_backward_pass():
    model = tiny_model()
    cache = run(model, headwise())[2]
    ask(model, cache, IDS[:, :3])
    with kvcomp.attach(model):
        logits = model(IDS[:, :3], **{CACHE: cache}).logits[0]
    assert torch.autograd.grad(logits.sum(), model.lm_head.weight, retain_graph=True)[0].any()
    with pytest.raises(kvcomp.UnsupportedError, match=r"would be incomplete.*deepcopy"):
        gradient(logits, model.parameters())


def test_a_failed_call_leaves_recurrent_states_their_graph():
    model = tiny_model("qwen3_5_text")
    cache = transformers.DynamicCache(config=model.config)
    with headwise()(model):
        model(IDS[:, :CONTEXT], **{CACHE: cache})
        failing = model.model.norm.register_forward_hook(lambda *_: 1 / 0)
        with failing, pytest.raises(ZeroDivisionError):
            ask(model, cache, IDS[:, :3])
        logits = model(IDS[:, CONTEXT:], **{CACHE: cache}).logits[0]
    expected = masked_logits(model, [(CONTEXT, kept_sets(model, cache))])
    assert_equal_gradients(*(gradient(x, model.parameters()) for x in (logits, expected)))
    assert not any("update_recurrent_state" in vars(layer) for layer in cache.layers)


def test_a_call_without_gradients_leaves_no_stale_graph_in_a_recurrent_state():
    model = tiny_model("qwen3_5_text")
    cache = run(model, headwise())[2]
    assert cache.layers[0].recurrent_states[0].requires_grad
    ask(model, cache, IDS[:, :3])
    assert not cache.layers[0].recurrent_states[0].requires_grad
    assert not cache.layers[0].conv_states[0].requires_grad
