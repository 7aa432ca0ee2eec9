"""A press has the model read and write after its context, and gets what the stock model would."""

import gc
import weakref
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import pytest
import torch
import transformers

import kvcomp
from kvcomp.engine import callers, finishing, memory
from kvcomp.model.parts import ModelParts
from presses import ComposedPress, KnormPress
from tests.support.engine import Bench, shapes_fed
from tests.support.reference import (
    assert_equal_logits,
    reference_greedy,
    reference_logits,
    reference_logits_over,
)
from tests.support.tiny import VOCABULARY, random_ids, tiny_model, tiny_tokenizer

CONTEXT = random_ids(30)
PASSES = [random_ids(length, seed=length) for length in (7, 1, 16, 9)]
TOKENIZER = tiny_tokenizer()
TEXT = "The quick brown fox jumps over the lazy dog."


def families(*slow):
    return ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in slow)]


@dataclass
class Study(kvcomp.Press):
    """It runs any function in `finish`."""

    work: Any = None
    edits = in_bulk = True

    def compress(self, layer):
        return layer

    def finish(self, context):
        self.work(context)


def studied(model, work, mode=torch.no_grad, before=None):
    """What `work(context)` returns, and the cache."""
    results, cache = [], transformers.DynamicCache(config=model.config)
    press = Study(lambda context: results.append(work(context)))
    with (ComposedPress([before, press]) if before else press)(model, tokenizer=TOKENIZER), mode():
        model(CONTEXT[None], cache=cache)
    return results[-1], cache


def by_layer(views):
    """Views in bulk, as the reference takes them."""
    layers = {}
    for view in views.values():
        tensors = {x: getattr(view, x) for x in ("keys", "values", "positions", "bias")}
        for number, index in enumerate(view.indices):
            own = {name: x.chunk(len(view.indices))[number] for name, x in tensors.items()}
            layers[index] = type("Layer", (), own)
    return layers


def evictions(views):
    kept = {i: [x[x >= 0].tolist() for x in y.positions] for i, y in by_layer(views).items()}
    return [(len(CONTEXT), kept)]


def ragged(context):
    generator = torch.Generator().manual_seed(0)
    return {
        index: layer.keep(torch.rand(layer.positions.shape, generator=generator) < 0.5)
        for index, layer in context.layers.items()
    }


def stock_logits(model, kept, last):
    return torch.cat(
        [
            reference_logits(model, torch.cat([CONTEXT, ids]), kept)[len(CONTEXT) + len(ids) - n :]
            for ids, n in zip(PASSES, last, strict=True)
        ]
    )


@pytest.mark.parametrize("family", families("gemma2", "gpt_oss", "deepseek_v2", "qwen3_5_text"))
def test_logits_are_the_stock_models_on_the_cache_and_on_views(family):
    model, last = tiny_model(family), [3, 1, 16, 0]

    def work(context):
        views = ragged(context)
        return views, context.logits(PASSES, last), context.logits(PASSES, last, views)

    (views, on_cache, on_views), _ = studied(model, work)
    assert_equal_logits(on_cache, stock_logits(model, (), last))
    assert_equal_logits(on_views, stock_logits(model, evictions(views), last))


@pytest.mark.parametrize("family", families("gemma2", "gpt_oss", "deepseek_v2"))
def test_queries_give_the_attention_of_each_pass_replayed_alone(family):
    def work(context):
        found, start = context.queries(PASSES), 0
        assert list(found) == list(context.layers)
        for ids in PASSES:
            own = slice(start, start := start + len(ids))
            context.replay(ids, lambda x, own=own: compare(context.layers, found, own, x))
        return start

    def compare(layers, found, own, replayed):
        layer, (queries, oldest, log_sums, outputs) = layers[replayed.index], found[replayed.index]
        torch.testing.assert_close(queries[:, :, own], replayed.queries, atol=1e-4, rtol=0)
        logits = layer.logits(queries[:, :, own], layer.keys)
        logits.masked_fill_(layer.positions[:, None, None] < oldest[own, None], -torch.inf)
        weights = torch.cat([logits, log_sums[:, :, own]], dim=3).softmax(3)
        joined = weights[..., :-1] @ layer.values[:, None] + weights[..., -1:] * outputs[:, :, own]
        expected = torch.cat(list(replayed.attention_weights()), 2) @ replayed.values[:, None]
        torch.testing.assert_close(joined, expected, atol=1e-4, rtol=0)

    assert studied(tiny_model(family), work)[0] == 33


@pytest.mark.parametrize("family", families("qwen3_5_text"))
def test_greedy_continuations_are_the_stock_models_on_what_an_earlier_press_kept(family):
    model = tiny_model(family)

    def work(context):
        return evictions(context.layers), context.generate(PASSES[:2], 3)

    (kept, written), _ = studied(model, work, before=KnormPress(0.5))
    expected = [reference_greedy(model, torch.cat([CONTEXT, x]), kept, 3) for x in PASSES[:2]]
    assert [x.tolist() for x in written] == expected

    model.generation_config.eos_token_id = end = expected[0][1]
    (_, written), _ = studied(model, work, before=KnormPress(0.5))
    assert written[0].tolist() == expected[0][: expected[0].index(end)]


@pytest.mark.slow
def test_each_prompt_samples_from_its_own_stream_whatever_the_batch(monkeypatch):
    def work(context):
        def write(prompts, seed, temperature=1.0):
            return [
                x.tolist() for x in context.generate(prompts, 4, temperature=temperature, seed=seed)
            ]

        state, prompts = torch.get_rng_state(), [PASSES[0], PASSES[0], PASSES[2]]
        together = write(prompts, 1)
        assert together[0] != together[1] and together != write(prompts, 2)
        assert write(prompts, 1, temperature=1e-4) == write(prompts, 2, temperature=0) != together
        monkeypatch.setattr(callers, "MOST_ROWS", 1)
        assert write(prompts[:2], 1) == together[:2]
        return torch.equal(state, torch.get_rng_state())

    assert studied(tiny_model(), work)[0]


def gradients(context, logits_over):
    """Of a loss over ragged and coded views, for the keys, the values and the bias."""
    views, leaves = ragged(context), []
    with context.training():
        for index, view in views.items():
            bias = torch.linspace(-1, 1, view.positions.numel()).view_as(view.positions)
            own = [x.clone().requires_grad_() for x in (view.keys, view.values, bias)]
            views[index] = view.edit(*own).encode(values=kvcomp.MinMaxCodec(4))
            leaves += own
        logits_over(views).log_softmax(1)[:, 9].sum().backward()
    context.layers.update(views)
    return [x.grad for x in leaves]


@pytest.mark.parametrize("family", families("gemma2", "gpt_oss"))
def test_gradients_are_those_of_plain_autograd(family, monkeypatch):
    model, twin = tiny_model(family), tiny_model(family)

    def plain(views):
        reference = reference_logits_over.__wrapped__  # with gradients
        return torch.cat([reference(twin, by_layer(views), len(CONTEXT), x) for x in PASSES])

    def work(context):
        layers, found = dict(context.layers), []
        for logits_over in (plain, lambda views: context.logits(PASSES, layers=views)):
            context.layers.update(layers)
            found.append(gradients(context, logits_over))
        return found

    if family == "gpt_oss":
        monkeypatch.setattr("kvcomp.engine.passes._MOST_ENTRIES_TO_SAVE", 0)
    (expected, actual), _ = studied(model, work)
    assert all(x.any() for x in expected)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_training_is_alike_in_every_mode_and_leaves_no_graph():
    model, leaves, found = tiny_model(), [], []

    def work(context):
        def logits_over(views):
            leaves.extend(weakref.ref(x.keys) for x in views.values())
            return context.logits(PASSES[:1], layers=views)

        return gradients(context, logits_over)

    for mode in (torch.no_grad, torch.inference_mode, nullcontext):
        gc.disable()
        try:
            own, cache = studied(model, work, mode)
            assert leaves and not any(x() is not None for x in leaves)
        finally:
            gc.enable()
        assert all(x.grad is None and x.requires_grad for x in model.parameters())
        found.append(own)
    torch.testing.assert_close(found[1:], found[:1] * 2, atol=0, rtol=0)
    with kvcomp.attach(model), pytest.raises(kvcomp.UnsupportedError, match="incomplete: Study"):
        model(PASSES[0][None], cache=cache).logits.sum().backward()


@pytest.mark.parametrize("room, calls", [(0.25, 1 + 4), (0, 1 + 3 * 4)])
def test_cells_share_their_passes_and_cannot_change_each_others(monkeypatch, room, calls):
    monkeypatch.setattr(finishing, "_LOG_SHARE", room)
    model, found = tiny_model(), []

    def work(context):
        [queries] = context.queries(PASSES).values()
        tensors = [*context.generate(PASSES, 2), *queries, context.logits(PASSES, 1)]
        found.append([x.clone() for x in tensors])
        for tensor in tensors:
            tensor.zero_()

    bench, fed = Bench(model), shapes_fed(model)
    bench.compress(TEXT, [Study(work) for _ in range(3)])
    torch.testing.assert_close(found[1:], found[:1] * 2, atol=0, rtol=0)
    assert len(fed) == calls
    assert fed[1] == (1, sum(map(len, PASSES)))  # end to end, with no padding


def test_a_cell_that_has_evicted_shares_no_pass():
    found = []
    press = Study(lambda context: found.append(context.logits(PASSES, 1)))
    bench, evicting = Bench(tiny_model()), ComposedPress([KnormPress(0.5), press])
    bench.compress(TEXT, [press, evicting])
    bench.compress(TEXT, [evicting])
    assert torch.equal(found[1], found[2]) and not torch.allclose(found[0], found[1])


def test_bad_input_is_named():
    def work(context):
        narrow = {i: replace(x, keys=x.keys[:1]) for i, x in context.layers.items()}
        cases = {
            "number 1 is torch.int64 of shape .0.": lambda: context.queries([CONTEXT, CONTEXT[:0]]),
            "takes a list of tensors": lambda: context.logits(CONTEXT),
            "at least one pass": lambda: context.queries([]),
            f"token id {VOCABULARY}": lambda: context.generate([torch.tensor([VOCABULARY])], 1),
            "token id -1": lambda: context.logits([torch.tensor([3, -1])]),
            "temperature must be": lambda: context.generate(PASSES, 1, temperature=-1),
            "2 for pass 1, which has 1": lambda: context.logits(PASSES, 2),
            "1 numbers, for 4 passes": lambda: context.logits(PASSES, [1]),
            "the keys of context.layers": lambda: context.logits(PASSES, layers={}),
            "must have all 4 heads": lambda: context.logits(PASSES, layers=narrow),
            "reaches 60 tokens; the model has 50": lambda: context.queries([CONTEXT]),
            "reaches 51 tokens": lambda: context.generate(PASSES, 5),
        }
        for message, case in cases.items():
            with pytest.raises(ValueError, match=message):
                case()

    studied(tiny_model("gpt2", max_position_embeddings=50), work)


def test_passes_are_refused_while_decoding():
    class WhileDecoding(kvcomp.Press):
        decodes = True

        def compress(self, layer):
            return layer

        while_decoding = compress

        def due(self, progress):
            return True

        def finish_decoding(self, context):
            context.logits(PASSES)

    model = tiny_model()
    with pytest.raises(kvcomp.UnsupportedError, match="not while decoding"), WhileDecoding()(model):
        model.generate(CONTEXT[None], max_new_tokens=3)


def test_prompts_share_a_batch_when_less_memory_is_free_than_the_context_takes(monkeypatch):
    model, calls, ids = tiny_model(), [], random_ids(1, 200)
    free = ids.numel() * memory.bytes_per_token(ModelParts.of(model)) - 1

    def work(context):
        monkeypatch.setattr(memory, "usable_bytes", lambda parts: free)
        model.lm_head.register_forward_hook(lambda *_: calls.append(1))
        context.generate([ids[0, :2], ids[0, 2:4]], 1)
        assert len(calls) == 1

    with Study(work)(model, tokenizer=TOKENIZER), torch.no_grad():
        model(ids)
    assert calls
