"""A row for each cell."""

from collections import defaultdict

import pandas as pd

from kvcomp.evaluation.results.batches import batch_columns, with_whole_batches
from kvcomp.evaluation.results.comparison import Answers, Comparison, joined, on_same_questions
from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import CELL_COLUMNS, SETTING_COLUMNS, with_byte_columns
from kvcomp.evaluation.results.sizes import with_compared_sizes
from kvcomp.evaluation.results.statistics import means, paired_differences
from kvcomp.evaluation.results.units import has_values

_SIZES = ["kept_fraction", "cache_bytes", "cache_fraction", "measured_byte_fraction"]
_TIMES = ["first_token_seconds", "seconds_per_token"]
_ANSWER_SIZES = ["peak_cache_bytes", "mean_cache_bytes", "compared_bytes", "measured_ratio"]
_LENGTHS = ["generated_tokens", "cut_off_fraction", "ended_in_reasoning"]
_MEANS = ["kl_divergence", "top1_agreement", *_SIZES, *_TIMES, *_ANSWER_SIZES, *_LENGTHS]
# A summary has these only if some row does.
_OPTIONAL_ESTIMATES = ["normalized_accuracy", "perplexity", "bits_per_byte"]
_OPTIONAL_MEANS = ["evicted_attention", "attention_error", "tokens_per_second"]


def summary(results: pd.DataFrame, note: str = "") -> pd.DataFrame:
    """A row per cell: its score, difference from the baseline, fidelity, size, cost and length.

    A cell that is left out has no numbers. The `note` joins those on each setting.
    """
    rows = with_compared_sizes(with_whole_batches(with_byte_columns(results)))
    rows = rows.assign(cut_off_fraction=_is_cut_off(rows))
    optional = [*_OPTIONAL_MEANS, *batch_columns(rows).values()]
    averaged = [*_MEANS, *(name for name in optional if has_values(rows, name))]
    estimated = ["score", *(name for name in _OPTIONAL_ESTIMATES if has_values(rows, name))]
    comparison = on_same_questions(rows)
    values, notes = _compared_values(rows, comparison, [*estimated, *averaged, "peak_memory_bytes"])
    rows = rows.assign(**values, questions=comparison.used)

    cells = rows.groupby(CELL_COLUMNS, dropna=False, sort=False, as_index=False)
    table = cells["questions"].sum()
    for metric in estimated:
        parts = [_renamed(means(rows, metric), "mean", metric)]
        if metric in ("score", "perplexity") and BASELINE in set(rows["press"]):
            name = "difference" if metric == "score" else f"{metric}_difference"
            parts.append(_renamed(paired_differences(rows, metric, BASELINE), "difference", name))
        for part in parts:
            table = table.merge(part, on=CELL_COLUMNS, how="left")
    tasks = rows.groupby([*CELL_COLUMNS, "task"], dropna=False, as_index=False)[averaged].mean()
    averages = tasks.groupby(CELL_COLUMNS, dropna=False, as_index=False)[averaged].mean()
    for part in (averages, cells[["peak_memory_bytes", "at_peak"]].max(), comparison.cells):
        table = table.merge(part, on=CELL_COLUMNS, how="left")
    settings = table[SETTING_COLUMNS].itertuples(index=False, name=None)
    own = [joined([x, note, *notes[key]]) for x, key in zip(table["notes"], settings, strict=True)]
    return table.assign(notes=own)


def _compared_values(
    rows: pd.DataFrame, comparison: Comparison, metrics: list[str]
) -> tuple[dict[str, pd.Series], dict[tuple[str, ...], list[str]]]:
    """The metrics where they are compared, and by setting, a note on those with gaps of their own.

    A metric may have failed on an answer, or been measured on only some of a cell's questions.
    """
    answers, values = Answers(rows), {}
    gaps: dict[tuple[int, int, int], list[str]] = defaultdict(list)
    for metric, column in rows.reindex(columns=metrics).astype(float).items():
        has = comparison.used & column.notna().to_numpy()
        values[str(metric)] = column.where(used := answers.shared(has))
        for setting in set(answers.setting[has & ~used]):
            counts = answers.counts(used)[setting], answers.counts(has)[setting]
            gaps[(setting, *counts)].append(str(metric))
    settings = list(rows[SETTING_COLUMNS].drop_duplicates().itertuples(index=False, name=None))
    notes = defaultdict(list)
    for (setting, shared, asked), names in gaps.items():
        on = f"on {shared} of {asked} questions" if shared < asked else f"on {asked} questions"
        notes[settings[setting]].append(f"{', '.join(names)} {on}, for the cells that have those")
    return values, notes


def _is_cut_off(results: pd.DataFrame) -> pd.Series:
    """1 for an answer that `max_new_tokens` ended, 0 for another, and NaN where it is not known."""
    reasons = results["stop_reason"]
    return reasons.isin(["max_new_tokens"]).astype(float).where(reasons.notna())


def _renamed(estimates: pd.DataFrame, old: str, new: str) -> pd.DataFrame:
    names = {old: new, "low": f"{new}_low", "high": f"{new}_high"}
    return estimates[[*CELL_COLUMNS, *names]].rename(columns=names)
