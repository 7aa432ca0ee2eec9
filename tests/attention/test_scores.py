"""Attention summed over queries, or at its peak: tiles and the Triton kernel, against float64."""

import math
import random
from dataclasses import replace

import pytest
import torch

from kvcomp.attention import scores
from kvcomp.attention.gpu import fused_scores
from kvcomp.attention.inputs import AttentionRule
from kvcomp.attention.scores import ScoreInput
from tests.support.triton_kernels import ARCHITECTURES, COMPILED, DEVICES, assert_fits, compiled

OPTIONS = ("window", "softcap", "sinks", "bias", "weights", "evicted")


def case(seed, options, dtype, count, length, heads=2, group=3, size=24, device="cpu"):
    """The inputs and the queries' weights. Queries and keys are laid out as a model does."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    seen = 2 * length if "evicted" in options else length
    positions = torch.arange(length).expand(heads, -1)
    if "evicted" in options:  # the first head is empty, and the last is full
        positions = normal(heads, seen).argsort()[:, :length].sort().values
        empty = torch.linspace(length, 0, heads)[:, None]
        positions = positions.masked_fill(torch.arange(length) < empty, -1)
    rule = AttentionRule(
        scale=2 / math.sqrt(size),
        group=group,
        window=max(2, length // 5) if "window" in options else None,
        chunked="window" in options and seed % 2 == 1 and count > 5,
        softcap=3.0 if "softcap" in options else None,
        sinks=(2 * normal(heads, group)).to(device, dtype) if "sinks" in options else None,
    )
    inputs = ScoreInput(
        normal(count, heads, group, size).to(device, dtype).movedim(0, 2),
        seen - count,
        normal(length, heads, size).to(device, dtype).movedim(0, 1),
        positions.to(device),
        rule,
        normal(heads, length).to(device) if "bias" in options else None,
    )
    return inputs, normal(count).exp().to(device) if "weights" in options else None


def in_float64(inputs, weights, peaks):
    """Query by query, with none of kvcomp's code."""
    rule, positions = inputs.rule, inputs.positions.cpu()[:, None]
    terms = []
    for number, query in enumerate(inputs.queries.cpu().double().unbind(2)):
        logits = torch.einsum("hgd,htd->hgt", query, inputs.keys.cpu().double()) * rule.scale
        if rule.softcap:
            logits = rule.softcap * (logits / rule.softcap).tanh()
        if inputs.bias is not None:
            logits = logits + inputs.bias.cpu()[:, None]
        age = inputs.first_position + number - positions
        shares = logits.exp() * ((positions >= 0) & (age >= 0) & (age < (rule.window or math.inf)))
        if rule.chunked:
            shares *= (inputs.first_position + number) // rule.window == positions // rule.window
        total = shares.sum(2) + (0 if rule.sinks is None else rule.sinks.cpu().double().exp())
        factor = 1 if weights is None else weights[number].item()
        terms.append(factor * shares / total.clamp(min=1e-300)[..., None])
    return torch.stack(terms).amax(0) if peaks else torch.stack(terms).sum(0)


def check(way, inputs, weights, peaks):
    actual = way(inputs, weights, peaks)
    assert actual.dtype == torch.float32
    expected = in_float64(inputs, weights, peaks)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-4, atol=1e-9)


def some_options(seed):
    """None, all, and then any."""
    chosen = random.Random(seed).sample(OPTIONS, 3)
    return [(), OPTIONS, chosen][min(seed, 2)]


@pytest.mark.parametrize("peaks", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_tiles_equal_float64(seed, peaks, monkeypatch):
    monkeypatch.setattr(scores, "_CPU_TILE_ELEMENTS", 1)
    dtype, count = [torch.float32, torch.bfloat16][seed % 2], [50, 37, 1][seed % 3]
    check(scores.over_queries, *case(seed, some_options(seed), dtype, count, 50, heads=3), peaks)


@pytest.mark.parametrize("peaks", [False, True])
def test_tiles_have_the_gradient_of_float64(peaks, monkeypatch):
    monkeypatch.setattr(scores, "_CPU_TILE_ELEMENTS", 1)
    inputs, weights = case(0, ("softcap", "bias", "weights"), torch.float64, 40, 40)
    inputs = replace(inputs, keys=inputs.keys.requires_grad_())
    actual, expected = (
        torch.autograd.grad(way(inputs, weights, peaks).square().sum(), inputs.keys)
        for way in (scores.over_queries, in_float64)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:divide by zero")  # the LSE of no keys is -inf
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "seed, count, length, group, size",
    [
        (0, 150, 150, 2, 16),  # a prefill of several tiles
        (1, 150, 200, 3, 24),
        (2, 1, 1100, 4, 16),  # keys in three splits
        (1, 5, 600, 1, 7),
        (3, 70, 70, 1, 136),  # the smaller tiles of wide heads
        (4, 33, 300, 2, 64),
        (5, 1, 1, 1, 16),
        (6, 140, 140, 1, 80),
    ],
)
@pytest.mark.parametrize("peaks, dtype", [(False, torch.bfloat16), (True, torch.float16)])
def test_the_kernel_equals_float64(device, seed, count, length, group, size, peaks, dtype):
    inputs, weights = case(seed, some_options(seed), dtype, count, length, 3, group, size, device)
    check(fused_scores.over_queries, inputs, weights, peaks)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [(), OPTIONS])
@pytest.mark.parametrize("count, length", [(64, 32768), (2048, 2048)])
def test_the_kernel_equals_the_tiles_at_full_size(options, count, length):
    inputs, weights = case(0, options, torch.bfloat16, count, length, 8, 4, 128, "cuda")
    for peaks in (False, True):
        assert fused_scores.handles(inputs, weights, peaks)
        actual, expected = (x.over_queries(inputs, weights, peaks) for x in (fused_scores, scores))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("architecture", [pytest.param(x, marks=COMPILED) for x in ARCHITECTURES])
@pytest.mark.parametrize(
    "options, dtype, count, size, peaks",
    [
        ((), torch.bfloat16, 64, 128, False),
        (OPTIONS, torch.bfloat16, 64, 128, True),
        (OPTIONS, torch.float16, 1, 64, False),
        (OPTIONS, torch.bfloat16, 64, 256, False),
    ],
)
def test_the_kernel_compiles_with_no_spills(architecture, options, dtype, count, size, peaks):
    inputs, weights = case(0, options, dtype, count, 64, group=4, size=size)
    kernels = compiled(lambda: fused_scores.over_queries(inputs, weights, peaks), architecture)
    assert_fits(kernels)
    assert [kernel.uses_tensor_cores for kernel in kernels] == [True, True]
