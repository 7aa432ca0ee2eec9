"""The Triton kernel for selected entries against float64: in the interpreter, and on a GPU."""

from dataclasses import fields, replace

import pytest
import torch

from kvcomp.attention.gpu import selected as gpu_selected
from kvcomp.attention.gpu import triton_launch
from kvcomp.cache.addresses import Field
from tests.support.selected import SelectedMaker, attention_error, logits_error, poisoned
from tests.support.triton_kernels import DEVICES, INTERPRETED

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ON_GPU = pytest.mark.gpu


def bound(dtype):
    """Decoded entries, turned queries and weights are each rounded to the dtype."""
    return 1e-4 if dtype == F32 else 4 * torch.finfo(dtype).eps


def check(inputs):
    dtype = inputs.queries.dtype
    assert attention_error(inputs, gpu_selected.attend(poisoned(inputs))) < bound(dtype)
    logits = gpu_selected.logits(poisoned(inputs, for_logits=True))
    assert logits_error(inputs, logits) < 4 * bound(dtype)


@pytest.fixture(autouse=True)
def _few_splits_in_the_interpreter(request, monkeypatch):
    if request.node.get_closest_marker("triton"):
        monkeypatch.setattr(gpu_selected, "PROGRAMS", 4)


@pytest.mark.parametrize(
    "device, dtype, sizes, heads, group, options",
    [
        pytest.param("cpu", F32, (21, 38), 2, 2, {"count": 2, "added": True}, marks=INTERPRETED),
        pytest.param(
            "cpu", F16, (32, 32), 1, 17, {"shared": True, "products": True}, marks=INTERPRETED
        ),
        pytest.param("cuda", BF16, (128, 128), 8, 4, {"count": 3, "shared": True}, marks=ON_GPU),
        pytest.param("cuda", F16, (64, 64), 2, 3, {"added": True, "products": True}, marks=ON_GPU),
    ],
)
def test_pages_that_straddle_segments_equal_float64(device, dtype, sizes, heads, group, options):
    make = SelectedMaker(1, dtype, sizes, heads, group, device)
    coded = make.segment(15, "min_max4", "rotated3"), make.segment(15, "rotated2", "min_max8")
    rows = [[], [make.segment(15, bias=F16), *coded]]
    rule = {"sinks": True, "softcap": 3.0}
    check(make.selected(rows, page_size=3, pages=12, tail=9, interleaved=True, **rule, **options))


@pytest.mark.parametrize("device", DEVICES)
def test_a_long_list_of_mostly_padding_and_many_recent_entries(device, monkeypatch):
    """Each of two splits has several runs, and one of them is empty."""
    monkeypatch.setattr(gpu_selected, "PROGRAMS", 2)
    make = SelectedMaker(0, F32, (16, 16), heads=1, device=device)
    inputs = make.selected([[make.segment(400, shares=[1])]], 1, 1, 3000, True, 90, padded=False)
    pages = torch.full_like(inputs.pages, -1)
    pages[..., 1000:1024], pages[..., 2100:2276] = torch.randperm(200).split([24, 176])
    check(replace(inputs, pages=pages, recent=inputs.seen - 250))


@pytest.mark.parametrize("device", DEVICES)
def test_the_same_launches_read_other_rows_and_nothing_of_an_idle_one(device, monkeypatch):
    """As a CUDA graph replays them."""
    make, launches = SelectedMaker(0, F32, (16, 16), heads=1, device=device), []
    plain, coded = make.segment(30, shares=[1]), make.segment(30, "min_max4", shares=[1])
    first = make.selected([[plain], [coded]], shared=True)
    later = make.selected([[coded], [plain]], shared=True)
    later.seen[1], later.recent[1] = 0, 0
    later.stored.lines[1, :, Field.INDPTR :] = 16  # no address
    launch = triton_launch.launch
    monkeypatch.setattr(triton_launch, "launch", lambda *x, **y: launches.append((x, y)))
    output = gpu_selected.attend(first)

    for old, new in ((first, later), (first.stored, later.stored)):
        for field in fields(old):
            if isinstance(getattr(old, field.name), torch.Tensor):
                getattr(old, field.name).copy_(getattr(new, field.name))
    for arguments, constants in launches:
        launch(*arguments, **constants)
    assert attention_error(later, output) < 1e-4


@ON_GPU
def test_entries_are_read_from_pinned_host_memory():
    make = SelectedMaker(0, BF16, (128, 128), heads=8, group=4, device="cuda")
    row = [
        replace(x, columns={name: column.cpu().pin_memory() for name, column in x.columns.items()})
        for x in (make.segment(200), make.segment(200, "min_max4", "min_max4"))
    ]
    inputs = make.selected([row], page_size=8, pages=30, shared=True)
    assert attention_error(inputs, gpu_selected.attend(inputs)) < bound(BF16)


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_use_passes_and_notices_a_wrong_table(device, monkeypatch):
    monkeypatch.setattr(gpu_selected, "_storages", lambda needed, _: tuple(needed))
    monkeypatch.setattr(gpu_selected, "PROGRAMS", 1)
    make = SelectedMaker(0, F16, (16, 16), heads=1, device=device)
    inputs = make.selected([[make.segment(9, "plain", "rotated5")]], shared=True, sinks=True)
    monkeypatch.setattr(triton_launch, "_usable", {})
    assert gpu_selected.handles(inputs)

    levels, *rotations = gpu_selected.rotated_tables(16, 16, F16, inputs.queries.device)
    monkeypatch.setattr(gpu_selected, "rotated_tables", lambda *_: (levels.roll(1), *rotations))
    assert gpu_selected.handles(inputs), "it is checked once"
    monkeypatch.setattr(triton_launch, "_usable", {})
    with pytest.raises(RuntimeError, match='backend="sdpa"'):
        gpu_selected.handles(inputs)
