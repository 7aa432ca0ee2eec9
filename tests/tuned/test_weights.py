"""Presses and saved contexts on weights that are not plain tensors."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import kvcomp
from kvcomp.model.projections import linear_matrix
from presses import CriticalKVPress, ExpectedAttentionPress
from tests.support import reference
from tests.support.stock import Reading
from tests.support.tiny import tiny_model, tiny_pipeline
from tests.tuned.adapters import tuned_model
from tests.tuned.answers import TEXT, TOKENIZER, likelihood, masked_likelihood, own_likelihood

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


class Packed(nn.Module):
    """As GPTQ and AWQ store a layer: integer codes and their scales, as buffers, and no weight."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scales", linear.weight.detach().abs().amax(1) / 127)
        self.register_buffer("qweight", (linear.weight.T / self.scales).round().to(torch.int8))

    def forward(self, inputs):
        return inputs @ self.qweight.to(inputs.dtype) * self.scales


class Float8(nn.Linear):
    """As FP8 checkpoints store a layer: a floating-point `weight` that means nothing unscaled."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        scale = linear.weight.detach().abs().max() / 448
        self.weight = nn.Parameter((linear.weight / scale).to(torch.float8_e4m3fn), False)
        self.weight_scale = nn.Parameter(scale, False)

    def forward(self, inputs):
        return inputs @ self.weight.to(inputs.dtype).T * self.weight_scale


def swapped(make, seed=0):
    model = tiny_model(attention="sdpa", seed=seed)
    for layer in model.model.layers:
        for name in _PROJECTIONS:
            setattr(layer.self_attn, name, make(getattr(layer.self_attn, name)))
    return model.eval()


def with_hqq(folder):
    hqq = pytest.importorskip("hqq.core.quantize")
    config = hqq.BaseQuantizeConfig(nbits=4, group_size=32)
    return swapped(lambda x: hqq.HQQLinear(x, config, compute_dtype=torch.float32, device="cpu"))


def loaded(folder, config):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )


def with_bitsandbytes(folder, packs=False, **options):
    pytest.importorskip("bitsandbytes")
    options = options or {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    model = loaded(folder, transformers.BitsAndBytesConfig(**options))
    for module in model.modules():  # some CPUs have a kernel that computes in bfloat16
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = packs
    return model


def with_torchao(folder):
    torchao = pytest.importorskip("torchao.quantization")
    model = tiny_model(attention="sdpa")
    tables_too = lambda module, name: isinstance(module, nn.Linear | nn.Embedding)  # noqa: E731
    torchao.quantize_(model, torchao.IntxWeightOnlyConfig(), tables_too)
    return model


def with_quanto(folder):
    pytest.importorskip("optimum.quanto")
    return loaded(folder, transformers.QuantoConfig(weights="int8"))


def with_compressed_tensors(folder):
    library = pytest.importorskip("compressed_tensors.quantization")
    model, weights = tiny_model(attention="sdpa"), {"num_bits": 8, "strategy": "channel"}
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights)
    library.apply_quantization_config(
        model, library.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data = module.weight.detach().abs().amax(1, keepdim=True) / 127
    return model


def slow(make, name):
    return pytest.param(make, id=name, marks=pytest.mark.slow)


MODELS = [
    pytest.param(lambda folder: swapped(Packed), id="packed"),
    pytest.param(lambda folder: swapped(Float8), id="float8"),
    pytest.param(lambda folder: tuned_model("DoRA"), id="dora"),
    pytest.param(with_bitsandbytes, id="bitsandbytes"),
    slow(lambda folder: tuned_model("LORA", with_bitsandbytes(folder)), "qlora"),
    slow(with_hqq, "hqq"),
    slow(with_torchao, "torchao"),
    slow(with_quanto, "quanto"),
    slow(with_compressed_tensors, "compressed-tensors"),
]


def rebuilding_errors(model, pipe):
    """By layer: how far attention through `output_projection` is from the module's own output."""
    outputs, attention = {}, [layer.self_attn for layer in model.get_decoder().layers]

    def rebuilt(layer):
        weights = torch.cat(list(layer.attention_weights()), dim=2)
        return torch.einsum("hgqt,htd,hgdw->qw", weights, layer.values, layer.output_projection)

    for module in attention:
        module.register_forward_hook(lambda x, args, y: outputs.update({x.layer_idx: y[0][0]}))
    pipe.compress(TEXT, press=(reading := Reading(rebuilt)))
    return [float((reading.found[i] - x).norm() / x.norm()) for i, x in outputs.items()]


@pytest.mark.parametrize("make", MODELS)
def test_presses_and_saved_contexts_work(make, model_folder, tmp_path, monkeypatch):
    model = make(model_folder)
    pipe = tiny_pipeline(model)
    assert likelihood(pipe) == pytest.approx(own_likelihood(model), abs=1e-4)
    press = CriticalKVPress(ExpectedAttentionPress(0.5, use_vnorm=False))  # which also probes RoPE
    pipe.compress(TEXT, press=press, use_chat_template=False).save(tmp_path / "saved")
    context = kvcomp.CompressedContext.load(tmp_path / "saved")
    found = likelihood(tiny_pipeline(make(model_folder)), context)
    # A quantised model may be neither copied nor cast, so the reference gets one of its own.
    (twin := make(model_folder)).set_attn_implementation("eager")
    monkeypatch.setattr(reference, "eager_twin", lambda model: twin)
    assert found == pytest.approx(masked_likelihood(model, context), abs=1e-4)

    embedded = model.get_input_embeddings()(torch.tensor(TOKENIZER.encode(TEXT))).detach()
    assert likelihood(pipe, embedded.double()) == pytest.approx(likelihood(pipe), abs=1e-4)
    assert max(rebuilding_errors(model, pipe)) < 1e-5


def test_the_matrix_of_8_bit_bitsandbytes_is_its_codes_times_their_scales(model_folder):
    """This layer rounds its input too, so its output is not quite that of any matrix."""
    layer = with_bitsandbytes(model_folder, load_in_8bit=True).model.layers[0].self_attn.o_proj
    expected = layer.weight.data.float() * layer.weight.SCB[:, None] / 127
    found = linear_matrix(layer, 64, torch.zeros(1))
    torch.testing.assert_close(found, expected.T, atol=0, rtol=2**-10)  # it computes in float16


def test_offloaded_weights_give_what_those_in_memory_give(model_folder, tmp_path):
    places = {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}
    places |= {"model.embed_tokens": "disk", "model.layers": "disk"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, device_map=places, offload_folder=tmp_path
    )
    assert model.model.layers[0].self_attn.o_proj.weight.is_meta
    press = CriticalKVPress(ExpectedAttentionPress(0.5, use_vnorm=False))
    found = kvcomp.KVPressPipeline(model=model, tokenizer=TOKENIZER).compress(TEXT, press=press)
    expected = tiny_pipeline().compress(TEXT, press=press)
    assert all(found.kept_mask(i).equal(expected.kept_mask(i)) for i in expected.layers)


@pytest.mark.parametrize("nested", [False, True])
def test_a_context_belongs_to_4_bit_scales_however_the_cpu_has_packed_them(model_folder, nested):
    options = {"load_in_4bit": True, "bnb_4bit_use_double_quant": nested}
    used = with_bitsandbytes(model_folder, torch.cpu._is_avx512_bf16_supported(), **options)
    context, fresh = tiny_pipeline(used).compress(TEXT), with_bitsandbytes(model_folder, **options)
    assert context.to_cache(fresh).get_seq_length() == context.num_tokens
    fresh.model.layers[0].mlp.up_proj.weight.quant_state.absmax.mul_(2)
    with pytest.raises(ValueError, match="other weights"):
        context.to_cache(fresh)


def test_a_context_belongs_to_codes_that_are_buffers():
    model = swapped(Packed)
    context = tiny_pipeline(model).compress(TEXT)
    model.model.layers[1].self_attn.k_proj.qweight.neg_()
    with pytest.raises(ValueError, match="other weights"):
        tiny_pipeline(model)(context)


class TestLinearMatrix:
    @pytest.mark.parametrize("layer", [nn.Linear(6, 4), Conv1D(4, 6)], ids=["linear", "conv1d"])
    def test_a_plain_layer_gives_its_weight_without_a_copy(self, layer):
        inputs = torch.randn(3, 6)
        matrix = linear_matrix(layer, 6, inputs)
        torch.testing.assert_close(inputs @ matrix + layer.bias, layer(inputs))
        assert matrix.data_ptr() == layer.weight.data_ptr()

    def test_an_adapter_in_training_gives_its_merged_weight_and_a_gradient(self):
        model = tuned_model("rsLoRA", tiny_model(attention_bias=True))
        merged = copy.deepcopy(model).merge_and_unload().model.layers[0].self_attn.o_proj
        layer = model.train().get_decoder().layers[0].self_attn.o_proj
        state = torch.get_rng_state()
        matrix = linear_matrix(layer, 64, torch.zeros(1))
        torch.testing.assert_close(matrix, merged.weight.T)
        assert layer.training and torch.get_rng_state().equal(state)
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        [gradient] = torch.autograd.grad(matrix.sum(), up)
        torch.testing.assert_close(gradient, (layer.scaling["default"] * down.sum(1)).expand_as(up))

    def test_a_large_bias_does_not_round_the_weights_away(self):
        class Other(nn.Linear):
            pass

        layer = Other(64, 64, dtype=torch.bfloat16)
        nn.init.constant_(layer.bias, 8)
        missed = linear_matrix(layer, 64, layer.bias) - layer.weight.T
        assert missed.norm() < 0.01 * layer.weight.norm()

    @pytest.mark.parametrize("bend", [nn.Tanh(), nn.Hardtanh(-0.6, 0.6)], ids=["curved", "clipped"])
    def test_a_layer_that_is_not_linear_is_refused(self, bend):
        with pytest.raises(kvcomp.UnsupportedError, match=r"not linear.*Sequential"):
            linear_matrix(nn.Sequential(bend, nn.Linear(64, 8)), 64, torch.zeros(1))
