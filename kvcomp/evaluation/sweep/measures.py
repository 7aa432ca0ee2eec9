"""The columns of a stored row, from the engine's answers."""

import json
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from kvcomp.engine.diagnostics import Diagnosis
from kvcomp.engine.request import Answer
from kvcomp.engine.sampling import Likelihood
from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.results.comparison import joined
from kvcomp.press.base import Press

# ---- The columns of a row that scores given text: a choice among several, or a perplexity.


def likeliest(values: Sequence[float]) -> int:
    """Of equals, the first."""
    return max(range(len(values)), key=values.__getitem__)


def choice_columns(sample: Sample, likelihoods: Sequence[Likelihood]) -> dict[str, Any]:
    """As in lm-evaluation-harness, a choice's length is counted in characters."""
    totals = [likelihood.total for likelihood in likelihoods]
    columns: dict[str, Any] = {
        "prediction": sample.choices[likeliest(totals)],
        "choice_log_likelihoods": json.dumps(totals),
    }
    if sample.references:
        by_length = [total / len(x) for total, x in zip(totals, sample.choices, strict=True)]
        is_right = sample.choices[likeliest(by_length)] in sample.references
        columns["normalized_accuracy"] = float(is_right)
    return columns


def perplexity_columns(
    likelihood: Likelihood, scored_bytes: int, skipped: int = 0
) -> dict[str, Any]:
    """Sums, and not means, so that rows of any lengths add up to a corpus's perplexity.

    The first `skipped` scores are left out: those that virtual tokens and start tokens have added.
    """
    likelihood = Likelihood(likelihood.log_probabilities[skipped:], likelihood.is_greedy[skipped:])
    return {
        "prediction": "",
        "log_likelihood": likelihood.total,
        "scored_tokens": len(likelihood.log_probabilities),
        "scored_bytes": scored_bytes,
    }


# ---- How far a compressed model's predictions are from the uncompressed model's.

_POSITIONS_AT_ONCE = 64  # bounds the float64 copies of a large vocabulary


def fidelity(baseline: Tensor, compressed: Tensor) -> dict[str, float]:
    """Mean KL(baseline ‖ compressed) in nats, and top-1 agreement, of `[positions, vocabulary]`."""
    total = 0.0
    parts = (logits.split(_POSITIONS_AT_ONCE) for logits in (baseline, compressed))
    for ours, theirs in zip(*parts, strict=True):
        p, q = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
        total += float((p.exp() * (p - q)).where(~p.isneginf(), 0).sum())
    if not math.isfinite(total):  # NaNs would all agree on the first token
        raise ValueError(
            "The logits are not finite, so fidelity cannot be measured. If the model overflows in "
            "float16, set model.dtype to bfloat16 or float32."
        )
    agreed = baseline.argmax(-1) == compressed.argmax(-1)
    return {
        "kl_divergence": max(total / len(baseline), 0.0),
        "top1_agreement": float(agreed.double().mean()),
    }


def press_columns(press: Press | None, answers: list[Answer]) -> dict[str, Any]:
    """What tables must say beside the name of the press that gave these answers."""
    if press is None:
        return {}
    changes = [answers[0].context.change, *(answer.change for answer in answers)]
    columns: dict[str, Any] = {"press_changed_nothing": not any(x.happened for x in changes)}
    if remarks := joined(part.differs_from_paper for part in press.walk()):
        columns["differs_from_paper"] = remarks
    return columns


def diagnosis_columns(diagnosis: Diagnosis) -> dict[str, Any]:
    """The mean of each measure, and its values by head, as JSON text and to 4 digits."""
    columns: dict[str, Any] = {}
    for name, layers in vars(diagnosis).items():
        texts = (",".join(f"{value:.4g}" for value in heads) for heads in layers)
        columns[f"{name}_by_head"] = f"[{','.join(f'[{text}]' for text in texts)}]"
        columns[name] = fmean(value for heads in layers for value in heads)
    return columns
