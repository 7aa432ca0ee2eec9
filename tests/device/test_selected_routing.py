"""Which kernel reads selected entries on a GPU, and what it asks of the device."""

from dataclasses import fields, replace

import pytest
import torch

from kvcomp.attention import selected
from kvcomp.attention.backend import FASTEST, selected_kernel
from kvcomp.attention.gpu import selected as gpu_selected
from kvcomp.attention.gpu import triton_launch
from tests.support.pretend import PretendCuda
from tests.support.selected import SelectedMaker, attention_error


@pytest.fixture
def cuda():
    triton_launch.warn_once.cache_clear()
    with PretendCuda() as pretend:
        pretend.read_by_reference()
        yield pretend


def one_row(dtype=torch.float16, size=16, **options):
    make = SelectedMaker(0, dtype, (size, size), device="cuda:0")
    return make.selected([[make.segment(30)]], **options)


def test_the_back_end_decides_as_for_dense_attention(cuda, caplog):
    inputs = one_row()
    assert selected_kernel(inputs, FASTEST) is gpu_selected
    assert selected_kernel(inputs, "flash_attention_2") is gpu_selected
    assert selected_kernel(inputs, "sdpa") is selected_kernel(inputs, "eager") is selected
    assert not caplog.messages


@pytest.mark.parametrize("obstacle", ["float32", "size", "lines", "gradient"])
def test_the_reference_takes_over_with_a_warning(cuda, caplog, obstacle):
    inputs = one_row(
        **{"float32": {"dtype": torch.float32}, "size": {"size": 520}}.get(obstacle, {})
    )
    if obstacle == "lines":
        inputs = replace(inputs, stored=replace(inputs.stored, lines=None))
    inputs.queries.requires_grad_(obstacle == "gradient")
    assert selected_kernel(inputs, FASTEST) is selected
    assert "selected entries row by row" in caplog.text


def test_a_graph_of_two_launches_reads_what_its_tensors_hold_at_the_replay(cuda):
    make = SelectedMaker(0, torch.float16, (16, 16), device="cuda:0")
    whole = {"shares": [1, 1]}  # so that both inputs have the same shapes
    rows = [[make.segment(30, **whole)], [make.segment(20, **whole)]]
    later_rows = [[], [make.segment(30, **whole)]]
    inputs, later = make.selected(rows, added=True), make.selected(later_rows, added=True)
    kernel, graph = selected_kernel(inputs, FASTEST), torch.cuda.CUDAGraph()
    with cuda.counting() as counts, torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        output = kernel.attend(inputs)
    assert counts.launches == {"read_selected": 1, "merge_parts": 1}

    for old, new in ((inputs, later), (inputs.stored, later.stored)):
        for field in fields(old):
            if isinstance(getattr(old, field.name), torch.Tensor):
                getattr(old, field.name).copy_(getattr(new, field.name))
    rows[:] = later_rows
    graph.replay()
    with cuda.on_host():
        assert attention_error(later, output) < 2e-3


@pytest.mark.parametrize("count, most_parts", [(1, 128), (300, 1)])
def test_long_lists_are_split_only_while_queries_are_few(cuda, monkeypatch, count, most_parts):
    make, launches = SelectedMaker(0, torch.float16, (16, 16), heads=8, device="cuda:0"), []
    inputs = make.selected([[make.segment(4)]], count, page_size=4096, shared=True)
    monkeypatch.setattr(triton_launch, "launch", lambda _, grid, *x, **y: launches.append(grid))
    gpu_selected._read(inputs, gpu_selected._splits(inputs, 0))
    assert launches == [(8 * count, most_parts)]
