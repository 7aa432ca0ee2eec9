"""The numbers of a paper's table, which of them are the best, and which differ from another's."""

import warnings
from functools import cache

import pandas as pd

from kvcomp.evaluation.paper.columns import Column
from kvcomp.evaluation.results import names
from kvcomp.evaluation.results.comparison import on_same_questions
from kvcomp.evaluation.results.intervals import least_contexts
from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import CELL_COLUMNS, SETTING_COLUMNS
from kvcomp.evaluation.results.statistics import means, paired_differences

_OF_A_PRESS = [name for name in CELL_COLUMNS if name not in SETTING_COLUMNS]
PARTS = ["value", "best", "differs", "questions"]


def values_of(
    results: pd.DataFrame,
    rows: pd.DataFrame,
    columns: list[Column],
    against: str | None,
    confidence: float,
) -> list[pd.DataFrame]:
    """For each column, the `PARTS` of each row, and how many questions its setting was `asked`."""

    @cache
    def compared(metric: str, by_task: bool) -> pd.DataFrame:
        return on_same_questions(results, metric, by=["task"] * by_task).rows

    found = []
    for column in columns:
        metric, task = column.metric, column.task
        own, every = compared(metric.column, task is not None), results.dropna(subset=metric.column)
        if task is not None:
            own, every = own[own["task"] == task], every[every["task"] == task]
        estimates = means(own, metric.column, confidence=confidence)
        value = metric.scale * _for_rows(rows, estimates, "mean").astype(float)
        # Values that print the same are equally good, and a value alone has beaten nothing.
        merit = metric.sign * value.map(metric.text).astype(float)
        peers = merit.groupby(rows["group"])
        asked = every.groupby(SETTING_COLUMNS, as_index=False)["sample_id"].nunique()
        other = None if metric.is_size else against
        parts = {
            "value": value,
            "best": (merit == peers.transform("max")) & (peers.transform("count") > 1),
            "differs": _differs(own, rows, metric.column, other, confidence),
            "questions": _for_rows(rows, estimates, "questions").fillna(0).astype(int),
            "asked": rows[SETTING_COLUMNS].merge(asked, how="left")["sample_id"],
        }
        found.append(pd.DataFrame(parts))
    return found


def notes_on_questions(
    index: pd.MultiIndex, headings: list[str], values: list[pd.DataFrame]
) -> list[str]:
    """A sentence for each setting in which a column is of fewer questions than were asked."""
    counts: dict[str, dict[str, None]] = {}
    for heading, column in zip(headings, values, strict=True):
        for place, used, asked in zip(index, column["questions"], column["asked"], strict=True):
            if 0 < used < asked:
                own = counts.setdefault(" ".join(place[:-2]).strip(), {})
                own[f"{used} of {asked:.0f} for {heading}"] = None
    return [
        f"All rows{f' of {setting}' * bool(setting)} are on the same questions: {', '.join(own)}."
        for setting, own in counts.items()
    ]


def warn_of_untested(
    rows: pd.DataFrame,
    columns: list[Column],
    values: list[pd.DataFrame],
    against: str,
    confidence: float,
) -> None:
    """A printed table does not tell a value without a mark from one that could not be tested."""
    untested = pd.Series(False, index=rows.index)
    for column, own in zip(columns, values, strict=True):
        if not column.metric.is_size:
            untested |= own["value"].notna() & own["differs"].isna()
    if len(lacking := rows.loc[untested & ~names.is_called(rows, [BASELINE, against])]):
        warnings.warn(
            f"These cells have values that cannot be marked: {', '.join(lacking['label'])}. A mark "
            f"needs answers of {against} at the same size, on {least_contexts(confidence)} "
            "contexts or more.",
            stacklevel=3,
        )


def _differs(
    results: pd.DataFrame, rows: pd.DataFrame, metric: str, against: str | None, confidence: float
) -> pd.Series:
    """Whether each row's paired interval excludes 0; missing where it has no such interval.

    Where `against` has several cells of a row's size, those with the row's bits are preferred,
    and the row must differ from each.
    """
    untested = pd.Series(pd.NA, index=rows.index, dtype="boolean")
    cells = names.named(results[CELL_COLUMNS].drop_duplicates())
    if against is None or not (is_other := names.is_called(cells, [against])).any():
        return untested
    others = cells.loc[is_other, CELL_COLUMNS]
    pairs = paired_differences(results, metric, others["press"].iloc[0], confidence=confidence)
    pairs = pairs.merge(others.rename(columns={x: f"{x}_against" for x in _OF_A_PRESS}))
    if pairs.empty:
        return untested
    pairs["same_bits"] = pairs["bits"].fillna(0) == pairs["bits_against"].fillna(0)
    has_same_bits = pairs.groupby(CELL_COLUMNS, dropna=False)["same_bits"].transform("any")
    pairs = pairs[pairs["same_bits"] | ~has_same_bits]
    is_tested = pairs["low"].notna() | (pairs["difference"] == 0)
    pairs = pairs[is_tested & (pairs["contexts"] >= least_contexts(confidence))]
    pairs = pairs.assign(differs=(pairs["low"] > 0) | (pairs["high"] < 0))
    verdicts = pairs.groupby(CELL_COLUMNS, dropna=False, as_index=False)["differs"].all()
    differs = _for_rows(rows, verdicts, "differs").astype("boolean")
    return differs.mask(names.is_called(rows, [against]))


def _for_rows(rows: pd.DataFrame, cells: pd.DataFrame, column: str) -> pd.Series:
    return rows[CELL_COLUMNS].merge(cells, on=CELL_COLUMNS, how="left")[column]
