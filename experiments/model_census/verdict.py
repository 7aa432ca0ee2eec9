"""Whether kvcomp computes one model exactly."""

import copy
import traceback
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kvcomp
from experiments.model_census import build
from experiments.model_census.inputs import TEXTS, HeadwisePress, Text, ids_of
from experiments.model_census.reference import Mismatch, masked_logits, stock_logits
from experiments.model_census.routes import ROUTES, Route

TOLERANCE = 1e-4
LEAST_EFFECT = 100 * TOLERANCE  # of the press on the reference, or a wrong mask might pass
MOST_NOISE = TOLERANCE / 2
DEVIATIONS = (0.2, 0.1, 0.05)  # of the weights, in the order in which they are tried


class Outcome(Enum):
    """From the worst to the best. A model gets the worst outcome of any route."""

    WRONG = "wrong"
    CRASHED = "crashed"  # any error but `kvcomp.UnsupportedError`
    NOT_BUILT = "not built"  # there is no tiny stock model that could show a fault
    REFUSED = "refused"
    EXACT = "exact"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str
    traceback: str = ""


class Unfit(Exception):
    """The tiny stock model could not tell a right result from a wrong one."""


@torch.no_grad()
def judge(model_type: str) -> Verdict:
    try:
        model = build.tiny_model(model_type)
    except Exception as error:
        return _refusal_at_full_size(model_type) or _failure(Outcome.NOT_BUILT, error)
    if stopped := _attach(model):
        return stopped
    try:
        deviation = _draw_quiet_weights(model)
        references = References(model)
    except Exception as error:
        return _failure(Outcome.NOT_BUILT, error)

    verdicts = {
        f"{name}, no press" if press is None else name: _follow(route, model, press, references)
        for press in (references.press, None)
        for name, route in ROUTES.items()
    }
    return _summary(verdicts, references, deviation)


def _attach(model: Any) -> Verdict | None:
    """What stops kvcomp from taking the model at all, if anything does."""
    try:
        with kvcomp.attach(model):
            return None
    except Exception as error:
        return _stopped_by(error)


def _refusal_at_full_size(model_type: str) -> Verdict | None:
    try:
        outline = build.full_size_outline(model_type)
    except Exception:  # the caller reports why there is no tiny model either
        return None
    return _attach(outline)


def _draw_quiet_weights(model: Any) -> float:
    """Give the model the largest weights at which float32's rounding stays below the tolerance.

    Some families blow rounding errors up until the stock model cannot repeat its own logits. The
    tolerance is not loosened for them. They get smaller weights, chosen before kvcomp has run, and
    the press must still move their logits by `LEAST_EFFECT`.
    """
    for deviation in DEVIATIONS:
        build.draw_weights(model, deviation)
        if (noise := _rounding_noise(model)) <= MOST_NOISE:
            return deviation
    raise Unfit(f"Rounding alone moves its logits by {noise:.0e}, even with small weights.")


def _rounding_noise(model: Any) -> float:
    """How far the stock logits move if each weight moves by one step of float32."""
    nudged, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in nudged.parameters():
        weight.copy_(weight.nextafter(torch.randn(weight.shape, generator=generator) * 1e30))
    ids = _all_ids(TEXTS[0])
    return float((stock_logits(model, ids) - stock_logits(nudged, ids)).abs().max())


class References:
    """The right logits for each text, with the press and without, and the figures seen so far."""

    def __init__(self, model: Any) -> None:
        self.press = HeadwisePress()
        self._eager = build.eager_twin(model)
        self.stock = {text: stock_logits(self._eager, _all_ids(text)) for text in TEXTS}
        self._masked: dict[Text, Tensor] = {}
        self.effects: list[float] = []
        self.errors: list[float] = []

    def masked(self, text: Text) -> Tensor:
        """Ask after the press has run, as that tells it which layers and heads there are."""
        if text not in self._masked:
            kept = self.press.kept(len(text.context))
            logits = masked_logits(self._eager, _all_ids(text), kept)
            self.effects.append(float((logits - self.stock[text]).abs().max()))
            if self.effects[-1] < LEAST_EFFECT:
                raise Unfit(f"The press moves the reference by only {self.effects[-1]:.0e}.")
            self._masked[text] = logits
        return self._masked[text]


def _follow(
    route: Route, model: Any, press: kvcomp.Press | None, references: References
) -> Verdict:
    try:
        errors = [
            x.distance(references.stock[x.text] if press is None else references.masked(x.text))
            for x in route(model, press)
        ]
    except Exception as error:
        return _stopped_by(error)
    references.errors += errors
    if wrong := [error for error in errors if not error <= TOLERANCE]:  # NaN is wrong too
        return Verdict(Outcome.WRONG, f"off by {max(wrong):.1e}")
    return Verdict(Outcome.EXACT, "")


def _summary(verdicts: dict[str, Verdict], references: References, deviation: float) -> Verdict:
    worst = min((x.outcome for x in verdicts.values()), key=list(Outcome).index)
    if worst is Outcome.EXACT:
        error, effect = max(references.errors), min(references.effects)
        smaller = "" if deviation == DEVIATIONS[0] else f"; weights of deviation {deviation}"
        return Verdict(worst, f"within {error:.0e}; the press moves it by {effect:.1g}{smaller}")
    routes = [name for name, verdict in verdicts.items() if verdict.outcome is worst]
    first = verdicts[routes[0]]
    where = "every route" if len(routes) == len(verdicts) else "; ".join(routes)
    return Verdict(worst, f"{first.reason} [{where}]", first.traceback)


def _stopped_by(error: Exception) -> Verdict:
    if isinstance(error, kvcomp.UnsupportedError):
        return Verdict(Outcome.REFUSED, str(error).split(". ")[0])
    if isinstance(error, Mismatch):
        return Verdict(Outcome.WRONG, str(error))
    return _failure(Outcome.NOT_BUILT if isinstance(error, Unfit) else Outcome.CRASHED, error)


def _failure(outcome: Outcome, error: Exception) -> Verdict:
    if isinstance(error, Unfit):
        return Verdict(outcome, str(error))
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:200]
    reason = f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}: {message}"
    return Verdict(outcome, reason, "".join(traceback.format_exception(error)))


def _all_ids(text: Text) -> list[int]:
    return ids_of(text.context + text.question + text.answer)
