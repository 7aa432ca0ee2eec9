"""The columns of a row that scores given text: a choice among several, or a perplexity."""

import json
from collections.abc import Sequence
from typing import Any

from kvcomp.engine.likelihood import Likelihood
from kvcomp.evaluation.benchmark import Sample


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
