"""A row for each cell."""

import pandas as pd

from kvcomp.evaluation.results.batches import batch_columns, with_whole_batches
from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import CELL_COLUMNS, with_byte_columns
from kvcomp.evaluation.results.sizes import with_compared_sizes
from kvcomp.evaluation.results.statistics import compare, summarize
from kvcomp.evaluation.results.units import has_values

_SIZES = ["kept_fraction", "cache_bytes", "cache_fraction", "measured_byte_fraction"]
_TIMES = ["first_token_seconds", "seconds_per_token"]
_ANSWER_SIZES = ["peak_cache_bytes", "mean_cache_bytes", "compared_bytes", "measured_ratio"]
_LENGTHS = ["generated_tokens", "cut_off_fraction"]
_MEANS = ["kl_divergence", "top1_agreement", *_SIZES, *_TIMES, *_ANSWER_SIZES, *_LENGTHS]
_MAXIMA = ["peak_memory_bytes", "at_peak"]
# A summary has these only if some row does.
_OPTIONAL_ESTIMATES = ["normalized_accuracy", "perplexity", "bits_per_byte"]
_OPTIONAL_MEANS = ["evicted_attention", "attention_error", "tokens_per_second"]


def summary(results: pd.DataFrame) -> pd.DataFrame:
    """A row per cell: its score, difference from the baseline, fidelity, size, cost and length."""
    results = with_byte_columns(results)
    cells = results.groupby(CELL_COLUMNS, dropna=False, sort=False)
    table = cells.size().rename("questions").reset_index()
    parts = [_renamed(summarize(results), "mean", "score")]
    if BASELINE in set(results["press"]):
        parts.append(_renamed(compare(results), "difference", "difference"))
    for metric in _OPTIONAL_ESTIMATES:
        if has_values(results, metric):
            parts.append(_renamed(summarize(results, metric), "mean", metric))
    if has_values(results, "perplexity") and BASELINE in set(results["press"]):
        differences = compare(results, "perplexity")
        parts.append(_renamed(differences, "difference", "perplexity_difference"))
    for part in parts:
        table = table.merge(part, on=CELL_COLUMNS, how="left")
    rows = with_compared_sizes(with_whole_batches(results))
    rows = rows.assign(cut_off_fraction=_is_cut_off(results))
    optional = [*_OPTIONAL_MEANS, *batch_columns(results).values()]
    averaged = [*_MEANS, *(name for name in optional if has_values(results, name))]
    tasks = rows.groupby([*CELL_COLUMNS, "task"], dropna=False, as_index=False)[averaged].mean()
    means = tasks.groupby(CELL_COLUMNS, dropna=False, as_index=False)[averaged].mean()
    highest = rows.groupby(CELL_COLUMNS, dropna=False, as_index=False)[_MAXIMA].max()
    for part in (means, highest):
        table = table.merge(part, on=CELL_COLUMNS, how="left")
    return table


def _is_cut_off(results: pd.DataFrame) -> pd.Series:
    """1 for an answer that `max_new_tokens` ended, 0 for another, and NaN where it is not known."""
    reasons = results["stop_reason"]
    return reasons.isin(["max_new_tokens"]).astype(float).where(reasons.notna())


def _renamed(estimates: pd.DataFrame, old: str, new: str) -> pd.DataFrame:
    names = {old: new, "low": f"{new}_low", "high": f"{new}_high"}
    return estimates[[*CELL_COLUMNS, *names]].rename(columns=names)
