"""The engine says that a press changed nothing exactly where the logits are the baseline's."""

from dataclasses import dataclass

import pytest
import torch

import kvcomp
import presses
from kvcomp.engine.request import Request
from tests.support.engine import Bench
from tests.support.tiny import tiny_model

TEXT = "The quick brown fox jumps over the lazy dog. "


@dataclass
class Editing(kvcomp.Press):
    factor: float = 1
    bias: float = 0
    edits = True

    def compress(self, layer):
        bias = self.bias * (layer.positions % 2).float()
        return layer.edit(values=layer.values * self.factor, bias=bias)


def decoding(interval, size):
    return presses.DecodingPress(
        presses.KnormPress(), compression_interval=interval, target_size=size
    )


CASES = {
    "a budget above the length": (presses.KeyDiffPress(budget=500), False),
    "a budget below it": (presses.KeyDiffPress(budget=20), True),
    "an edit that saves no byte": (Editing(factor=2), True),
    "a bias": (Editing(bias=3), True),
    "an edit to the same values": (Editing(), False),
    "a residual that holds it all": (presses.KIVIPress(2, 16, residual_length=128), False),
    "a shorter residual": (presses.KIVIPress(2, 16, residual_length=16), True),
    "no key to turn": (presses.KeyRerotationPress(presses.KnormPress(budget=500)), False),
    "an interval that is never reached": (decoding(100, 30), False),
    "a target that is never reached": (decoding(2, 500), False),
    "evicting while decoding": (decoding(2, 8), True),
}


def happened(answer):
    return (answer.context.change | answer.change).happened


@pytest.mark.parametrize("chunk_size", [None, 30])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_change_is_reported_where_the_logits_differ(family, chunk_size):
    bench = Bench(tiny_model(family, "sdpa"))
    cases = {k: x for k, x in CASES.items() if not (chunk_size and x[0].having("prefill_only"))}
    plans = bench.plans(TEXT, [None, *(x for x, _ in cases.values())], chunk_size=chunk_size)
    question = bench.question("Who?")
    whole, *answers = bench.run(Request(x, question, given_answer=range(40, 46)) for x in plans)
    assert not happened(whole)
    for (name, (_, expected)), answer in zip(cases.items(), answers, strict=True):
        differs = not torch.allclose(answer.logits, whole.logits, atol=1e-4)
        assert happened(answer) == differs == expected, name


@pytest.mark.parametrize("storage", [{"in_16_bits": True}, {"bits": 4}])
def test_how_a_context_is_stored_is_not_the_work_of_its_press(storage):
    bench = Bench(tiny_model(attention="sdpa"))
    both = [presses.KeyDiffPress(budget=500), presses.KeyDiffPress(budget=20), decoding(2, 500)]
    plans = bench.plans(TEXT, both, chunk_size=30, **storage)
    assert [happened(x) for [x] in bench.ask(plans, ["Who?"], 6)] == [False, True, False]
