"""A size that is assigned, or given to `resized`, is used or refused."""

import copy

import pytest
import torch

import presses as p
from tests.presses.test_conformance import CASES, name
from tests.support.runs import compress, kept_sets
from tests.support.tiny import tiny_tokenizer

IDS = torch.randint(4, 200, (1, 80), generator=torch.Generator().manual_seed(0))
# A selector's size is of what it reads: see test_selectors.py.
ONE_OF_EACH = {type(press): (press,) for press, _ in CASES if press.query_selector is None}
ONE_OF_EACH[p.DuoAttentionPress] = (p.DuoAttentionPress(0.5),)
del ONE_OF_EACH[p.FinchPress], ONE_OF_EACH[p.FastVPress]  # these need a question


def held(model, press):
    """The mean length of a head, after the prefill and the steps that a decoding press needs."""
    with press(model, tokenizer=tiny_tokenizer()):
        cache = model(IDS).past_key_values
        for token in IDS[0, : 6 * press.decodes]:
            model(token.view(1, 1), past_key_values=cache)
    heads = [head for layer in kept_sets(model, cache).values() for head in layer]
    return sum(map(len, heads)) / len(heads)


@pytest.mark.parametrize("size, value", [("compression_ratio", 0.85), ("budget", 12)])
@pytest.mark.parametrize("case", ONE_OF_EACH.values(), ids=name)
def test_an_assigned_size_is_used_or_refused(model, case, size, value):
    press = copy.deepcopy(case[0])
    try:
        setattr(press, size, value)
    except AttributeError as error:
        assert f"{type(press).__name__} has no {size} to set. Set " in str(error)
    else:
        assert held(model, press) == pytest.approx(12, abs=2.5)


def test_a_size_takes_the_place_of_the_other_kind(model):
    press = p.FastVPress(0, budget=4)
    press.compression_ratio = 0.5
    assert (press.compression_ratio, press.budget) == (0.5, None)
    with pytest.raises(ValueError, match="share removed"):
        press.compression_ratio = 1.5
    cake = p.CAKEPress(20, window_size=4)
    cake.compression_ratio = 0
    assert len(kept_sets(model, compress(model, cake, IDS))[0][0]) == 80


def test_a_subclass_may_have_a_size_of_its_own():
    class Own(p.SimLayerKVPress):
        def __init__(self, budget):
            self.budget = budget

    assert Own(3).budget == 3


def test_decoding_presses_are_resized():
    fixed, growing = (x(p.KnormPress()) for x in (p.CAMPress, p.CompressionRatioDecodingPress))
    assert (fixed.resized(budget=16).target(100), fixed.target(100)) == (16, 2048)
    assert (growing.resized(0.9).target(100), growing.target(100)) == (10, 50)
    with pytest.raises(TypeError, match="takes a budget"):
        fixed.resized(0.5)
    with pytest.raises(TypeError, match="takes a ratio"):
        growing.resized(budget=16)
