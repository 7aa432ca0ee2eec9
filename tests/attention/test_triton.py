"""The ragged Triton kernel against float64: in the interpreter, and on a GPU if there is one."""

from dataclasses import replace

import pytest
import torch

from kvcomp.attention.gpu import ragged as gpu_ragged
from kvcomp.attention.gpu import tables as gpu_tables
from kvcomp.attention.gpu import triton_launch
from kvcomp.attention.gpu.tables import GraphPlan
from kvcomp.attention.plan import AttentionPlan
from kvcomp.cache.stack import SegmentStack
from tests.support.ragged import LAYERS, Maker, worst_error
from tests.support.triton_kernels import DEVICES, INTERPRETED

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
MIXED = [("min_max4", "min_max8"), ("rotated3", "rotated2_bare"), ("plain", "plain")]


@pytest.fixture(autouse=True)
def _no_variant_of_another_test(monkeypatch):
    monkeypatch.setattr(gpu_tables, "_variants", [])


def cases(names, everywhere, interpreted=()):
    """A GPU takes seconds to compile each case, so it runs only those in `everywhere`."""
    on_cpu = [pytest.param("cpu", *x, marks=INTERPRETED) for x in (*everywhere, *interpreted)]
    on_gpu = [pytest.param("cuda", *x, marks=pytest.mark.gpu) for x in everywhere]
    return pytest.mark.parametrize(f"device, {names}", on_cpu + on_gpu)


def check(inputs):
    output, dtype = gpu_ragged.attend(inputs), inputs.queries.dtype
    assert output.dtype == dtype and output.isfinite().all()
    # Decoded entries, turned queries and weights are each rounded to the dtype.
    assert worst_error(inputs, output) < (1e-4 if dtype == F32 else 3 * torch.finfo(dtype).eps)


def mixed_rows(make):
    """Rows that share segments, mask them, have a second stack or none. Some heads are empty."""
    whole, coded = make.stack(330, shares=[1, 1]), make.stack(90, *MIXED, bias=F16)
    uneven = make.stack(400, shares=[0.9, 0])
    masked = [(make.masked(whole, share),) for share in (0.5, 0)]
    empty = make.stack(3, shares=[0, 0])
    stacks = [(whole,), *masked, (coded,), (uneven, coded), (coded, make.stack(9)), (empty,), ()]
    return [stacks[i] for i in make.uniform(len(stacks)).argsort()]


@cases(
    "dtype, sizes, group, count, rule",
    [
        (BF16, (128, 128), 4, 1, {"sinks": True}),
        (BF16, (128, 128), 4, 6, {"softcap": 2.0, "window": 1300}),
    ],
    interpreted=[
        (F32, (32, 32), 2, 1, {}),
        (F32, (21, 38), 3, 5, {"window": 1300, "sinks": True, "softcap": 2.0}),
        (F16, (72, 40), 1, 3, {"window": 30}),
        (BF16, (256, 256), 2, 6, {"softcap": 2.0}),
        (F32, (16, 16), 2, 5, {"window": 670, "chunked": True}),
    ],
)
def test_mixed_rows_equal_float64(device, dtype, sizes, group, count, rule):
    make = Maker(sum(sizes), dtype, sizes, group=group, device=device)
    check(make.inputs(mixed_rows(make), count, **rule))


@cases(
    "dtype, sizes, count, absorbed",
    [(BF16, (64, 512), 1, True), (BF16, (512, 512), 1, False)],
    interpreted=[(F32, (5, 59), 4, True)],
)
def test_latents_and_the_widest_heads(device, dtype, sizes, count, absorbed):
    make = Maker(0, dtype, sizes, heads=1, group=6, device=device)
    coded = make.stack(40, ("min_max4", "min_max8"), bias=F16)
    check(
        make.inputs([(coded,), (make.masked(make.stack(70), 0.5),), ()], count, absorbed=absorbed)
    )


@cases("count", [], interpreted=[(100,)])
def test_a_prefill_in_chunked_attention(device, count):
    make = Maker(0, F32, (16, 16), device=device)
    check(make.inputs([()], count, tail=0, padded=False, window=35, chunked=True))


@cases(
    "bits, sizes",
    [(7, (192, 13))],
    interpreted=[(x, (192, 13)) for x in (2, 3, 4, 5, 6, 8)]
    + [(x, (27, 128)) for x in range(2, 9)],
)
def test_every_width_of_each_coding_equals_float64(device, bits, sizes):
    make = Maker(bits, F32 if device == "cpu" else F16, sizes, device=device)
    codings = (f"min_max{bits}", f"rotated{bits}"), (f"rotated{bits}", f"min_max{bits}_exact")
    check(make.inputs([(make.stack(70, pair),) for pair in codings], tail=0, softcap=4.0))


@cases(
    "bits, dtype, sizes, count",
    [(4, BF16, (128, 128), 1), (4, F16, (128, 64), 20), (3, F16, (128, 128), 1)],
    interpreted=[(x, F16, (128, 80), 1) for x in (2, 4, 5, 6, 7, 8)]
    + [(x, BF16, (21, 256), 1) for x in (2, 3, 8)]
    + [(4, F16, (192, 9), 1), (3, BF16, (64, 128), 20)],
)
def test_words_are_unpacked_into_16_bit_floats(device, bits, dtype, sizes, count):
    """Over several steps. Twenty queries make a large tile."""
    make = Maker(bits, dtype, sizes, device=device)
    codings = (f"min_max{bits}", f"rotated{bits}"), (f"rotated{bits}", f"min_max{bits}")
    check(make.inputs([(make.stack(230, pair),) for pair in codings], count, tail=0, softcap=4.0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [2.0**-11, 2.0**12])
def test_small_and_large_values_keep_their_precision_in_float16(device, scale):
    """The values also grow from step to step."""
    make = Maker(0, F16, (32, 32), heads=1, device=device)
    segment = make.segment(250, "min_max8", "min_max8", shares=[1])
    growth = torch.linspace(scale / 4, scale, 250, device=device)[:, None, None]
    ends = {"values.scales": (segment.scales("values") * growth).half()}
    stack = SegmentStack({LAYERS[-1]: (replace(segment, columns=segment.columns | ends),)})
    inputs = make.inputs([(stack,)], tail=0)
    check(replace(inputs, tail_values=inputs.tail_values * scale))


def placed_after(tensor, elements):
    """A copy that begins so many elements into its buffer."""
    return torch.cat([tensor.new_ones(elements), tensor.flatten()])[elements:].view(tensor.shape)


def as_slices(stack, lines):
    """Each column begins after `lines` entries of another layer, and each table after its heads."""

    def sliced(tensor):
        return placed_after(tensor, lines * tensor[0].numel())

    def moved(segment):
        columns = {name: sliced(column) for name, column in segment.columns.items()}
        codings = {side: coding.moved(sliced) for side, coding in segment.codings.items()}
        return replace(segment, columns=columns, indptr=sliced(segment.indptr), codings=codings)

    return SegmentStack({i: tuple(map(moved, own)) for i, own in stack.layers.items()})


@cases(
    "dtype, sizes, lines",
    [(BF16, (128, 128), 3), (F16, (72, 20), 1)],
    interpreted=[(F32, (21, 38), 7), (F32, (64, 192), 1)],
)
def test_a_segment_may_be_a_slice_of_a_larger_buffer(device, dtype, sizes, lines):
    make = Maker(lines, dtype, sizes, device=device)
    inputs = make.inputs([(as_slices(make.stack(50, *MIXED, bias=F16), lines),)])
    assert gpu_tables.is_readable(inputs.plan)
    check(inputs)


@pytest.mark.parametrize(
    "coding, size, column, multiple_of",
    [
        ("plain", 128, "keys", 16),
        ("plain", 20, "values", 8),
        ("min_max4", 128, "values", 16),
        ("min_max4", 64, "keys.scales", 4),
        ("min_max4", 72, "keys.scales", 4),
        ("min_max3", 128, "values.scales", 8),
        ("min_max7", 192, "keys.scales", 4),
        ("min_max8", 512, "keys.scales", 16),
        ("rotated3", 64, "keys", 8),
        ("rotated3", 128, "keys.scales", 1),
    ],
)
def test_a_column_is_read_only_if_aligned_like_its_lines(coding, size, column, multiple_of):
    segment = Maker(0, BF16, (size, size)).segment(5, coding, coding)
    stored = segment.columns[column]
    for offset in range(0, 33, stored.element_size()):
        columns = segment.columns | {column: placed_after(stored, offset // stored.element_size())}
        stack = SegmentStack({0: (replace(segment, columns=columns),)})
        assert gpu_tables.is_readable(AttentionPlan([(stack,)])) == (offset % multiple_of == 0), (
            offset
        )


@cases("dtype, bias", [(F16, F32)], interpreted=[(F32, BF16), (BF16, F16)])
def test_floats_need_not_be_in_the_dtype_of_the_queries(device, dtype, bias):
    make = Maker(0, dtype, (16, 16), device=device)
    codings = ("float16", "bfloat16"), ("float32", "min_max5_exact")
    check(make.inputs([(make.stack(50, pair, bias=bias),) for pair in codings]))


@cases("padded, window", [(False, 300)], interpreted=[(False, None), (True, None), (True, 300)])
def test_a_long_tail_is_split_and_many_queries_go_in_runs(device, padded, window, monkeypatch):
    monkeypatch.setattr(gpu_ragged, "_MOST_QUERIES", 25)
    make = Maker(1, F32, (16, 16), heads=1, group=3, device=device)
    check(make.inputs([(make.stack(30),), ()], 30, tail=600, padded=padded, window=window))


@cases("window", [], interpreted=[(None,), (70,)])
def test_a_prefill_has_only_its_tail(device, window):
    make = Maker(2, F32, (24, 16), heads=1, device=device)
    check(make.inputs([()], 100, tail=0, padded=False, softcap=2.0, window=window))


@pytest.mark.parametrize("device", DEVICES)
def test_more_parts_than_the_merge_takes_at_once(device):
    make = Maker(3, F32, (16, 16), heads=1, device=device)
    check(make.inputs([tuple(make.stack(4) for _ in range(40))]))


@pytest.mark.parametrize("device", DEVICES)
def test_recorded_launches_follow_each_update(device, monkeypatch):
    """The launches are made again with the very same arguments, as a CUDA graph makes them."""
    make, launch, launches = (
        Maker(4, F32, (16, 16), heads=8, device=device),
        triton_launch.launch,
        [],
    )
    monkeypatch.setattr(gpu_tables, "PROGRAMS", 32)  # the interpreter is slow even at spare ones
    plain, coded = make.stack(300), make.stack(20, *MIXED[:2])
    first = make.inputs([(coded,), (make.masked(plain, 0.5),)], rows=3, window=1500)
    first = replace(first, plan=GraphPlan(first.plan, rows=3))
    monkeypatch.setattr(triton_launch, "launch", lambda *x, **y: launches.append((x, y)))
    output = gpu_ragged.attend(first)
    assert len(launches) == 2

    other = make.stack(30, MIXED[1])
    for stacks in (
        first.plan.stacks[:2],
        [(plain,), (plain, other), (other,)],
        [(other,)],
        [(), ()],
    ):
        step = make.inputs(stacks, rows=3, window=1500)
        assert first.plan.tables.update(step.plan)
        for name in ("queries", "tail_keys", "tail_values"):
            getattr(first, name).copy_(getattr(step, name))
        for name in ("query_positions", "tail_positions"):
            getattr(first.layout, name).copy_(getattr(step.layout, name))
        for arguments, constants in launches:
            launch(*arguments, **constants)
        assert worst_error(step, output) < 1e-4 and output.isfinite().all()


@cases("dtype, count", [(F16, 1)], interpreted=[(BF16, 9)])
def test_the_first_use_passes_and_notices_a_wrong_table(device, dtype, count, monkeypatch):
    make = Maker(5, dtype, (32, 32), group=4, device=device)
    codings = *MIXED, ("rotated5", "rotated6")  # only levels of over 4 bits are read from the table
    inputs = make.inputs([(make.stack(9, *codings, bias=F16),)], count, window=9, sinks=True)
    monkeypatch.setattr(triton_launch, "_usable", {})
    assert gpu_ragged.handles(inputs)

    levels, *rotations = gpu_ragged.rotated_tables(32, 32, dtype, inputs.queries.device)
    monkeypatch.setattr(gpu_ragged, "rotated_tables", lambda *_: (levels.roll(1), *rotations))
    assert gpu_ragged.handles(inputs), "it is checked once"
    monkeypatch.setattr(triton_launch, "_usable", {})
    with pytest.raises(RuntimeError, match='backend="sdpa"'):
        gpu_ragged.handles(inputs)
