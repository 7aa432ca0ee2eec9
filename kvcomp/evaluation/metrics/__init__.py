"""Scoring one prediction. Nothing here imports torch or transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvcomp.evaluation.metrics.registry import find_metric

__all__ = ["score_row"]


def score_row(
    benchmark_name: str,
    task: str,
    prediction: str,
    references: Sequence[Any],
    details: Mapping[str, Any],
) -> float | None:
    """The benchmark's own score, from 0 to 1; None if the row has no label.

    `details["metric"]` names the metric, where a task has several. A row with a
    `details["wording"]` is a reply to a sweep's prompt, and any other gets the official rule.
    """
    metric = find_metric(benchmark_name, task, details.get("metric"))
    references = [references] if isinstance(references, str) else list(references)
    if not references:
        return None
    score = metric.score_reply if metric.score_reply and "wording" in details else metric.score
    prefix = details.get("answer_prefix", "") if metric.reads_prefix else ""
    return float(score(prefix + prediction, references, details))
