"""Which kernel reads which entries on a GPU, and what a recorded step can be pointed at."""

import copy
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad

from kvcomp.attention.backend import FASTEST, attend, gpu_kernel
from kvcomp.attention.gpu import flash, triton_launch
from kvcomp.attention.gpu import ragged as gpu_ragged
from kvcomp.attention.gpu import tables as gpu_tables
from kvcomp.attention.gpu.tables import GraphPlan
from kvcomp.attention.plan import AttentionPlan, Shape
from kvcomp.cache.addresses import Field, SideField
from kvcomp.cache.stack import SegmentStack
from tests.support.pretend import PretendCuda
from tests.support.ragged import Maker, worst_error

CODED = ("min_max4", "rotated3")


@pytest.fixture(autouse=True)
def _nothing_from_another_test(monkeypatch):
    monkeypatch.setattr(gpu_tables, "_variants", [])
    triton_launch.warn_once.cache_clear()


@pytest.fixture
def cuda():
    with PretendCuda() as pretend:
        pretend.read_by_reference()
        yield pretend


def maker(dtype=torch.float16, sizes=(16, 16), **shape):
    return Maker(0, dtype, sizes, device="cuda:0", **shape)


def narrowed(make):
    channels = (torch.arange(16) < 8).expand(make.heads, -1).cuda()
    return SegmentStack({i: (x.narrowed(channels),) for i, (x,) in make.stack(9).layers.items()})


def own(make, rows):
    return [(make.stack(9),) for _ in range(rows)]


ROUTES = {
    "a prefill": (flash, lambda m: m.inputs([()], 30, tail=0, padded=False)),
    "a padded prefill": (flash, lambda m: m.inputs([(), ()], 30, tail=0)),
    "a step on one context": (flash, lambda m: m.inputs(own(m, 1) * 5)),
    "questions on two segments": (flash, lambda m: m.inputs([(m.stack(9), m.stack(9))] * 2, 7)),
    "a long tail": (flash, lambda m: m.inputs(own(m, 1), tail=900, padded=False)),
    "many queries": (flash, lambda m: m.inputs(own(m, 3), 300)),
    "a window that hides nothing": (flash, lambda m: m.inputs(own(m, 1), window=10**6)),
    "three segments": (gpu_ragged, lambda m: m.inputs([(m.stack(9), m.stack(9), m.stack(9))])),
    "several contexts": (gpu_ragged, lambda m: m.inputs(own(m, 2))),
    "long padded tails": (gpu_ragged, lambda m: m.inputs(own(m, 1) * 2, tail=900)),
    "codes": (gpu_ragged, lambda m: m.inputs([(m.stack(9, CODED),)], 300)),
    "a bias": (gpu_ragged, lambda m: m.inputs([(m.stack(9, bias=torch.float16),)])),
    "a keep mask": (gpu_ragged, lambda m: m.inputs([(m.masked(m.stack(9), 0.5),)])),
    "a window by position": (gpu_ragged, lambda m: m.inputs(own(m, 1), window=900)),
    "a prefill in chunks": (
        gpu_ragged,
        lambda m: m.inputs([()], 30, tail=0, padded=False, window=9, chunked=True),
    ),
    "latents": (gpu_ragged, lambda m: m.inputs(own(m, 1), absorbed=True)),
    "a cap without flash-attn": (gpu_ragged, lambda m: m.inputs([()], 30, tail=0, softcap=2.0)),
    "narrowed keys": (flash, lambda m: m.inputs([(narrowed(m),)])),
    "narrowed keys in a window": (None, lambda m: m.inputs([(narrowed(m),)], window=900)),
}


@pytest.mark.parametrize("case", ROUTES)
def test_the_default_kernel(cuda, case, caplog):
    kernel, build = ROUTES[case]
    inputs = build(maker())
    assert gpu_kernel(inputs, FASTEST) is gpu_kernel(inputs, "flash_attention_2") is kernel
    assert gpu_kernel(inputs, "sdpa") is gpu_kernel(inputs, "eager") is None
    assert caplog.text.count("which is slow") == case.startswith("narrowed")


@pytest.mark.parametrize("case", [x for x in ROUTES if ROUTES[x][0] is flash and "narrow" not in x])
def test_flash_attention_equals_float64_and_never_waits(cuda, case):
    inputs = ROUTES[case][1](maker())
    inputs = replace(inputs, rule=replace(inputs.rule, sinks=torch.ones(2, 2).cuda()))
    assert flash.handles(inputs)  # the first use
    with cuda.counting() as counts:
        output = attend(inputs, FASTEST)
    assert not counts.waits and not counts.launches
    assert output.isfinite().all() and worst_error(inputs, output) < torch.finfo(torch.float16).eps


@pytest.mark.parametrize("wrong", ["segments", "tails", "padded tails"])
def test_a_flash_attention_that_disagrees_is_an_error(cuda, monkeypatch, wrong):
    kernel = flash._kernel

    def broken(queries, keys, values, offsets, *args, **kwargs):
        output, lse = kernel(queries, keys, values, offsets, *args, **kwargs)
        call = "tails" if offsets is None else "segments" if keys.shape[1] == 1 else "padded tails"
        return output, lse + (call == wrong)

    monkeypatch.setattr(flash, "_kernel", broken)
    with pytest.raises(RuntimeError, match=r'FlashAttention-2.*backend="sdpa"'):
        attend(maker().inputs([()]), FASTEST)


@pytest.mark.parametrize("rows", [1, 12])
def test_triton_takes_two_launches_whatever_the_rows_read(cuda, rows):
    make = maker()
    stacks = [(make.stack(9, CODED, ("plain", "min_max8")), make.stack(9)) for _ in range(rows)]
    attend(make.inputs(stacks), FASTEST)  # the first use
    inputs = make.inputs(stacks[::-1])
    with cuda.counting() as counts:
        attend(inputs, FASTEST)
    assert counts.launches == {"read_pieces": 1, "merge_parts": 1} and not counts.waits


@pytest.mark.parametrize(
    "gpu, dtype, logged",
    [
        ({"triton": None}, torch.float16, "read kernel cannot run"),
        ({"capability": (7, 5)}, torch.float16, "Ampere"),
        ({}, torch.float32, "half precision"),
    ],
)
def test_without_triton_the_result_is_the_same_and_it_is_logged_once(gpu, dtype, logged, caplog):
    with PretendCuda(**gpu):
        make = maker(dtype)
        inputs = make.inputs([(make.stack(20, CODED),), *own(make, 1)])
        for _ in range(2):
            assert worst_error(inputs, attend(inputs, FASTEST)) < 2e-3
    assert caplog.text.count(logged) == 1


def test_no_gpu_kernel_drops_a_forward_mode_derivative(cuda):
    make = maker()
    inputs = make.inputs(own(make, 2))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(inputs.queries, torch.ones_like(inputs.queries))
        assert gpu_kernel(inputs, FASTEST) is gpu_ragged
        assert gpu_kernel(replace(inputs, queries=dual), FASTEST) is None


def test_sdpa_runs_no_kernel_of_ours_and_not_cudnn(cuda, monkeypatch):
    sdpa, cudnn = torch.nn.functional.scaled_dot_product_attention, []

    def spy(*args, **kwargs):
        cudnn.append(torch._C._get_cudnn_sdp_enabled())
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    make = maker()
    with cuda.counting() as counts:
        for stacks in ([()], own(make, 2), [(make.stack(9, CODED),)]):
            attend(make.inputs(stacks), "sdpa")
    assert cudnn and not any(cudnn) and not counts.launches and not cuda.flash_calls


def recorded(make, stacks, rows, backend=FASTEST):
    inputs = make.inputs(stacks, rows=rows)
    plan = GraphPlan(inputs.plan, rows)
    output = attend(replace(inputs, plan=plan), backend)
    assert output.isfinite().all() and worst_error(inputs, output) < 2e-3
    return plan


def test_a_recorded_step_serves_other_contexts_with_no_wait(cuda):
    make = maker(heads=8, group=4)
    tables, shared = recorded(make, [(make.stack(9, CODED),)], rows=16).tables, own(make, 1)
    deep = [(make.stack(1500, CODED), make.stack(9), make.stack(9)) for _ in range(16)]
    for stacks in (own(make, 16), shared * 8, deep, [()]):
        with cuda.counting() as counts:
            assert tables.update(AttentionPlan(stacks))
        assert not counts.waits


def test_what_needs_other_launches_is_refused_and_changes_nothing(cuda):
    make = maker(heads=8, group=4)
    shared = own(make, 1)
    tables = recorded(make, shared, rows=16).tables
    [on_device] = tables.by_shape
    before = on_device.pieces.clone()
    for stacks in (
        [(make.stack(9, CODED),)],
        [(make.masked(shared[0][0], 0.5),)],
        [(narrowed(make),)],
        shared * 16,  # a larger tile reads it faster
        [shared[0] * 200],
        [()] * 17,
    ):
        assert not tables.update(AttentionPlan(stacks))
    assert torch.equal(on_device.pieces, before) and tables.update(AttentionPlan(own(make, 2)))


def test_a_step_that_cannot_be_recorded_is_still_right(cuda):
    make = maker()
    assert recorded(make, own(make, 2), rows=4).recordable
    assert not recorded(make, own(make, 2), rows=4, backend="sdpa").recordable
    assert not GraphPlan(AttentionPlan([(narrowed(make),)]), rows=1).recordable
    with pytest.raises(ValueError, match="2 rows do not fit"):
        GraphPlan(AttentionPlan([(), ()]), rows=1)


def test_no_table_keeps_a_context_alive(cuda):
    make = maker()
    stacks = [(make.stack(9, CODED),)]
    tables, alive = (
        recorded(make, stacks, rows=2).tables,
        weakref.ref(stacks[0][0].layers[1][0].keys),
    )
    attend(make.inputs(stacks), FASTEST)
    del stacks
    gc.collect()
    assert alive() is None and tables.update(AttentionPlan(own(make, 2)))


SHAPE_8B = Shape(1, 8, 4, 1, 16, 16, 16, torch.float16, torch.device("cpu"))


def test_a_deep_copy_reads_its_own_entries():
    plan = AttentionPlan([(Maker(0, torch.float16, (16, 16), heads=8).stack(9),)])
    plan.prepared(gpu_tables.prepare, SHAPE_8B)  # before it is copied
    for twin in (plan, copy.deepcopy(plan)):
        line = twin.prepared(gpu_tables.prepare, SHAPE_8B).segments[0, 0]
        assert line[Field.KEYS + SideField.DATA] == twin.stacks[0][0].layers[1][0].keys.data_ptr()


def test_a_mixture_of_storages_that_is_compiled_serves_its_parts_but_not_plain_entries():
    make = Maker(0, torch.float16, (16, 16), heads=8)
    mixed, part, plain = (
        gpu_tables.prepare(AttentionPlan([(make.stack(9, *codings),)]), SHAPE_8B).storages
        for codings in ([CODED, ("min_max8", "min_max8")], [CODED], [])
    )
    assert mixed == part and len(mixed) == 3 and len(plain) == 1
