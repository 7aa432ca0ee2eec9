"""A row for each cell."""

import pandas as pd

from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import CELL_COLUMNS, SETTING_COLUMNS
from kvcomp.evaluation.results.statistics import compare, summarize

_SIZES = ["kept_fraction", "cache_bytes", "cache_fraction"]
_TIMES = ["first_token_seconds", "seconds_per_token"]
_MEANS = ["kl_divergence", "top1_agreement", *_SIZES, *_TIMES]


def summary(results: pd.DataFrame) -> pd.DataFrame:
    """A row per cell: its score, difference from the baseline, fidelity, size and cost."""
    cells = results.groupby(CELL_COLUMNS, dropna=False, sort=False)
    table = cells.size().rename("questions").reset_index()
    parts = [_renamed(summarize(results), "mean", "score")]
    if BASELINE in set(results["press"]):
        parts.append(_renamed(compare(results), "difference", "difference"))
    for part in parts:
        table = table.merge(part, on=CELL_COLUMNS, how="left")
    results = results.assign(cache_fraction=_cache_fractions(results))
    tasks = results.groupby([*CELL_COLUMNS, "task"], dropna=False, as_index=False)[_MEANS].mean()
    means = tasks.groupby(CELL_COLUMNS, dropna=False, as_index=False)[_MEANS].mean()
    table = table.merge(means, on=CELL_COLUMNS, how="left")
    return table.merge(cells["peak_memory_bytes"].max().reset_index(), on=CELL_COLUMNS, how="left")


def _cache_fractions(results: pd.DataFrame) -> pd.Series:
    """Each row's bytes, as a share of the baseline's on the same question."""
    whole = results["cache_bytes"].where(results["press"] == BASELINE)
    questions = [results[name] for name in (*SETTING_COLUMNS, "sample_id")]
    return results["cache_bytes"] / whole.groupby(questions).transform("max")


def _renamed(estimates: pd.DataFrame, old: str, new: str) -> pd.DataFrame:
    names = {old: new, "low": f"{new}_low", "high": f"{new}_high"}
    return estimates[[*CELL_COLUMNS, *names]].rename(columns=names)
