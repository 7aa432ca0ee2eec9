"""What a press costs in work and in memory, beyond the entries that it keeps."""

import gc

import pytest
import torch
from torch.overrides import TorchFunctionMode

import kvcomp
import presses as p
from tests.presses.test_conformance import CASES, name
from tests.support.engine import Bench
from tests.support.marks import slow_unless
from tests.support.runs import compress, left_pad
from tests.support.tiny import tiny_tokenizer

IDS = torch.randint(4, 200, (1, 800), generator=torch.Generator().manual_seed(0))
ONE_OF_EACH = {
    (type(press), press.query_selector is None): (press,)
    for press, _ in CASES
    if not press.having("needs_question")
}


def takes_its_own_way(case):
    """Through the engine. Plain scorers all take one, for which SnapKV stands."""
    [press] = case
    return type(press) is p.SnapKVPress or press.has_finish or press.edits


def live_tensors():
    return sum(issubclass(type(x), torch.Tensor) for x in gc.get_objects())


@pytest.mark.filterwarnings("ignore:Keys that")
@pytest.mark.parametrize("case", slow_unless(takes_its_own_way, ONE_OF_EACH.values()), ids=name)
@pytest.mark.slow
def test_no_tensor_waits_for_the_garbage_collector(model, case):
    [press], tokenizer = case, tiny_tokenizer()
    bench = Bench(model, tokenizer)
    if (
        press.having("edits") or press.query_selector
    ):  # levels and rotations are made once, and kept
        bench.compress("The ferry leaves at 7:40. " * 2, [press])
    gc.disable()
    gc.freeze()  # so that only what is new is counted
    try:
        with press(model, tokenizer=tokenizer):
            model(IDS[:, :60])
        bench.ask(bench.compress("The ferry leaves at 7:40. " * 2, [press, press]), ["When?"], 4)
        assert live_tensors() == 0
    finally:
        gc.unfreeze()
        gc.enable()


class Elements(TorchFunctionMode):
    """Counts the elements of the tensors that torch returns."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.count += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


def test_blocks_under_a_budget_are_linear(model):
    counts = []

    class Counted(kvcomp.Press):
        def compress(self, layer):
            if layer.index == 0:
                with Elements() as elements:
                    p.BlockPress(p.KnormPress(budget=4), 8).compress(layer)
                counts.append(elements.count)
            return layer

    for length in (200, 800):
        compress(model, Counted(), IDS[:, :length])
    assert counts[1] < 4.2 * counts[0]


def test_a_sweep_does_not_hold_each_blocks_candidates(model):
    held = []

    class Counted(p.BlockPress):
        def compress(self, layer):
            kept = super().compress(layer)
            held.append(len(layer._inputs.memo.results))
            return kept

    Bench(model).compress("ferry " * 20, [Counted(p.KnormPress(budget=8), 16), None])
    assert held == [0, 0, 0]


@pytest.mark.parametrize("inner", [p.KnormPress(budget=40), p.AdaKVPress(p.KnormPress(0.5))])
def test_rerotated_bytes_do_not_depend_on_the_batch(model, inner):
    press, bench, texts = p.KeyRerotationPress(inner), Bench(model), ["Pier 3.", "ferry " * 20]
    alone = [bench.compress(text, [press])[0].cache_bytes for text in texts]
    together = bench.ask([bench.plans(text, [press])[0] for text in texts], ["When?"], 2)
    assert [answers[0].context.cache_bytes for answers in together] == alone

    def stored(*rows):
        ids, mask = left_pad(rows)
        return kvcomp.cache_bytes(compress(model, press, ids, attention_mask=mask))

    short, long = IDS[0, :20], IDS[0, :120]
    assert stored(short, long) <= stored(short) + stored(long)
