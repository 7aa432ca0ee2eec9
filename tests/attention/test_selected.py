"""Attention over selected entries: the reference and the CPU kernel against float64."""

from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad

from kvcomp.attention import selected as reference
from kvcomp.attention.backend import FASTEST, selected_kernel
from kvcomp.attention.cpu import selected as cpu_selected
from kvcomp.attention.cpu.records import BATCH, MOST_QUERIES
from kvcomp.cache.addresses import Field
from tests.support.selected import SelectedMaker, attention_error, logits_error, poisoned

both = pytest.mark.parametrize("kernel", [reference, cpu_selected], ids=["reference", "cpu"])


def check(kernel, inputs, tolerance=1e-5):
    assert attention_error(inputs, kernel.attend(poisoned(inputs))) < tolerance
    assert logits_error(inputs, kernel.logits(poisoned(inputs, for_logits=True))) < 1e-4


def mixed_rows(make):
    """With a row that has only a tail, and a segment that has nothing for the first head."""
    first = [make.segment(90), make.segment(50, "min_max4", "rotated3", bias=torch.float16)]
    last = [make.segment(30, "rotated4", "min_max3", shares=[0, 1]), make.segment(9)]
    return [first, [], last]


@pytest.mark.parametrize(
    "options",
    [
        {"page_size": 1, "pages": 90, "interleaved": True},
        {"page_size": 16, "pages": 12, "padded": False, "recent": 0},
        {"page_size": 70, "pages": 3, "shared": True, "added": True},
        {"page_size": 3, "pages": 40, "count": 3, "sinks": True, "softcap": 3.0, "added": True},
        {"page_size": 5, "pages": 30, "products": True, "softcap": 3.0, "recent": 60},
    ],
    ids=["entries", "all pages", "shared", "rule", "products"],
)
def test_only_the_chosen_entries_are_read(options):
    make = SelectedMaker(0, torch.float32, (64, 64))
    inputs = make.selected(mixed_rows(make), **options)
    for kernel in (reference, cpu_selected):
        check(kernel, inputs)


@pytest.mark.parametrize(
    ("dtype", "sizes", "codings", "tolerance"),
    [
        (torch.float32, (24, 40), ("plain", "float16"), 1e-5),
        (torch.float32, (24, 40), ("min_max2", "rotated6"), 1e-5),
        (torch.float32, (128, 80), ("rotated3_bare", "min_max8"), 1e-5),
        (torch.bfloat16, (128, 64), ("min_max5", "plain"), 2**-8),
        (torch.float16, (16, 16), ("plain", "plain"), 2**-11),
    ],
)
def test_the_kernel_reads_any_type_size_and_coding(dtype, sizes, codings, tolerance):
    make = SelectedMaker(1, dtype, sizes)
    rows = [[make.segment(120, *codings, bias=torch.float32)]]
    check(cpu_selected, make.selected(rows, pages=30), tolerance)


@both
def test_balanced_keys_and_values_are_read(kernel):
    make = SelectedMaker(2, torch.float32, (64, 64))
    segment = make.balanced(make.balanced(make.segment(120, "min_max4", "min_max3")), "values")
    check(kernel, make.selected([[segment]], pages=30, softcap=5.0))


@pytest.mark.parametrize("page_size", [1, 3 * BATCH])
def test_a_list_may_be_longer_than_a_batch(page_size):
    make = SelectedMaker(3, torch.float32, (16, 16), heads=1, group=1)
    rows = [[make.segment(BATCH + 300, shares=[1]), make.segment(400, "rotated4", "rotated4")]]
    pages = 3 * BATCH // page_size
    inputs = make.selected(rows, page_size=page_size, pages=pages, padded=page_size == 1)
    assert reference.logits(inputs).isfinite().sum() > BATCH
    check(cpu_selected, inputs)
    check(cpu_selected, replace(inputs, recent=inputs.recent * 0))


def test_queries_that_share_a_list_stop_at_their_own_recent_entries():
    make = SelectedMaker(4, torch.float32, (16, 16), heads=1, group=3)
    count = MOST_QUERIES // 3 + 2
    inputs = make.selected([[make.segment(70)]], count, page_size=1, padded=False)
    every = torch.arange(inputs.stored.places.shape[2])
    check(cpu_selected, replace(inputs, pages=every.expand(1, 1, 3, count, -1)))


@both
def test_a_group_that_shares_pages_may_weigh_them_apart(kernel):
    make = SelectedMaker(5, torch.float32, (16, 16))
    inputs = make.selected([[make.segment(40)]], added=True, padded=False)
    inputs.added[..., 0] = -torch.inf
    check(kernel, replace(inputs, pages=inputs.pages[:, :, :1].expand_as(inputs.pages)))


@both
def test_a_query_that_reads_nothing_gives_zeros(kernel):
    make = SelectedMaker(6, torch.float32, (16, 16))
    inputs = make.selected([[make.segment(40)]], recent=0)
    for pages in (inputs.pages[..., :0], torch.full_like(inputs.pages, -1)):
        assert not kernel.attend(replace(inputs, pages=pages)).any()


def test_the_segments_of_an_idle_row_are_never_followed():
    make = SelectedMaker(7, torch.float32, (64, 64))
    inputs = make.selected(mixed_rows(make))
    inputs.seen[0] = inputs.recent[0] = 0
    expected = cpu_selected.attend(inputs)
    inputs.stored.lines[0, :, Field.INDPTR :] = 8
    inputs.stored.counts[0] = inputs.stored.places[0] = 2**30
    assert torch.equal(cpu_selected.attend(inputs), expected) and not expected[0].any()
    assert cpu_selected.logits(inputs)[0].isneginf().all()


def test_the_result_depends_neither_on_threads_nor_on_other_rows():
    make = SelectedMaker(8, torch.float32, (24, 40))
    inputs = make.selected(mixed_rows(make), pages=30, padded=False)
    expected = cpu_selected.attend(inputs)
    torch.set_num_threads(3)
    try:
        assert torch.equal(cpu_selected.attend(inputs), expected)
    finally:
        torch.set_num_threads(1)
    inputs.queries[0] = inputs.tail_values[inputs.tail_rows[0]] = torch.nan
    assert torch.equal(cpu_selected.attend(inputs)[1:], expected[1:])


def test_the_reference_serves_what_the_kernel_cannot():
    make = SelectedMaker(9, torch.float32, (16, 16))
    inputs = make.selected([[make.segment(40)]], added=True)
    assert selected_kernel(inputs, FASTEST) is cpu_selected
    assert selected_kernel(inputs, "sdpa") is reference
    with forward_ad.dual_level():
        others = [
            replace(inputs, stored=replace(inputs.stored, lines=None)),
            replace(inputs, queries=inputs.queries.double()),
            replace(inputs, added=inputs.added.clone().requires_grad_()),
            replace(inputs, added=forward_ad.make_dual(inputs.added, inputs.added.clone())),
        ]
        assert [selected_kernel(x, FASTEST) for x in others] == [reference] * len(others)
