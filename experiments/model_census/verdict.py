"""Whether kvcomp computes one model exactly."""

import copy
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

import torch

import kvcomp
from experiments.model_census import build
from experiments.model_census.inputs import TEXTS
from experiments.model_census.reference import Mismatch, stock_logits
from experiments.model_census.trial import TOLERANCE, Trial, Unfit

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
    error: float = 0.0  # the largest distance from the reference
    traceback: str = ""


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
        trial = Trial(model)
    except Exception as error:
        return _failure(Outcome.NOT_BUILT, error)

    verdicts = {name: _verdict_on(errors) for name, errors in trial.comparisons().items()}
    worst = min((verdict.outcome for verdict in verdicts.values()), key=list(Outcome).index)
    if worst is Outcome.EXACT:
        largest = max(verdict.error for verdict in verdicts.values())
        reason = f"within {largest:.0e}, where the press moves the logits by {trial.effect:.1g}"
        if deviation != DEVIATIONS[0]:
            reason += f" (weights of deviation {deviation})"
        return Verdict(worst, reason, largest)
    routes = [name for name, verdict in verdicts.items() if verdict.outcome is worst]
    first = verdicts[routes[0]]
    where = "every route" if len(routes) == len(verdicts) else "; ".join(routes)
    return replace(first, reason=f"{first.reason} [{where}]")


def _verdict_on(comparison: Iterator[float]) -> Verdict:
    try:
        error = float(torch.tensor(list(comparison)).max())  # unlike Python's max, it keeps a NaN
    except Exception as failure:
        return _stopped_by(failure)
    outcome = Outcome.EXACT if error <= TOLERANCE else Outcome.WRONG
    return Verdict(outcome, f"off by {error:.1e}", error)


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
    the press must still move their logits by a hundred times the tolerance.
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
    ids = TEXTS[0].ids
    return float((stock_logits(model, ids) - stock_logits(nudged, ids)).abs().max())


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
    return Verdict(outcome, reason, traceback="".join(traceback.format_exception(error)))
