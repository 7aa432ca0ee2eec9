"""A press stores beside other cells what it stores alone, whatever it or they do on the way."""

import copy
import ctypes
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import kvcomp
from kvcomp.engine.request import Request
from presses import ComposedPress, DecodingPress, ExpectedAttentionPress, KnormPress, KVzipPress
from tests.support.engine import Bench
from tests.support.pretend import PretendCuda
from tests.support.runs import compress
from tests.support.tiny import random_ids, tiny_model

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
    stack = bench.run([Request(plan) for plan in plans])[-1].context.stack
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


def test_a_press_that_keeps_changing_itself_is_refused(model):
    bench, presses = Bench(model), [None, Remembering(0.5)]
    bench.compress(CONTEXT, presses)
    with pytest.raises(ValueError, match=r"Remembering keeps changing self\.first"):
        bench.compress(CONTEXT, presses)


def test_rows_of_a_batch_cannot_read_each_others_state(model):
    compress(model, Remembering(0.5), random_ids(1, 20))
    with pytest.raises(ValueError, match=r"Remembering keeps changing self\.first"):
        compress(model, Remembering(0.5), random_ids(2, 20))


def by_address(tensor):
    ctypes.memset(tensor.data_ptr(), 0, 8)


UNCOUNTED_WRITES = {
    "numpy": lambda x: np.negative(x.numpy(), out=x.numpy()),
    "data": lambda x: x.data[-1, ..., 1:3].copy_(x[-1, ..., 1:3].flip(-1)),
    "dlpack": lambda x: torch.from_dlpack(x).select(-1, 0).select(0, 0).add_(1),
    "kernel": by_address,
}


class Scribbling(kvcomp.ScorerPress):
    def __init__(self, name, write):
        super().__init__(0.5)
        self.name, self.write = name, write

    def score(self, layer):
        if layer.index == 1:
            self.write(getattr(layer, self.name))
        return layer.values[..., 0]


class ScribblingLater(Scribbling):
    def compress(self, layer):
        return layer

    def finish(self, context):
        self.score(context.layers[1])


@pytest.mark.parametrize(
    "kind, name, way",
    [
        *((Scribbling, "keys", way) for way in UNCOUNTED_WRITES),
        *((Scribbling, x, "data") for x in ("values", "positions", "queries", "hidden_states")),
        *((ScribblingLater, x, "numpy") for x in ("values", "positions")),
    ],
)
def test_a_write_that_torch_does_not_count_is_named(model, kind, name, way):
    press = ComposedPress([kind(name, UNCOUNTED_WRITES[way])])
    with pytest.raises(RuntimeError, match=rf"Press wrote to layer\.{name} in layer 1"):
        Bench(model).compress(CONTEXT, [press, KnormPress(0.5)])


def test_a_sweep_parts_a_press_that_writes_from_the_others(model, fallbacks):
    """The second write undoes the first, after the press between them has read it."""
    negating = Scribbling("values", UNCOUNTED_WRITES["numpy"])
    presses = [negating, Scribbling("values", len), negating.resized(0.25)]
    bench = Bench(model, keep_going=True)
    for press, context in zip(presses, bench.compress(CONTEXT, presses), strict=True):
        [alone] = bench.compress(CONTEXT, [press])
        assert context.kept_fraction < 1
        for name in ("positions", "values"):
            ours, own = (x.stack.segments(1)[0].columns[name] for x in (context, alone))
            assert ours.equal(own)
    assert "Scribbling wrote to layer.values" in fallbacks[0]


def test_a_gpu_finds_such_a_write_with_no_wait_for_each_layer():
    waits = []
    with PretendCuda() as cuda:
        cuda.read_by_reference()
        for layers in (2, 5):
            bench = Bench(tiny_model(attention="sdpa", num_hidden_layers=layers).to("cuda"))
            bench.compress(CONTEXT, [Channel(0.5), KnormPress(0.5)])
            with cuda.counting() as counts:
                bench.compress(CONTEXT, [Channel(0.5), KnormPress(0.5)])
            waits.append(counts.waits.total())
        with pytest.raises(RuntimeError, match=r"Scribbling wrote to layer\.keys in layer 1"):
            bench.compress(CONTEXT, [Scribbling("keys", UNCOUNTED_WRITES["data"]), KnormPress(0.5)])
    assert waits[0] == waits[1]


class Meddling(KnormPress):
    when = "prepare"

    def meddle(self, model, now):
        if now == self.when:
            model.model.layers[2].mlp.up_proj.weight.data[3, 5] += 1

    def prepare(self, model):
        self.meddle(model, "prepare")

    def score(self, layer):
        self.meddle(layer.model, "decoding" if layer.new_tokens < layer.seen else "prefill")
        return super().score(layer)


@pytest.mark.parametrize("when", ["prepare", "prefill", "decoding"])
def test_a_write_to_the_model_ends_a_sweep_before_any_answer(model, when):
    weights, press = copy.deepcopy(model.state_dict()), Meddling(0.5)
    press.when = when
    press = DecodingPress(press.resized(), 1, 8) if when == "decoding" else press
    bench = Bench(model, keep_going=True)
    asked = bench.question("Who?"), bench.decoding(3)
    requests = [Request(plan, *asked) for plan in bench.plans(CONTEXT, [None, press])]
    message = "Meddling changed the model's weights"
    with pytest.raises(RuntimeError, match=message):
        next(iter(bench.engine.generate(requests)))
    with pytest.raises(RuntimeError, match=message):  # as would the sweep's next job
        Bench(model, keep_going=True).compress(CONTEXT, [None])
    model.load_state_dict(weights)
    assert Bench(model, keep_going=True).compress(CONTEXT, [None])


@pytest.mark.parametrize(
    "change, what",
    [
        (lambda module: module.register_forward_hook(lambda _, __, x: (2 * x[0], x[1])), "hooks"),
        (lambda module: setattr(module, "scaling", 1.0), "attribute scaling"),
    ],
)
@pytest.mark.parametrize("has_own_hook", [False, True])
def test_so_does_a_hook_or_a_setting_that_a_press_leaves(model, change, what, has_own_hook):
    if has_own_hook:
        calls = itertools.count()
        model.model.norm.register_forward_hook(lambda _, __, x: x + 0 * next(calls))
        assert Bench(model, keep_going=True).compress(CONTEXT, [None, Channel(0.5)])
    press = KnormPress(0.5)
    press.prepare = lambda own: change(own.model.layers[1].self_attn)
    with pytest.raises(RuntimeError, match=f"KnormPress changed the model's {what}"):
        Bench(model, keep_going=True).compress(CONTEXT, [None, press])


def test_built_in_presses_have_nothing_read_again(model, monkeypatch):
    monkeypatch.setattr("kvcomp.engine.isolation.keys", None)
    presses = [ExpectedAttentionPress(0.5), ComposedPress([KnormPress(0.5), KVzipPress(0.5)])]
    contexts = Bench(model, keep_going=True).compress(CONTEXT, presses)
    assert all(context.kept_fraction < 0.6 for context in contexts)
