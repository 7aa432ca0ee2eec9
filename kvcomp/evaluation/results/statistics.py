"""Means and paired differences, with bootstrap intervals that resample contexts.

Questions on one context share a compressed cache, so they tend to fail together. Resampling
them one by one would give intervals that are too narrow.
"""

from collections.abc import Sequence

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


def summarize(
    results: pd.DataFrame,
    metric: str = "score",
    *,
    by: str | Sequence[str] = (),
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Each cell's `mean` of `metric`, with its interval from `low` to `high`.

    Every task weighs the same. `by` names more columns to split on, such as "task".
    """
    rows, extra = _prepared(results, metric, by, confidence)
    return _estimates(rows, [*CELL_COLUMNS, *extra], "mean", confidence)


def compare(
    results: pd.DataFrame,
    metric: str = "score",
    *,
    against: str = BASELINE,
    by: str | Sequence[str] = (),
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Each cell's `difference` from the press `against`, on the questions that both answered.

    Cells are paired at the same ratio, budget or byte fraction, whatever their bits. A press with
    none of these, like the baseline, is paired with every cell.
    """
    rows, extra = _prepared(results, metric, by, confidence)
    if against not in set(results["press"]):
        names = ", ".join(sorted(set(results["press"])))
        raise ValueError(f"The results have no press {against!r}. Their presses: {names}.")
    keys = [*SETTING_COLUMNS, "sample_id"]
    theirs = rows.loc[rows["press"] == against, [*keys, *_PRESS, "_value"]]
    pairs = rows.merge(theirs, on=keys, suffixes=("", "_against"))
    sizeless = _same(pairs, SIZE_COLUMNS) | (against in (BASELINE, QUANTIZED))
    for side in ("", "_against"):
        sizeless |= pairs[[name + side for name in SIZE_COLUMNS]].isna().all(axis="columns")
    pairs = pairs[sizeless & ~_same(pairs, _PRESS)]
    pairs = pairs.assign(_value=pairs["_value"] - pairs["_value_against"])
    other = [f"{name}_against" for name in _PRESS]
    return _estimates(pairs, [*CELL_COLUMNS, *other, *extra], "difference", confidence)


def check_columns(results: pd.DataFrame, *names: str) -> None:
    for name in names:
        if name not in results:
            columns = ", ".join(map(str, results.columns))
            raise ValueError(f"The results have no column {name!r}. Their columns: {columns}.")


def _prepared(
    results: pd.DataFrame, metric: str, by: str | Sequence[str], confidence: float
) -> tuple[pd.DataFrame, list[str]]:
    """The rows that have the metric, copied to `_value`, and the columns to split on."""
    results = with_byte_columns(results)
    extra = [x for x in ([by] if isinstance(by, str) else by) if x not in CELL_COLUMNS]
    check_columns(results, metric, *extra, *CELL_COLUMNS, "task", "sample_id", "context_id")
    if not pd.api.types.is_numeric_dtype(results[metric]):
        raise ValueError(f"The metric must be a column of numbers, and {metric!r} is not.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, such as 0.95; got {confidence!r}.")
    needed = dict.fromkeys([*CELL_COLUMNS, *extra, "task", "sample_id", "context_id"])
    rows = results[list(needed)].assign(_value=results[metric].astype(float))
    return rows.dropna(subset="_value"), extra


def _same(pairs: pd.DataFrame, columns: Sequence[str]) -> pd.Series:
    same = pd.Series(True, index=pairs.index)
    for name in columns:
        ours, theirs = pairs[name], pairs[f"{name}_against"]
        same &= (ours == theirs) | (ours.isna() & theirs.isna())
    return same


def _estimates(rows: pd.DataFrame, keys: list[str], name: str, confidence: float) -> pd.DataFrame:
    groups = rows.groupby(keys, dropna=False, sort=False, observed=True)
    totals = [(key, len(group), _totals(group)) for key, group in groups]
    intervals = _intervals([total for _, _, total in totals], confidence)
    found = [
        [*key, _mean(np.ones((1, len(total))), total)[0], *interval, questions, len(total)]
        for (key, questions, total), interval in zip(totals, intervals, strict=True)
    ]
    floats = dict.fromkeys([*SIZE_COLUMNS, "bits", name, "low", "high"], float)
    return pd.DataFrame(found, columns=[*keys, name, *_ESTIMATE]).astype(floats)


def _totals(rows: pd.DataFrame) -> np.ndarray:
    """`[contexts, 2, tasks]`: the sum of the values, and their number."""
    contexts, tasks = (
        pd.factorize(rows[name], sort=True, use_na_sentinel=False)[0]
        for name in ("context_id", "task")
    )
    totals = np.zeros((contexts.max() + 1, 2, tasks.max() + 1))
    np.add.at(totals, (contexts, 0, tasks), rows["_value"].to_numpy())
    np.add.at(totals, (contexts, 1, tasks), 1)
    return totals


def _mean(weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The mean of the task means, for each row of `[resamples, contexts]`."""
    sums, counts = np.hsplit(weights @ totals.reshape(len(totals), -1), 2)
    with np.errstate(invalid="ignore"):  # a resample may miss a task
        return np.nanmean(sums / counts, axis=1)


def _intervals(totals: Sequence[np.ndarray], confidence: float) -> np.ndarray:
    """`[groups, 2]`. Drawing is the slow part, so groups of one size share their resamples."""
    intervals = np.full((len(totals), 2), np.nan)
    for size in {len(total) for total in totals} - {1}:
        members = [index for index, total in enumerate(totals) if len(total) == size]
        random = np.random.default_rng(0)
        draws = (_resample(random, size) for _ in range(_RESAMPLES // _AT_ONCE))
        means = np.hstack([[_mean(weights, totals[i]) for i in members] for weights in draws])
        ends = [(1 - confidence) / 2, (1 + confidence) / 2]
        intervals[members] = np.quantile(means, ends, axis=1).T
    return intervals


def _resample(random: np.random.Generator, size: int) -> np.ndarray:
    """`[resamples, contexts]`: how often each context is drawn."""
    drawn = random.integers(size, size=(_AT_ONCE, size)) + size * np.arange(_AT_ONCE)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(float)
