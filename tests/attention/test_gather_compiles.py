"""The Triton read kernel, compiled for an A100 and an H100 at the shapes of real models."""

import pytest
import torch

from kvcomp.attention.gpu import gather, gather_plan
from tests.support.ragged import Maker
from tests.support.triton_kernels import ARCHITECTURES, COMPILED, assert_fits, compiled

pytestmark = [*COMPILED, pytest.mark.parametrize("architecture", ARCHITECTURES)]
# The size of a head, the KV heads and their group, with a decode step's queries or a question's.
SHAPES = [(64, 8, 8, 1), (64, 8, 8, 9), (128, 8, 4, 1), (128, 8, 4, 9), (256, 8, 2, 1)]


@pytest.fixture(autouse=True)
def _no_variant_of_another_test(monkeypatch):
    monkeypatch.setattr(gather_plan, "_variants", [])


@pytest.mark.parametrize("size, heads, group, count", SHAPES)
def test_plain_entries_are_loaded_many_at_once(architecture, size, heads, group, count):
    make = Maker(0, torch.bfloat16, (size, size), heads, group)
    inputs = make.inputs([(make.stack(4),)], count)
    read, merge = compiled(lambda: gather.attend(inputs), architecture)
    assert_fits([read, merge])
    assert read.uses_tensor_cores and read.narrow_loads == 0


@pytest.mark.parametrize("size, heads, group, count", SHAPES)
def test_the_heaviest_storages_fit_together(architecture, size, heads, group, count):
    """Seven bits have the most planes."""
    make = Maker(0, torch.bfloat16, (size, size), heads, group)
    coded = make.stack(4, ("min_max4", "min_max7"), ("rotated7", "rotated3"), bias=torch.bfloat16)
    stacks = [(coded,), (make.masked(make.stack(4), 0.5),)]
    inputs = make.inputs(stacks, count, window=100, softcap=30.0, sinks=True)
    assert_fits(compiled(lambda: gather.attend(inputs), architecture))


@pytest.mark.parametrize(
    "sizes, heads, group, options",
    [
        ((64, 512), 1, 128, {"absorbed": True}),  # DeepSeek-V3
        ((512, 512), 4, 8, {}),  # Gemma 4's global layers
    ],
)
def test_latents_and_the_widest_heads_fit(architecture, sizes, heads, group, options):
    make = Maker(0, torch.bfloat16, sizes, heads, group)
    stacks = [(make.stack(4, ("min_max4", "min_max4")),), (make.masked(make.stack(4), 0.5),)]
    inputs = make.inputs(stacks, **options)
    assert_fits(compiled(lambda: gather.attend(inputs), architecture))


def test_chunked_attention_fits(architecture):
    make = Maker(0, torch.bfloat16, (128, 128), 8, 5)
    inputs = make.inputs([(make.stack(4),)], window=1024, chunked=True)
    assert_fits(compiled(lambda: gather.attend(inputs), architecture))
