"""The ragged Triton kernel, compiled for an A100 and an H100 at the shapes of real models."""

import re

import pytest
import torch

from kvcomp.attention.gpu import ragged as gpu_ragged
from kvcomp.attention.gpu import tables as gpu_tables
from tests.support.ragged import Maker
from tests.support.triton_kernels import (
    ARCHITECTURES,
    COMPILED,
    SHARED_BYTES,
    assert_fits,
    compiled,
    softmax_loops,
)

pytestmark = [*COMPILED, pytest.mark.parametrize("architecture", ARCHITECTURES)]
# The size of a head, the KV heads and their group, with a decode step's queries or a question's.
SHAPES = [(64, 8, 8, 1), (64, 8, 8, 9), (128, 8, 4, 1), (128, 8, 4, 9), (256, 8, 2, 1)]


@pytest.fixture(autouse=True)
def _no_variant_of_another_test(monkeypatch):
    monkeypatch.setattr(gpu_tables, "_variants", [])


@pytest.mark.parametrize("size, heads, group, count", SHAPES)
def test_plain_entries_are_loaded_many_at_once(architecture, size, heads, group, count):
    make = Maker(0, torch.bfloat16, (size, size), heads, group)
    inputs = make.inputs([(make.stack(4),)], count)
    read, merge = compiled(lambda: gpu_ragged.attend(inputs), architecture)
    assert_fits([read, merge])
    assert read.uses_tensor_cores and read.narrow_loads == 0


@pytest.mark.parametrize("coding", ["min_max4_exact", "rotated4"])
def test_four_bits_take_at_most_ten_instructions_for_each_byte(architecture, coding):
    """Those of all threads in one pass of the loop, over the bytes of its codes and scales.

    Ten is about what an H100 can issue in the time that its memory takes to deliver a byte.
    """
    make = Maker(0, torch.bfloat16, (128, 128), heads=8, group=4)
    stack = make.stack(4, (coding, coding))
    inputs = make.inputs([(stack,)])
    read, _ = compiled(lambda: gpu_ragged.attend(inputs), architecture)
    assert_fits([read])

    (segment,) = stack.layers[inputs.layer]
    entry_bytes = sum(x[0].nbytes for name, x in segment.columns.items() if name != "positions")
    _, step = read.constants["SEGMENT_STEPS"]  # the first is that of plain entries
    threads = 32 * read.constants["num_warps"]
    loop = max(softmax_loops(read), key=len)  # no shorter than the one over the codes
    assert len(loop) * threads / (step * entry_bytes) <= 10

    # One pass does read a whole step, 16 bytes of codes at a time, and fetches everything ahead.
    wide_copies = sum(bool(re.search(r"LDGSTS\S*\.128", x)) for x in loop)
    assert 16 * wide_copies * threads == step * (segment.keys[0].nbytes + segment.values[0].nbytes)
    assert not any(re.search(r"\bLDG\b", x) for x in loop)


@pytest.mark.parametrize("size, heads, group, count", SHAPES)
def test_the_heaviest_storages_fit_together(architecture, size, heads, group, count):
    """Seven bits have the most planes."""
    make = Maker(0, torch.bfloat16, (size, size), heads, group)
    coded = make.stack(4, ("min_max4", "min_max7"), ("rotated7", "rotated3"), bias=torch.bfloat16)
    stacks = [(coded,), (make.masked(make.stack(4), 0.5),)]
    inputs = make.inputs(stacks, count, window=100, softcap=30.0, sinks=True)
    assert_fits(compiled(lambda: gpu_ragged.attend(inputs), architecture))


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
    assert_fits(compiled(lambda: gpu_ragged.attend(inputs), architecture))


@pytest.mark.parametrize("size, count", [(128, 1), (128, 9), (96, 1)])
def test_codes_that_take_longer_steps_fit(architecture, size, count):
    make = Maker(0, torch.bfloat16, (size, size), 8, 4)
    coded = make.stack(4, ("min_max4", "min_max4"), ("min_max8", "min_max8"), bias=torch.bfloat16)
    inputs = make.inputs([(coded,)], count, window=100, softcap=30.0)
    assert_fits(compiled(lambda: gpu_ragged.attend(inputs), architecture))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_codes_compile_in_other_dtypes_and_at_odd_sizes(architecture, dtype):
    make = Maker(0, dtype, (27, 16))
    inputs = make.inputs([(make.stack(4, ("rotated3", "min_max5_exact")),)])
    read, _ = compiled(lambda: gpu_ragged.attend(inputs), architecture)
    assert read.shared_bytes <= SHARED_BYTES


def test_chunked_attention_fits(architecture):
    make = Maker(0, torch.bfloat16, (128, 128), 8, 5)
    inputs = make.inputs([(make.stack(4),)], window=1024, chunked=True)
    assert_fits(compiled(lambda: gpu_ragged.attend(inputs), architecture))
