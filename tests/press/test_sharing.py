"""A press stores beside other cells what it stores alone, whatever it or they do on the way."""

import copy
from dataclasses import dataclass

import pytest
import torch

import kvcomp
from presses import ComposedPress, ExpectedAttentionPress
from tests.support.engine import Bench

CONTEXT = "The quick brown fox jumps over the lazy dog, twice, and then goes home."


@dataclass(slots=True)
class Channel(kvcomp.ScorerPress):
    channel: int = 0

    def score(self, layer):
        return layer.keys[..., self.channel]


class Noting(kvcomp.ScorerPress):
    def score(self, layer):
        layer.notes["norm"] = layer.values.norm(dim=-1)
        return layer.keys[..., 0]

    def finish(self, context):
        for index, layer in context.layers.items():
            context.layers[index] = layer.keep_top(layer.rank(layer.notes["norm"]), 5)


class TwoStages(kvcomp.SizedPress):
    def compress(self, layer):
        return layer

    @kvcomp.shared
    def centres(self, context):
        return {index: x.keys.mean(1, keepdim=True) for index, x in context.layers.items()}

    def finish(self, context):
        for index, x in context.layers.items():
            context.layers[index] = x.keep_top(x.rank(x.keys[..., 0]), 2 * self.quota(x))
        centres = self.centres(context)
        for index, x in context.layers.items():
            distances = (x.keys - centres[index]).norm(dim=-1)
            context.layers[index] = x.keep_top(x.rank(distances), self.quota(x))


class Noisy(kvcomp.ScorerPress):
    def score(self, layer):
        return torch.rand(layer.positions.shape)


class Writing(kvcomp.Press):
    def __init__(self, name):
        self.name = name

    def compress(self, layer):
        getattr(layer, self.name).mul_(-3)
        return layer


class ByQueryPosition(kvcomp.ScorerPress):
    def score(self, layer):
        return layer.query_positions.expand_as(layer.positions)


class Remembering(kvcomp.ScorerPress):
    first = None

    def score(self, layer):
        if layer.index == 0:
            self.first = layer.values.norm(dim=-1)
        return self.first


def kept(model, presses):
    bench = Bench(model)
    plans = bench.plans(CONTEXT, copy.deepcopy(presses), seed=0)
    stack = bench.engine._now(plans)[-1].stack
    return [stack.segments(index)[0].positions.tolist() for index in stack.layers]


@pytest.mark.parametrize(
    "other, press",
    [
        (Channel(0.5, channel=0), Channel(0.5, channel=1)),
        (Noting(0.25), Noting(0.5)),
        (TwoStages(0.5), TwoStages(0.8)),
        (Noisy(0.5), ComposedPress([Noisy(0.25), Noisy(0.5)])),
        (Writing("queries_before_rope"), ExpectedAttentionPress(0.5)),
        (Writing("query_positions"), ByQueryPosition(0.5)),
        (Remembering(0.25), Remembering(0.5)),
    ],
)
def test_a_press_keeps_beside_another_what_it_keeps_alone(model, other, press):
    alone = kept(model, [press])
    assert kept(model, [other, press]) == alone


def test_a_press_cannot_write_to_the_models_weights(model):
    before = copy.deepcopy(model.state_dict())
    kept(model, [Writing("output_projection")])
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_press_that_keeps_changing_itself_is_warned_of(model):
    bench, presses = Bench(model), [None, Remembering(0.5)]
    bench.compress(CONTEXT, presses)
    with pytest.warns(UserWarning, match="keeps changing self.first"):
        bench.compress(CONTEXT, presses)
