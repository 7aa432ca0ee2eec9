"""The Triton kernel for selected entries, compiled at the shape of Llama-3.1-8B."""

import re

import pytest
import torch

from kvcomp.attention.gpu import selected as gpu_selected
from kvcomp.attention.gpu import tables as gpu_tables
from tests.support.selected import SelectedMaker
from tests.support.triton_kernels import COMPILED, assert_fits, compiled, softmax_loops

pytestmark = COMPILED


@pytest.fixture(autouse=True)
def _no_variant_of_another_test(monkeypatch):
    monkeypatch.setattr(gpu_tables, "_variants", [])
    gpu_selected._storages.cache_clear()


def compile_for(architecture, way, coding, **options):
    make = SelectedMaker(0, torch.bfloat16, (128, 128), heads=8, group=4)
    segment = make.segment(4, coding, coding)
    inputs = make.selected([[segment]], **options)
    usages = compiled(lambda: way(inputs), architecture)
    assert_fits(usages)
    assert usages[0].uses_tensor_cores
    return usages[0], segment


@pytest.mark.parametrize("coding", ["plain", "min_max4_exact"])
def test_a_step_fetches_its_entries_ahead_and_16_bytes_at_a_time(coding):
    read, segment = compile_for(90, gpu_selected.attend, coding, shared=True)
    loop, threads = max(softmax_loops(read), key=len), 32 * read.constants["num_warps"]
    wide_copies = sum(bool(re.search(r"LDGSTS\S*\.128", x)) for x in loop)
    step_bytes = read.constants["SEGMENT_STEPS"][-1] * 2 * segment.keys[0].nbytes
    assert 16 * wide_copies * threads == step_bytes
    assert not any(re.search(r"\bLDG\b", x) for x in loop)


def test_given_products_and_weights_fit():
    read, _ = compile_for(80, gpu_selected.attend, "plain", added=True, products=True, sinks=True)
    assert read.narrow_loads == 0


def test_the_logits_of_two_bit_keys_fit():
    compile_for(80, gpu_selected.logits, "min_max2", shared=True)
