"""A press is applied whole, or refused: in wrappers, in sweeps and wherever it is held."""

from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import kvcomp
import presses as p
from tests.support.engine import Bench
from tests.support.runs import compress, kept_sets

IDS = torch.randint(4, 200, (1, 80), generator=torch.Generator().manual_seed(0))
TEXT = "The ferry leaves at 7:40 from pier 3, and bicycles ride for free."


class Halving(p.KeyDiffPress):
    edits = True

    def compress(self, layer):
        return super().compress(layer.edit(values=layer.values / 2))


class Finishing(p.KeyDiffPress):
    def finish(self, context):
        context.layers[0] = context.layers[0].keep(context.layers[0].positions > 9)


class Reversing(p.KeyDiffPress):
    def rank(self, layer):
        return layer.rank(-self.scores(layer))


class HalvingGates(p.FastKVzipPress):
    def compress(self, layer):
        return layer.edit(values=layer.values / 2)


BY_RANK = [p.AdaKVPress, p.BlockPress]
BY_SCORES = [
    p.ChunkKVPress, p.EntropyGatedChunkKVPress, p.CriticalKVPress, p.CriticalAdaKVPress,
    p.LUKVPress, p.CAMPress, partial(p.DMSPress, threshold=0),
]  # fmt: skip


@pytest.mark.parametrize("wrap", BY_RANK + BY_SCORES)
def test_a_wrapper_refuses_a_scorer_whose_own_step_it_would_drop(wrap):
    patched = p.KeyDiffPress(0.5)
    patched.compress = lambda layer: layer
    dropped = [(Halving(), "compress"), (patched, "compress"), (HalvingGates(), "compress")]
    dropped += [(Finishing(), "finish")] + [(Reversing(), "rank")] * (wrap in BY_SCORES)
    for scorer, step in dropped:
        with pytest.raises(TypeError, match=f"own `{step}` would not run"):
            wrap(scorer)
    wrap(p.FastKVzipPress())


@pytest.mark.parametrize("wrap", BY_RANK)
def test_a_scorers_own_rank_is_followed(model, wrap):
    own, plain = (compress(model, wrap(x(0.5)), IDS) for x in (Reversing, p.KeyDiffPress))
    assert not set(kept_sets(model, own)[0][0]) <= set(kept_sets(model, plain)[0][0])


@pytest.mark.parametrize("wrap", [p.CriticalKVPress, partial(p.ChunkKVPress, chunk_length=2)])
def test_a_scorers_own_quota_is_followed(model, wrap):
    kept = kept_sets(model, compress(model, wrap(p.PyramidKVPress(0.5, 4, beta=2)), IDS))
    assert [len(heads[0]) for heads in kept.values()] == [60, 40, 20]


def test_a_decoding_press_runs_its_scorers_own_compress(model):
    def logits(scorer):
        press = p.DecodingPress(scorer, 1, 30)
        cache = compress(model, press, IDS[:, :78])
        with press(model):
            return [model(x, past_key_values=cache).logits for x in IDS[:, 78:].split(1, 1)][-1]

    assert (logits(Halving()) - logits(p.KeyDiffPress())).abs().max() > 0.1
    with pytest.raises(TypeError, match="own `finish` would not run"):
        p.DecodingPress(Finishing())


def test_chunks_do_not_drop_an_undeclared_edit(model):
    class Undeclared(Halving):
        edits = False

    with pytest.raises(TypeError, match="Undeclared changed keys or values"):
        compress(model, p.ChunkPress(Undeclared(0.5), 40), IDS)


def test_a_subclass_of_a_sequence_keeps_its_own_finish():
    class Late(p.ComposedPress):
        finish = Finishing.finish

    with pytest.raises(TypeError, match="Late acts after the whole prefill"):
        p.MergingPress(Late([p.KnormPress(0.5)]))


@dataclass
class Holder(kvcomp.Press):
    held: object

    def compress(self, layer):
        return layer


@dataclass
class Stage:
    press: object


HOLDERS = [
    lambda x: Holder({"first": x}),
    lambda x: Holder([(0, [x])]),
    lambda x: Holder({0: SimpleNamespace(press=x)}),
    lambda x: Holder(Stage(x)),
    lambda x: Holder(partial(x.compress)),
    lambda x: type("InClass", (Holder,), {"inner": x})(None),
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_a_press_is_checked_wherever_it_is_held(model, hold):
    for inner, when in ((p.RKVPress(), "while decoding"), (p.KVzipPress(0.5), "after the whole")):
        with pytest.raises(kvcomp.UnsupportedError, match=f"acts {when}"):
            compress(model, hold(inner), IDS)


def test_a_press_may_refer_to_what_holds_it():
    inner = p.KnormPress()
    inner.parent = outer = Holder({"inner": inner})
    assert [type(x) for x in outer.walk()] == [Holder, p.KnormPress]


@dataclass
class Channel(kvcomp.ScorerPress):
    channel: int = 0
    per_token = True

    def score(self, layer):
        return layer.values[..., self.channel]


def test_two_scorers_do_not_read_each_others_stored_scores(model):
    compress(model, p.ComposedPress([Channel(0.2), Channel(0.5)]), IDS)
    with pytest.raises(kvcomp.UnsupportedError, match="two Channel with different settings"):
        compress(model, p.ComposedPress([Channel(0.2), Channel(0.5, channel=1)]), IDS)


@dataclass
class Writing(kvcomp.Press):
    press: object

    def compress(self, layer):
        if isinstance(self.press, kvcomp.ScorerPress):
            self.press.scores(layer)[:, 10:30] = 1e9
        return layer

    def finish(self, context):
        if isinstance(self.press, p.KVzipPress):
            self.press.scores(context)[0][:, 10:30] = 1e9
        context.token_ids[10:] = 5


@pytest.mark.parametrize("victim", [p.KeyDiffPress(0.75), p.KVzipPress(0.75)])
def test_a_press_that_writes_to_its_scores_changes_no_other_cell(model, victim):
    writer = Writing(replace(victim, compression_ratio=0.5))
    [alone] = Bench(model).compress(TEXT, [victim])
    beside = Bench(model).compress(TEXT, [writer, writer, victim])[-1]
    assert beside.stack.segments(0)[0].positions.equal(alone.stack.segments(0)[0].positions)
