"""Checks are put off to the end of a layer. Their errors are as if they had not been."""

from dataclasses import dataclass

import pytest
import torch

import presses as p
from kvcomp.engine import prefill
from kvcomp.errors import Failure
from tests.support.engine import Bench

TEXT = "The ferry leaves at 7:40."


@dataclass
class NanInLayerOne(p.KnormPress):
    def score(self, layer):
        return super().score(layer) * (torch.nan if layer.index == 1 else 1)


class TripsOverNan(NanInLayerOne):
    def compress(self, layer):
        int(self.scores(layer).max())  # "cannot convert float NaN to integer"
        return layer


class FallsBack(NanInLayerOne):
    def compress(self, layer):
        try:
            return super().compress(layer)
        except ValueError:
            return layer.keep(layer.positions < 2)


def test_every_cell_that_shares_a_bad_score_fails_and_no_other(model):
    presses = [NanInLayerOne(0.2), p.KnormPress(0.5), p.AdaKVPress(NanInLayerOne(0.5))]
    bench = Bench(model, keep_going=True)
    first, good, last = prefill.compress(bench.engine.runtime, bench.plans(TEXT, presses))
    for failure in (first, last):
        assert "NanInLayerOne.score, in layer 1, returned NaN" in failure.message
    assert not isinstance(good, Failure)


def test_the_cause_is_named_and_not_what_follows_from_it(model):
    with pytest.raises(ValueError, match=r"TripsOverNan\.score, in layer 1, returned NaN"):
        Bench(model).compress(TEXT, [TripsOverNan(0.5)])


def test_a_press_can_catch_the_error(model):
    [context] = Bench(model).compress(TEXT, [FallsBack(budget=5)])
    assert context.stack.entries == 2 * (5 + 2 + 5)
