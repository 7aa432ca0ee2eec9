"""What calibration fits, against values from the stock model."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import kvcomp
import presses
from presses.calibration.methods import concave, removed_shares, streaming_effects
from tests.presses.learned.stock import insides
from tests.support.marks import slow_after
from tests.support.reference import eager_twin
from tests.support.runs import compress, model_state
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline, tiny_tokenizer

TEXTS = [
    "The quick brown fox jumps over the lazy dog, and then it sleeps in the sun.",
    "Pack my box with five dozen liquor jugs; 12 of them are for Zoe & Max!",
]
OPENING = "<|im_start|>user\n"
FIRST = 6  # the tokens of the opening
PRESSES = {
    "qfilter": (presses.QFilterPress(0.5), None),
    "stats": (presses.ExpectedAttentionStatsPress(0.5), None),
    "duo": (presses.DuoAttentionPress(0.5, sink_size=4, recent_size=8), None),
    "lukv": (presses.LUKVPress(compression_ratio=0.5), None),
    "linear": (presses.KVzapPress(0.5, "linear"), None),
    "mlp": (presses.KVzapPress(0.5), 2),
    "gates": (presses.FastKVzipPress(0.5), 2),
}


def encode(text):
    return tiny_tokenizer()(text, return_tensors="pt").input_ids


@pytest.fixture
def fit(pipe, tmp_path):
    def fit(press, data=TEXTS, **options):
        fitted = presses.calibrate(press, pipe, data, tmp_path / "w", overwrite=True, **options)
        return fitted, {name: x.clone() for name, x in load_file(tmp_path / "w").items()}

    return fit


def repeated(model, text):
    """By layer: the first copy's inputs, and the later queries' attention to it."""
    chat = f"{OPENING}{text}\n\nRepeat the previous context exactly.<|im_end|>\n"
    stop = FIRST + len(text)
    for layer in insides(model, encode(f"{chat}<|im_start|>assistant\n{text}")):
        attention = layer.attention[:, stop:, FIRST:stop]
        plus = attention * layer.outputs[:, None, FIRST:stop] / layer.x[stop:].norm(dim=1)[:, None]
        yield layer.x[FIRST:stop], *(x.amax(1).view(2, 2, -1).amax(1).T for x in (attention, plus))


def pooled(per_text):
    for layer in zip(*per_text, strict=True):
        yield [torch.cat(part) for part in zip(*layer, strict=True)]


def test_qfilter_points_away_from_the_main_direction(model, fit):
    filters = fit(presses.QFilterPress())[1]["q_filters"]
    layers = ([[x.q.transpose(0, 1)] for x in insides(model, encode(text))] for text in TEXTS)
    for index, [queries] in enumerate(pooled(layers)):
        mains = []
        for head in queries.double().numpy().swapaxes(0, 1):
            main = np.linalg.svd(head, full_matrices=False)[2][0]
            mains.append(main if (head @ main > 0).mean() > 0.5 else -main)
        expected = -np.array(mains).reshape(2, 2, 16).mean(1)
        np.testing.assert_allclose(filters[index], expected, atol=1e-4)


def test_statistics_pool_the_queries_after_the_sinks(model, fit):
    stored = fit(presses.ExpectedAttentionStatsPress(n_sink=3))[1]
    layers = ([[x.raw_q[:, 3:].transpose(0, 1)] for x in insides(model, encode(t))] for t in TEXTS)
    for index, [queries] in enumerate(pooled(layers)):
        np.testing.assert_allclose(stored["query_mean"][index], queries.mean(0), atol=1e-4)
        covariances = [np.cov(queries[:, head].numpy().T) for head in range(4)]
        np.testing.assert_allclose(stored["query_cov"][index], covariances, atol=1e-4)


def test_linear_kvzap_is_the_ridge_fit_to_repetition(model, fit):
    stored = fit(presses.KVzapPress(model_type="linear"))[1]
    for index, (x, _, plus) in enumerate(pooled(repeated(model, text) for text in TEXTS)):
        rows = np.block([[x.numpy(), np.ones((len(x), 1))], [np.eye(64), np.zeros((64, 1))]])
        solution = np.linalg.lstsq(rows, np.vstack([plus.log(), np.zeros((64, 2))]), rcond=None)[0]
        np.testing.assert_allclose(stored["output.weight"][index], solution[:-1].T, atol=1e-4)
        np.testing.assert_allclose(stored["output.bias"][index], solution[-1], atol=1e-4)


@pytest.mark.parametrize("name", ["mlp", "gates"])
def test_trained_predictors_explain_their_targets(model, fit, name):
    fitted, scores = fit(PRESSES[name][0], TEXTS[0], steps=80)[0], []

    class Spy(kvcomp.Press):
        def compress(self, layer):
            scores.append(fitted.scores(layer)[:, FIRST:].T)
            return layer

    compress(model, Spy(), encode(OPENING + TEXTS[0]))
    for predicted, (x, plain, plus) in zip(scores, repeated(model, TEXTS[0]), strict=True):
        target = plus.log() if name == "mlp" else plain
        same = (x[:, None] == x).all(2).float()  # in layer 0, equal tokens can only get their mean
        target = same @ target / same.sum(1, keepdim=True)
        assert (predicted - target).square().mean() < 0.1 * target.var(0).mean()


def test_concave_envelope():
    assert concave([5, 1, 3, 0, 0, 3, 0]) == [5, 2, 2, 1, 1, 1, 0]


def test_slots_go_where_they_add_most():
    gains = torch.rand(4, 5, generator=torch.Generator().manual_seed(0)).sort(descending=True)[0]
    shares = removed_shares({0: gains[:2], 1: gains[2:]}, protected=1)
    for percent in (10, 35, 50, 80):
        splits = [x for x in itertools.product(range(1, 6), repeat=4) if sum(x) == 20 - percent / 5]
        ideal = max(splits, key=lambda x: sum(gains[h, :n].sum() for h, n in enumerate(x)))
        kept = 5 * (1 - torch.cat([shares[0][percent - 1], shares[1][percent - 1]]))
        assert kept.tolist() == pytest.approx(ideal)


def test_a_lukv_table_meets_each_ratio_and_spares_the_heads_that_matter(model, fit):
    with torch.no_grad():
        model.model.layers[1].self_attn.o_proj.weight[:, :32] *= 1e-6  # KV head 0 adds nothing
    fitted, stored = fit(presses.LUKVPress(presses.KnormPress()))
    table = stored["removed"]
    torch.testing.assert_close(table.mean((1, 2)), torch.arange(1, 100) / 100, atol=2e-3, rtol=0)
    assert (table.diff(dim=0) >= 0).all()
    assert table[19, 1, 0] == pytest.approx(np.mean([1 - 5 / (FIRST + len(x)) for x in TEXTS]))
    with pytest.raises(ValueError, match=r"fitted for .*KnormPress"):
        presses.LUKVPress(weights=fitted.weights)


def test_streaming_effects_are_the_gates_derivatives(model):
    """The authors' gated model, built here from two masks, differentiated at gates of 1."""
    ids, probe, effects = random_ids(1, 50), torch.randn(3, 64), {}

    class Asking(kvcomp.Press):
        def compress(self, layer):
            return layer

        def finish(self, context):
            effects.update(streaming_effects(context, ids[0, 40:], probe, 4, 8))

    compress(model, Asking(), ids[:, :40])
    gated, gates, last = eager_twin(model), torch.zeros(3, 2, requires_grad=True), []

    def mix(module, args, kwargs, output):
        output = output[0]
        for head in range(2):
            mask = kwargs["attention_mask"].repeat(1, 4, 1, 1)
            mask[0, 2 * head : 2 * head + 2, 40:, 4:32] = -1e9
            streamed = module.forward(*args, **{**kwargs, "attention_mask": mask})[0]
            change = streamed - module.forward(*args, **kwargs)[0]
            output = output + gates[module.layer_idx, head] * change
        return output, None

    for block in gated.model.layers:
        block.self_attn.register_forward_hook(mix, with_kwargs=True)
    gated.model.norm.register_forward_pre_hook(lambda _, args: last.append(args[0][0, -3:]))
    gated(ids, use_cache=False)
    (last[0] / last[0].square().mean(1, keepdim=True).sqrt() * probe).sum().backward()
    torch.testing.assert_close(
        torch.stack(list(effects.values())), gates.grad, atol=1e-4, rtol=1e-4
    )


def test_a_head_that_adds_nothing_streams_first(model, fit):
    with torch.no_grad():
        model.model.layers[1].self_attn.o_proj.weight[:, :32] = 0
    scores = fit(PRESSES["duo"][0])[1]["head_scores"]
    assert (scores == 0).nonzero().tolist() == [[1, 0]] and scores.max() == 1


@pytest.mark.parametrize("name", slow_after(3, PRESSES))
def test_embeddings_calibrate_as_their_text_does(model, fit, name):
    (press, steps), state = PRESSES[name], model_state(model)
    text = ["".join(x.split()) for x in TEXTS] if name == "duo" else TEXTS  # keys go at spaces
    embeddings = [model.get_input_embeddings()(encode(x)) for x in text]
    with torch.inference_mode():
        from_text = fit(press, text, steps=steps)[1]
    torch.testing.assert_close(fit(press, embeddings, steps=steps)[1], from_text)
    assert press.weights is None and model_state(model) == state
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("family", slow_after(1, ["gemma3_text", "gpt_bigcode", "qwen3_5_text"]))
@pytest.mark.parametrize(
    "name", slow_after(1, ["qfilter", "stats", "duo", "lukv", "linear", "gates"])
)
def test_other_architectures(tmp_path, family, name):
    (press, steps), pipe = PRESSES[name], tiny_pipeline(tiny_model(family, "sdpa"))
    fitted = presses.calibrate(press, pipe, TEXTS[0], tmp_path / "w", steps=steps)
    fitted = replace(fitted, head_compression_ratio=1) if name == "duo" else fitted.resized(0.8)
    assert 0.05 < pipe.compress(TEXTS[1] * 2, press=fitted).kept_fraction < 0.21


@pytest.mark.slow
def test_half_precision(tmp_path):
    pipe = tiny_pipeline(tiny_model(attention="sdpa").bfloat16())
    for name, (press, steps) in PRESSES.items():
        fitted = presses.calibrate(press, pipe, TEXTS[0], tmp_path / name, steps=steps)
        assert {x.dtype for x in load_file(fitted.weights).values()} == {torch.float32}
        assert pipe.compress(TEXTS[1], press=fitted).kept_fraction < 0.6
