"""Means and paired differences, with bootstrap intervals that resample contexts.

Questions on one context share a compressed cache, so they tend to fail together. Resampling
them one by one would give intervals that are too narrow.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from kvcomp.evaluation.results.labels import BASELINE, QUANTIZED
from kvcomp.evaluation.results.load import (
    CELL_COLUMNS,
    SETTING_COLUMNS,
    SIZE_COLUMNS,
    with_byte_columns,
)

_RESAMPLES = 2000
_AT_ONCE = 250  # resamples; bounds the memory
_ESTIMATE = ["low", "high", "questions", "contexts"]
_PRESS = [name for name in CELL_COLUMNS if name not in SETTING_COLUMNS]


@dataclass(frozen=True)
class _Pooled:
    """A metric of all the scored text together, which no mean of its rows' values would give."""

    length: str  # the column whose total divides the total nats
    from_rate: Callable[[np.ndarray], np.ndarray]


_POOLED = {
    "loss": _Pooled("scored_tokens", lambda nats: nats),
    "perplexity": _Pooled("scored_tokens", np.exp),
    "bits_per_byte": _Pooled("scored_bytes", lambda nats: nats / math.log(2)),
}


def summarize(
    results: pd.DataFrame,
    metric: str = "score",
    *,
    by: str | Sequence[str] = (),
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Return each cell's mean of a metric, with a bootstrap interval.

    Every task weighs the same. Perplexity, loss and bits per byte are the exception: they are those
    of all the cell's text together, so a longer text weighs more.

    Args:
        results: Rows of [`load_results`][kvcomp.load_results].
        metric: The column of numbers to average.
        by: Further columns to split on, such as `"task"`.
        confidence: The confidence of the interval.

    Returns:
        A row for each cell. It has the `mean`, the interval from `low` to `high`, and the numbers
            of `questions` and `contexts`.
    """
    rows, extra = _prepared(results, metric, by, confidence)
    return _estimates(rows, [*CELL_COLUMNS, *extra], "mean", confidence, _pooled(results, metric))


def compare(
    results: pd.DataFrame,
    metric: str = "score",
    *,
    against: str = BASELINE,
    by: str | Sequence[str] = (),
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Return each cell's paired difference from one press, on the questions that both answered.

    Cells are paired at the same ratio, budget or byte fraction, whatever their bits. A press with
    none of these, such as the baseline, is paired with every cell.

    Args:
        results: Rows of [`load_results`][kvcomp.load_results].
        metric: The column of numbers to compare.
        against: The name of the press to compare with. By default it is the uncompressed baseline.
        by: Further columns to split on, such as `"task"`.
        confidence: The confidence of the interval.

    Returns:
        A row for each pair of cells. Its `difference` is this cell minus the other, with an
            interval from `low` to `high`. The other cell's columns end in `_against`.
    """
    rows, extra = _prepared(results, metric, by, confidence)
    if against not in set(results["press"]):
        names = ", ".join(sorted(set(results["press"])))
        raise ValueError(f"The results have no press {against!r}. Their presses: {names}.")
    keys = [*SETTING_COLUMNS, "sample_id"]
    theirs = rows.loc[rows["press"] == against, [*keys, *_PRESS, "_value", "_weight"]]
    pairs = rows.merge(theirs, on=keys, suffixes=("", "_against"))
    sizeless = _same(pairs, SIZE_COLUMNS) | (against in (BASELINE, QUANTIZED))
    for side in ("", "_against"):
        sizeless |= pairs[[name + side for name in SIZE_COLUMNS]].isna().all(axis="columns")
    pairs = pairs[sizeless & ~_same(pairs, _PRESS)]
    keys = [*CELL_COLUMNS, *(f"{name}_against" for name in _PRESS), *extra]
    return _estimates(pairs, keys, "difference", confidence, _pooled(results, metric))


def is_pooled(results: pd.DataFrame, metric: str) -> bool:
    """Whether the metric is of all the text together, in place of a mean of task means."""
    return _pooled(results, metric) is not None


def _pooled(results: pd.DataFrame, metric: str) -> _Pooled | None:
    """Without the likelihoods, a column of such a name is the user's own, and is averaged."""
    pooled = _POOLED.get(metric)
    return pooled if pooled and {"log_likelihood", pooled.length} <= set(results) else None


def check_metric(results: pd.DataFrame, metric: str) -> None:
    if isinstance(metric, list | set | dict):
        raise TypeError(f"metric must be the name of one column; got {metric!r}.")
    if metric not in results:
        columns = ", ".join(map(str, results.select_dtypes("number").columns))
        raise ValueError(
            f"The results have no column {metric!r} to take as the metric. "
            f"Their columns of numbers: {columns}."
        )
    if not pd.api.types.is_numeric_dtype(results[metric]):
        raise ValueError(f"The metric must be a column of numbers, and {metric!r} is not.")


def check_columns(results: pd.DataFrame, *names: str) -> None:
    for name in names:
        if name not in results:
            columns = ", ".join(map(str, results.columns))
            raise ValueError(f"The results have no column {name!r}. Their columns: {columns}.")


def _prepared(
    results: pd.DataFrame, metric: str, by: str | Sequence[str], confidence: float
) -> tuple[pd.DataFrame, list[str]]:
    """The rows that have the metric, and the columns to split on.

    A mean is the total of the rows' `_value` over the total of their `_weight`.
    """
    results = with_byte_columns(results)
    extra = [x for x in ([by] if isinstance(by, str) else by) if x not in CELL_COLUMNS]
    check_metric(results, metric)
    check_columns(results, *extra, *CELL_COLUMNS, "task", "sample_id", "context_id")
    if not (isinstance(confidence, Real) and 0 < confidence < 1):
        raise ValueError(f"confidence must be between 0 and 1, such as 0.95; got {confidence!r}.")
    needed = dict.fromkeys([*CELL_COLUMNS, *extra, "task", "sample_id", "context_id"])
    rows = results[list(needed)].assign(_value=results[metric].astype(float), _weight=1.0)
    if pooled := _pooled(results, metric):
        nats = -results["log_likelihood"].where(results[metric].notna())
        rows = rows.assign(_value=nats, _weight=results[pooled.length])
    return rows.dropna(subset="_value"), extra


def _same(pairs: pd.DataFrame, columns: Sequence[str]) -> pd.Series:
    same = pd.Series(True, index=pairs.index)
    for name in columns:
        ours, theirs = pairs[name], pairs[f"{name}_against"]
        same &= (ours == theirs) | (ours.isna() & theirs.isna())
    return same


def _estimates(
    rows: pd.DataFrame, keys: list[str], name: str, confidence: float, pooled: _Pooled | None
) -> pd.DataFrame:
    """For each group of rows, its mean; or for pairs of rows, the difference of the two sides."""
    sides = ["", "_against"] if "_value_against" in rows else [""]
    if len(sides) == 2 and not pooled:  # the mean of the differences is the same, and rounds less
        rows, sides = rows.assign(_value=rows["_value"] - rows["_value_against"]), [""]

    def estimate(draws: np.ndarray, totals: np.ndarray) -> np.ndarray:
        means = [_mean(draws, totals[:, side]) for side in range(len(sides))]
        values = [pooled.from_rate(mean) for mean in means] if pooled else means
        return values[0] if len(values) == 1 else values[0] - values[1]

    groups = rows.groupby(keys, dropna=False, sort=False, observed=True)
    totals = [(key, len(group), _totals(group, sides, not pooled)) for key, group in groups]
    intervals = _intervals([total for _, _, total in totals], estimate, confidence)
    found = [
        [*key, estimate(np.ones((1, len(total))), total)[0], *interval, questions, len(total)]
        for (key, questions, total), interval in zip(totals, intervals, strict=True)
    ]
    floats = dict.fromkeys([*SIZE_COLUMNS, "bits", name, "low", "high"], float)
    return pd.DataFrame(found, columns=[*keys, name, *_ESTIMATE]).astype(floats)


def _totals(rows: pd.DataFrame, sides: list[str], by_task: bool) -> np.ndarray:
    """`[contexts, sides, 2, tasks]`: the sum of the values, and that of their weights."""
    contexts, tasks = (
        pd.factorize(rows[name], sort=True, use_na_sentinel=False)[0]
        for name in ("context_id", "task")
    )
    if not by_task:
        tasks = np.zeros_like(tasks)
    totals = np.zeros((contexts.max() + 1, len(sides), 2, tasks.max() + 1))
    for side, suffix in enumerate(sides):
        np.add.at(totals, (contexts, side, 0, tasks), rows[f"_value{suffix}"].to_numpy())
        np.add.at(totals, (contexts, side, 1, tasks), rows[f"_weight{suffix}"].to_numpy())
    return totals


def _mean(draws: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The mean of one side's task means, for each row of `[resamples, contexts]`."""
    sums, weights = np.hsplit(draws @ totals.reshape(len(totals), -1), 2)
    with np.errstate(invalid="ignore"):  # a resample may miss a task
        return np.nanmean(sums / weights, axis=1)


def _intervals(
    totals: Sequence[np.ndarray],
    estimate: Callable[[np.ndarray, np.ndarray], np.ndarray],
    confidence: float,
) -> np.ndarray:
    """`[groups, 2]`. Drawing is the slow part, so groups of one size share their resamples."""
    intervals = np.full((len(totals), 2), np.nan)
    for size in {len(total) for total in totals} - {1}:
        members = [index for index, total in enumerate(totals) if len(total) == size]
        random = np.random.default_rng(0)
        batches = (_resample(random, size) for _ in range(_RESAMPLES // _AT_ONCE))
        values = np.hstack([[estimate(draws, totals[i]) for i in members] for draws in batches])
        ends = [(1 - confidence) / 2, (1 + confidence) / 2]
        intervals[members] = np.quantile(values, ends, axis=1).T
    return intervals


def _resample(random: np.random.Generator, size: int) -> np.ndarray:
    """`[resamples, contexts]`: how often each context is drawn."""
    drawn = random.integers(size, size=(_AT_ONCE, size)) + size * np.arange(_AT_ONCE)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(float)
