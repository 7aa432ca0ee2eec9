"""`check_press` notices each fault of a selector, and passes those that have none."""

from dataclasses import dataclass, replace

import pytest
import torch

import kvcomp
import presses as p
from tests.support.marks import slow_after
from tests.support.selecting import MeanPages
from tests.support.tiny import tiny_model, tiny_tokenizer


def scores_of(step):
    return torch.einsum("bhgqd,bhpd->bhgqp", step.queries, step.index["mean"])


class Waiting(MeanPages):
    def select(self, step):
        return step.top(scores_of(step), int(step.budget.max()))


class Masking(MeanPages):
    def index(self, pages):
        return {"mean": pages.keys[pages.keys.isfinite()].view_as(pages.keys).mean(3)}


class OnTheCPU(MeanPages):
    def select(self, step):
        return step.top((scores := scores_of(step)) + torch.arange(scores.shape[4]))


class Drawing(MeanPages):
    def select(self, step):
        return step.top(torch.rand_like(scores_of(step)))


class Remembering(MeanPages):
    def select(self, step):
        self.last = scores_of(step)
        return step.top(self.last)


class KnowingItsSize(MeanPages):
    takes_any_size = True

    def select(self, step):
        return step.top(scores_of(step), self.budget)


class Centring(MeanPages):
    def index(self, pages):
        return {"mean": (means := pages.keys.mean(3)) - means.mean(2, keepdim=True)}


class Scribbling(MeanPages):
    def select(self, step):
        step._source.inputs.queries.mul_(2)  # as a fault of the engine's own would
        return super().select(step)


class Greedy(MeanPages):
    def select(self, step):
        return kvcomp.Selection(step.top(scores_of(step), 64).pages)


class Unseeded(MeanPages):
    def tables(self, context):
        return {"noise": torch.randn(1, 1, 16)}

    def index(self, pages):
        return {"mean": pages.keys.mean(3) * pages.tables["noise"][:, 0, None]}


class Peeking(MeanPages):
    def select(self, step):
        return step.top((scores := scores_of(step)) + scores.mean(3, keepdim=True))


class Unmasked(MeanPages):
    def select(self, step):
        scores = scores_of(step).where(step.visible[..., 3::4], 0)
        return step.top((scores / 16).softmax(4).sum(2, keepdim=True))


class Mixing(MeanPages):
    def select(self, step):
        return step.top((scores := scores_of(step)) + scores.sum(0))


class Stingy(MeanPages):
    def select(self, step):
        return step.top(scores_of(step), 24)


FAULTS = [
    (Waiting, r"not wait for the device.*In layer 0, select calls int, at test_check_selector.py:"),
    (Greedy, "not read more than step.budget.*one reads 6. entries with a budget of 24"),
    (Masking, "not wait for the device.*index indexes by a mask"),
    (OnTheCPU, "on the model's device.*select uses one from the CPU"),
    (Drawing, r"use step.random\(\)"),
    (Remembering, "only settings on self.*Self.last changes"),
    (KnowingItsSize, "sets takes_any_size.*select reads self.budget"),
    (Centring, "its own page alone.*'mean' differ"),
    (Scribbling, "must read what is selected.*In layer 0"),
    (Unseeded, "a second run must equal the first"),
    (Peeking, "not depend on later tokens"),
    (Unmasked, "not depend on other rows or on the room"),
    (Mixing, "not depend on other rows or on the room"),
    (Stingy, "with no size it must read everything"),
]


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_hidden_layers=1)


@pytest.mark.parametrize("kind, message", slow_after(9, FAULTS))
def test_a_fault_is_named(model, kind, message):
    with pytest.raises(AssertionError, match=f"{kind.__name__} breaks a rule: .*{message}"):
        kvcomp.check_press(kind(budget=24), model)


@dataclass
class Sampling(MeanPages):
    """It does all that is allowed and might pass for a fault."""

    def select(self, step):
        self.__dict__.setdefault("half", torch.tensor(0.5).item())
        best = step.mask_of(step.top(scores_of(step), self.budget, least_pages=9))
        chance = torch.where(best, 1, self.half)
        selection = replace(step.where(step.random() < chance, chance), newest=3)
        return replace(selection, logits=step.logits().nan_to_num(neginf=0) / 2)


class Thresholded(MeanPages):
    def select(self, step):
        return step.top((scores := scores_of(step)).masked_fill(scores < 0, -torch.inf), sinks=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "press, family, lines",
    [
        (MeanPages(0.75, dense_question=True), "llama", ["reads 0.2", "With no budget"]),
        (Thresholded(budget=24), "llama", ["also sized in another way"]),
        (Sampling(budget=16), "gemma2", ["Not checked without a size"]),
        (p.ComposedPress([p.KnormPress(budget=60), MeanPages(0.5)]), "llama", ["no share was"]),
        (
            p.ComposedPress([p.AdaKVPress(p.KnormPress(0.5)), MeanPages(budget=200)]),
            "llama",
            ["It keeps 0.500", "Not checked on a real choice"],
        ),
    ],
)
def test_a_right_selector_passes(capsys, press, family, lines):
    kvcomp.check_press(press, tiny_model(family, num_hidden_layers=2), tiny_tokenizer())
    printed = capsys.readouterr().out
    assert all(line in printed for line in lines), printed
