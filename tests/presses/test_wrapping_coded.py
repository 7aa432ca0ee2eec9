"""Wrappers that cut a layer into pieces, where entries have a bias or codes."""

import pytest

import kvcomp
import presses as p
from tests.support.coding import STEPS
from tests.support.engine import Bench

TEXT = "The ferry leaves at 7:40, and then it rains."


class Undeclared(kvcomp.SizedPress):
    def compress(self, layer):
        return STEPS["bias"](layer)


class Prefers(kvcomp.Press):
    edits = True

    def compress(self, layer):
        return STEPS["rotated"](layer).edit(bias=50.0 * (layer.positions % 10 == 3))


def test_a_block_is_scored_with_its_own_entries_bias(model):
    press = p.ComposedPress([Prefers(), p.BlockPress(p.TOVAPress(budget=6), 10)])
    [context] = Bench(model).compress(TEXT, [press])
    for segment in context.stack.all_segments():
        assert segment.positions.tolist() == [3, 13, 23, 33, 43, 49] * 2


def test_a_bias_given_to_a_chunk_is_refused_and_not_dropped(model):
    with pytest.raises(TypeError, match=r"only selects, and Undeclared changed .* bias"):
        Bench(model).compress(TEXT, [p.ChunkPress(Undeclared(0.5), 20)])
