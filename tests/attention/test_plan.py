"""The plan and its pieces. It is prepared once for a batch, and a kernel chosen once for a call."""

import gc
import weakref
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from kvcomp.attention import backend
from kvcomp.attention.backend import FASTEST, attend
from kvcomp.attention.cpu import records
from kvcomp.attention.plan import AttentionPlan, cut_into_pieces
from kvcomp.cache.addresses import Field
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.request import Request
from tests.support.engine import Bench
from tests.support.ragged import LAYERS, Maker, worst_error
from tests.support.runs import headwise


@pytest.fixture
def make():
    return Maker(0, torch.float32, (16, 16))


def spy_on(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def test_the_pieces_give_each_query_every_split_of_each_of_its_segments_once(make):
    whole, coded = make.stack(30), make.stack(9, ("min_max4", "min_max4"), ("plain", "plain"))
    stacks = [(whole,), (), (coded, whole), (make.masked(whole, 0.5), coded)]
    table, per_row, splits = AttentionPlan(stacks).table, 6, 3
    found = Counter()
    for piece in cut_into_pieces(table.segments, [splits] * len(table.segments), per_row, 4):
        assert piece.splits == splits
        positions = table.lines[piece.segment, -1, Field.POSITIONS]
        for query in range(piece.first_query, min(piece.first_query + 4, piece.sharers * per_row)):
            row = table.rows[piece.first_sharer + query // per_row]
            found[row, query % per_row, positions, piece.split] += 1
    assert found == Counter(
        (row, query, segment.positions.data_ptr(), split)
        for row, own in enumerate(stacks)
        for stack in own
        for segment in stack.layers[LAYERS[-1]]
        for query in range(per_row)
        for split in range(splits)
    )


def test_steps_share_one_plan_and_the_layers_of_a_step_one_choice_of_kernel(model):
    bench = Bench(model)
    contexts = [bench.compress(f"{row} " * 9, [headwise()])[0] for row in range(2)]

    def counts(steps):
        decoding = bench.decoding(steps, eos_token_id=None)
        with spy_on(records, "prepare") as prepare, spy_on(backend, "_choose_kernel") as choose:
            bench.run(Request(x, bench.question("Who?"), decoding) for x in contexts)
        return prepare.call_count, choose.call_count

    (prepared, chosen), longer = counts(3), counts(7)
    assert prepared and longer == (prepared, chosen + 4)


def test_a_layer_of_another_kind_gets_its_own_kernel(make):
    """SDPA's kernel takes the first, and knows no window, cap or gradient."""
    first = make.inputs([(make.stack(50),)], 3)
    for rule in ({}, {"window": 700}, {"softcap": 2.0}):
        inputs = replace(first, rule=replace(first.rule, **rule))
        assert worst_error(inputs, attend(inputs, "sdpa")) < 1e-4
    assert not attend(first, FASTEST).requires_grad
    learning = replace(first, queries=first.queries.clone().requires_grad_())
    assert attend(learning, FASTEST).requires_grad


def test_a_later_layer_whose_entries_do_not_fit_is_never_read(make):
    narrow = Maker(0, torch.float32, (8, 8)).segment(9)
    inputs = make.inputs([(SegmentStack({1: (narrow,), 3: (make.segment(9),)}),)])
    assert worst_error(inputs, attend(inputs, FASTEST)) < 1e-4
    with pytest.raises(ValueError, match="entries of layer 1 differ from its new ones"):
        attend(replace(inputs, layer=1), FASTEST)


def test_a_context_is_freed_with_its_plan_and_needs_no_garbage_collector(make):
    inputs = make.inputs([(make.masked(make.stack(9), 0.5),)])
    attend(inputs, FASTEST)
    alive = weakref.ref(inputs.plan.stacks[0][0].layers[inputs.layer][0].keys)
    gc.disable()
    try:
        del inputs
        assert alive() is None
    finally:
        gc.enable()
