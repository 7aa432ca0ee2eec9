"""Scoring one prediction. Nothing here imports torch or transformers."""

from collections.abc import Mapping, Sequence
from typing import Any

__all__ = ["score_row"]


def score_row(
    benchmark_name: str,
    task: str,
    prediction: str,
    references: Sequence[Any],
    details: Mapping[str, Any],
) -> float | None:
    """The benchmark's own score, from 0 to 1; None if the row has no label."""
    if benchmark_name != "needle":
        raise ValueError(f"Unknown benchmark {benchmark_name!r}. Valid names: needle.")
    if not len(references):
        return None
    return float(any(str(reference) in prediction for reference in references))
