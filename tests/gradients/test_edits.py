"""Gradients through edits, the bias and codecs, to the model and to a press's own parameters."""

from dataclasses import dataclass, field

import pytest
import torch
import transformers

import kvcomp
import presses as p
from kvcomp.integrations.adapter.cache import ragged_layers
from tests.gradients.support import (
    CONTEXT,
    IDS,
    TOKENIZER,
    Step,
    assert_equal_gradients,
    edited_logits,
    gradient,
    hidden,
    run,
)
from tests.support.runs import CACHE, headwise
from tests.support.tiny import tiny_model, tiny_pipeline


def parameter(*shape):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(1)) / 4).requires_grad_()


def check(model, press, edit, parameters, backend=None):
    logits, evictions, _ = run(model, press, backend)

    def evicting(index, keys, values):
        keys, values, bias = edit(index, keys, values)
        return keys, values, hidden(evictions, index) + bias

    expected, parameters = edited_logits(model, evicting), list(parameters)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert_equal_gradients(gradient(logits, parameters), gradient(expected, parameters))


@pytest.mark.parametrize("backend", ["eager", "sdpa", None])
def test_edits_and_a_bias_lead_to_the_model_and_to_the_press(backend):
    model, mix = tiny_model(), parameter(16, 16)

    def edit(index, keys, values):
        return keys + values @ mix, values + values.mean(1, keepdim=True), keys @ mix[0]

    press = Step(lambda x: headwise().compress(x.edit(*edit(x.index, x.keys, x.values))))
    check(model, press, edit, [mix, *model.parameters()], backend)


@pytest.mark.parametrize("backend", ["sdpa", None])
@pytest.mark.parametrize("column", ["keys", "values", "bias", "coded values"])
def test_no_kernel_drops_a_gradient_that_only_the_stored_entries_need(column, backend):
    """The model is frozen and only its last layer is edited, so no query needs a gradient."""
    model, shift = tiny_model().requires_grad_(False), parameter(2, CONTEXT, 16)

    def edit(index, keys, values):
        if index < 2:
            return keys, values, 0
        if column == "coded values":
            return keys, straight_through(kvcomp.MinMaxCodec(4), values + shift), 0
        if column == "bias":
            return keys, values, shift[..., 0]
        return (keys + shift, values, 0) if column == "keys" else (keys, values + shift, 0)

    def step(layer):
        if layer.index == 2 and column == "bias":
            layer = layer.edit(bias=shift[..., 0])
        elif layer.index == 2 and column == "coded values":
            layer = layer.edit(values=layer.values + shift).encode(values=kvcomp.MinMaxCodec(4))
        elif layer.index == 2:
            layer = layer.edit(**{column: getattr(layer, column) + shift})
        return headwise().compress(layer)

    check(model, Step(step), edit, [shift], backend)


@dataclass(eq=False)
class Gated(kvcomp.ScorerPress):
    """Its score of an entry also becomes that entry's bias."""

    weight: torch.Tensor = field(default_factory=lambda: parameter(16))

    def score(self, layer):
        layer.notes["gate"] = layer.values @ self.weight
        return layer.notes["gate"]

    def finish(self, context):
        for index, layer in context.layers.items():
            context.layers[index] = layer.edit(bias=layer.notes["gate"])


class GatedByToken(kvcomp.ScorerPress):
    per_token = True

    def score(self, layer):
        return layer.values[..., 0]

    def compress(self, layer):
        kept = super().compress(layer)
        return kept.edit(bias=self.scores(kept))


def test_a_learned_score_keeps_its_gradient_in_a_note():
    model, press = tiny_model(), Gated(0.5)
    parameters = [press.weight, *model.parameters()]
    check(model, press, lambda _, keys, values: (keys, values, values @ press.weight), parameters)


def test_a_stored_score_keeps_its_gradient():
    model = tiny_model()
    check(model, GatedByToken(0.5), lambda _, k, v: (k, v, v[..., 0]), model.parameters())


def test_attention_sums_have_the_gradient_of_their_tiles():
    def biased_by(received):
        return Step(lambda layer: layer.edit(bias=received(layer).mean(1)))

    model = tiny_model()
    ways = [lambda x: x.attention_sums(), lambda x: sum(y.sum(2) for y in x.attention_weights())]
    found = [gradient(run(model, biased_by(way))[0], model.parameters()) for way in ways]
    assert_equal_gradients(*found)


def test_the_queries_of_earlier_calls_keep_their_gradient():
    class Looking(Step):
        decodes, lookback = True, 8

        def due(self, progress):
            return progress.calls == 2

        def while_decoding(self, layer):
            seen.append(layer.hidden_states)
            return layer

    model, seen = tiny_model(), []
    run(model, Looking(lambda layer: layer))
    first = model.model.layers[0].input_layernorm(model.model.embed_tokens(IDS[0, CONTEXT:-2]))
    found = [
        torch.autograd.grad(x.sum(), model.model.embed_tokens.weight) for x in (seen[0], first)
    ]
    assert_equal_gradients(found[0][0], found[1][0])


class Summarising(kvcomp.Press):
    """Replaces the context by the entries of some learned embeddings that have read it."""

    def __init__(self, embeddings):
        self.embeddings = embeddings

    def compress(self, layer):
        return layer

    def finish(self, context):
        count, replayed = len(self.embeddings), {}
        context.replay(self.embeddings, lambda layer: replayed.update({layer.index: layer}))
        for index, layer in context.layers.items():
            entries = replayed[index].keys[:, -count:], replayed[index].values[:, -count:]
            context.layers[index] = layer.keep(layer.positions < 0).extend(*entries)
        context.continue_at(CONTEXT + count)


def test_a_replay_leads_to_its_embeddings_and_to_the_context():
    model, embeddings = tiny_model(), parameter(3, 64)
    logits = run(model, Summarising(embeddings))[0]

    context, question = model.model.embed_tokens(IDS[0]).split([CONTEXT, 7])
    visible = torch.ones(CONTEXT + 10, CONTEXT + 10, dtype=torch.bool).tril()
    visible[-7:, :CONTEXT] = False
    expected = model(
        inputs_embeds=torch.cat([context, embeddings, question])[None],
        attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None],
    ).logits[0, -7:]
    parameters = [embeddings, *model.parameters()]
    assert_equal_gradients(gradient(logits, parameters), gradient(expected, parameters))


# Codecs and fits.


def straight_through(codec, vectors):
    positions = torch.arange(CONTEXT).expand(2, -1)
    with torch.no_grad():
        change = codec.decode(codec.encode(vectors, positions), positions, 16) - vectors
    return vectors + change


def stored_change(cache, index, side, vectors):
    """What the cache holds in place of `[H, T, D]`, less those; zeros where it holds nothing."""
    with torch.no_grad():
        stored, change = ragged_layers(cache)[index].row(0), torch.zeros_like(vectors)
        heads, slots = ((stored.positions >= 0) & (stored.positions < CONTEXT)).nonzero().T
        places = heads, stored.positions[heads, slots]
        change[places] = getattr(stored, side)[heads, slots].float() - vectors[places]
    return change


def check_change_is_a_constant(press, cache=None):
    model = tiny_model()
    logits, evictions, cache = run(model, press, cache=cache, calls=[CONTEXT, 7])

    def edit(index, keys, values):
        stored, bias = ragged_layers(cache)[index].row(0), hidden(evictions, index)
        if stored.bias is not None:
            heads, slots = ((stored.positions >= 0) & (stored.positions < CONTEXT)).nonzero().T
            bias[heads, stored.positions[heads, slots]] = stored.bias[heads, slots].detach().float()
        sides = {"keys": keys, "values": values}
        return *(x + stored_change(cache, index, side, x) for side, x in sides.items()), bias

    expected = gradient(edited_logits(model, edit), model.parameters())
    assert_equal_gradients(gradient(logits, model.parameters()), expected)


@pytest.mark.parametrize(
    "press",
    [
        p.ComposedPress([headwise(), p.TurboQuantPress(3)]),
        p.ComposedPress([p.KIVIPress(2, 8, 10), p.KVzipPress(0.5)]),  # codes are selected again
        Step(lambda layer: layer.encode(kvcomp.HalfCodec(), where=layer.positions > 3)),
    ],
    ids=["rotated", "kivi", "half"],
)
def test_a_gradient_passes_straight_through_rounding(press):
    check_change_is_a_constant(press)


def test_a_gradient_passes_straight_through_a_caches_bits(monkeypatch):
    monkeypatch.setattr("kvcomp.model.caches.bits", lambda cache: 4)  # as of a QuantizedCache
    check_change_is_a_constant(headwise())


@pytest.mark.parametrize(
    "press",
    [p.AttentionMatchingPress(0.5), p.FitPress(headwise(), key_bits=4, questions=False)],
    ids=["matching", "fit"],
)
def test_a_backward_pass_through_a_fit_is_refused(press):
    check_only_the_head_has_a_gradient(press, "would be incomplete")


def check_only_the_head_has_a_gradient(press, message):
    model = tiny_model()
    logits = run(model, press, calls=[CONTEXT, 7])[0]
    with pytest.raises(kvcomp.UnsupportedError, match=message):
        logits.sum().backward(retain_graph=True)
    assert gradient(logits, [model.lm_head.weight]).norm() > 0


def by_numpy(tensor):
    return torch.from_numpy(0.5 * tensor.numpy())


def noted_by_numpy(layer):
    layer.notes["bias"] = by_numpy(layer.keys[..., 0])
    return layer


class BiasFromNotes(Step):
    def finish(self, context):
        context.layers.update({i: x.edit(bias=x.notes["bias"]) for i, x in context.layers.items()})


@pytest.mark.filterwarnings("ignore:.*cannot run with gradients")
@pytest.mark.parametrize(
    "press",
    [
        Step(lambda x: x.edit(values=by_numpy(x.values))),
        Step(lambda x: x.edit(keys=by_numpy(x.keys)).encode(kvcomp.MinMaxCodec(4))),
        Step(torch.no_grad()(lambda x: x.edit(bias=x.keys[..., 0]))),
        Step(torch.inference_mode()(lambda x: x.extend(x.keys[:, :2] / 2, x.values[:, :2] / 2))),
        BiasFromNotes(noted_by_numpy),
        Step(lambda x: x.edit(values=by_numpy(x.values.detach()))),
        Step(lambda x: x.edit(keys=torch.no_grad()(torch.tanh)(x.keys))),
    ],
    ids=["numpy", "coded", "no_grad", "extend", "note", "detached numpy", "helper"],
)
def test_what_a_press_computes_without_gradients_refuses_a_backward_pass(press):
    check_only_the_head_has_a_gradient(press, "would be incomplete: (Step|BiasFromNotes) stores")


def test_a_parameter_of_a_press_that_edits_without_gradients_is_not_left_out():
    press = Step(torch.no_grad()(lambda x: x.edit(bias=x.keys @ press.weight)))
    press.weight = parameter(16)
    logits = run(tiny_model().requires_grad_(False), press)[0]
    with pytest.raises(kvcomp.UnsupportedError, match="would be incomplete"):
        gradient(logits, [press.weight])


def test_a_press_that_writes_in_place_is_not_run_twice():
    def step(layer):
        with torch.no_grad():
            layer.values.mul_(2)
        return layer.keep(by_numpy(layer.keys)[..., 0] > 0)

    with pytest.raises(kvcomp.UnsupportedError, match="writes to the keys or values in place"):
        run(tiny_model(), Step(step))


def test_a_fitted_context_that_is_fed_without_gradients_is_a_constant():
    model, cache = tiny_model(), transformers.DynamicCache()
    with p.AttentionMatchingPress(0.5)(model, tokenizer=TOKENIZER):
        with torch.no_grad():
            model(IDS[:, :CONTEXT], **{CACHE: cache})
        logits = model(IDS[:, CONTEXT:], **{CACHE: cache}).logits[0]
    assert gradient(logits, model.model.parameters()).norm() > 0


@dataclass(frozen=True)
class LowRank(kvcomp.Codec):
    basis: torch.Tensor = field(default=None, compare=False)

    def encode(self, vectors, positions):
        return kvcomp.Encoded(vectors @ self.basis, tables={"basis": self.basis})

    def decode(self, encoded, positions, size):
        return encoded.codes @ encoded.tables["basis"].T


def test_a_codec_that_does_not_round_has_its_true_gradient():
    model, basis = tiny_model(), parameter(16, 6)
    press = Step(lambda layer: headwise().compress(layer.encode(values=LowRank(basis))))
    parameters = [basis, *model.parameters()]
    check(model, press, lambda _, keys, values: (keys, values @ basis @ basis.T, 0), parameters)


def test_a_parameter_inside_a_codec_that_rounds_is_refused_its_gradient():
    weight = parameter(2, 16)
    press = Step(lambda layer: layer.encode(kvcomp.RotatedCodec(4, balance=weight.exp())))
    with pytest.raises(kvcomp.UnsupportedError, match="the codec itself holds would get none"):
        gradient(run(tiny_model(), press)[0], [weight])
    check_change_is_a_constant(press)  # the model's own gradient does not need that part


def test_a_context_from_the_pipeline_is_a_constant_and_later_tokens_are_not():
    model, weight = tiny_model(), parameter(16)
    press = Step(lambda layer: headwise().compress(layer.edit(bias=layer.values @ weight)))
    context = tiny_pipeline(model, TOKENIZER).compress("The gate is red.", press=press)
    cache = context.to_cache(model)
    assert not any(x.row(0).bias.requires_grad for x in ragged_layers(cache).values())
    with kvcomp.attach(model):
        logits = model(IDS[:, :4], **{CACHE: cache}).logits[0]
    assert gradient(logits, [model.model.layers[0].self_attn.k_proj.weight]).norm() > 0


def test_flash_attention_refuses_a_gradient_that_only_stored_entries_need(monkeypatch):
    model, shift = tiny_model().requires_grad_(False).bfloat16(), parameter(16)
    cache = transformers.DynamicCache()
    with Step(lambda x: x.edit(values=x.values + shift) if x.index == 2 else x)(model):
        model(IDS, **{CACHE: cache})

    def zeros(queries, *args, **kwargs):
        return torch.zeros_like(queries), torch.zeros_like(queries[..., :1], dtype=torch.float32)

    monkeypatch.setattr("kvcomp.attention.gpu.flash._kernel", zeros)
    with kvcomp.attach(model, backend="flash_attention_2"):
        logits = model(IDS[:, :2], **{CACHE: cache}).logits[0]
    with pytest.raises(kvcomp.UnsupportedError, match="has no gradient"):
        gradient(logits, [shift])
