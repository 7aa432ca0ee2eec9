"""The slips that are easy to make in a first press are named."""

import pytest
import torch

import kvcomp
import presses as p
from tests.support.runs import compress
from tests.support.tiny import random_ids

IDS = random_ids(1, 20)


class Doing(kvcomp.Press):
    def __init__(self, step):
        self.step = step

    def compress(self, layer):
        return self.step(layer)


def nan_at(layer, position):
    return torch.where(layer.positions == position, torch.nan, 1.0)


def with_note_of_all_entries(layer):
    kept = layer.keep(layer.positions < 5)
    kept.notes["score"] = layer.positions.float()
    return kept


@pytest.mark.parametrize(
    "step, message",
    [
        (lambda x: x.keep_top(x.rank(nan_at(x, 7)), 5), "NaN scores in layer 0"),
        (lambda x: x.keep_top(x.rank(nan_at(x, 7), x.edges(first=7)), 5), "NaN scores"),
        (lambda x: x.keep_top(x.rank(x.attention_sums()), 5), r"got \[2, 2, 20\]. Reduce"),
        (lambda x: x.keep_top(x.rank(x.positions, x.positions[:, 1:]), 5), "The priorities"),
        (with_note_of_all_entries, r"'score' in layer 0 has shape \[2, 20\], but its view has"),
    ],
)
def test_bad_scores_and_notes(model, step, message):
    with pytest.raises(ValueError, match=message):
        compress(model, Doing(step), IDS)


def test_a_protected_entry_needs_no_score(model):
    press = Doing(lambda x: x.keep_top(x.rank(nan_at(x, 19), x.edges(last=1)), 3))
    assert kvcomp.kept_positions(compress(model, press, IDS), 0) == [[[0, 1, 19]] * 2]


def test_nan_scores_across_layers(model):
    class Global(Doing):
        def finish(self, context):
            context.rank({i: nan_at(x, 7 if i == 2 else -1) for i, x in context.layers.items()})

    with pytest.raises(ValueError, match="NaN scores in layer 2"):
        compress(model, Global(lambda layer: layer), IDS)


def test_while_decoding_without_the_flag(model):
    class Forgetful(Doing):
        def while_decoding(self, layer):
            return layer

    with pytest.raises(kvcomp.UnsupportedError, match=r"would never run\. Set `decodes = True`"):
        compress(model, Forgetful(lambda layer: layer), IDS)


@pytest.mark.parametrize("interval, is_checked", [(8, True), (9, False)])
def test_check_press_says_if_the_press_was_never_due(interval, is_checked, capsys):
    kvcomp.check_press(p.DecodingPress(p.KnormPress(), interval, 30))
    assert ("Not checked: while_decoding" not in capsys.readouterr().out) == is_checked
