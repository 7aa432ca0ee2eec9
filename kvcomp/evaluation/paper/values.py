"""The numbers of a paper's table, which of them are the best, and which differ from another's."""

import warnings

import pandas as pd

from kvcomp.evaluation.paper.columns import Column
from kvcomp.evaluation.results import names
from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import CELL_COLUMNS, SETTING_COLUMNS
from kvcomp.evaluation.results.statistics import compare, summarize

_OF_A_PRESS = [name for name in CELL_COLUMNS if name not in SETTING_COLUMNS]


def values_of(
    results: pd.DataFrame,
    rows: pd.DataFrame,
    columns: list[Column],
    against: str | None,
    confidence: float,
) -> list[pd.DataFrame]:
    """For each column, each row's `value`, whether it is the `best`, and whether it `differs`."""
    found = []
    for column in columns:
        metric = column.metric
        own = _results_of(column, results)
        means = summarize(own, metric.column, confidence=confidence)
        value = metric.scale * _for_rows(rows, means, "mean").astype(float)
        differs = _differs(own, rows, metric.column, against, confidence)
        # Values that print the same are equally good, and a value alone has beaten nothing.
        merit = metric.sign * value.map(f"{{:.{metric.digits}f}}".format).astype(float)
        peers = merit.groupby(rows["group"])
        best = (merit == peers.transform("max")) & (peers.transform("count") > 1)
        found.append(pd.DataFrame({"value": value, "best": best, "differs": differs}))
    return found


def warn_of_gaps(
    results: pd.DataFrame,
    rows: pd.DataFrame,
    columns: list[Column],
    values: list[pd.DataFrame],
    against: str | None,
) -> None:
    """A printed table does not show that a mean is of fewer questions, or could not be tested."""
    metrics = {column.metric.column for column in columns}
    lacks_some = pd.concat([_lacks_questions(results, rows, x) for x in metrics], axis="columns")
    unfinished = rows.loc[lacks_some.any(axis="columns"), "label"]
    if len(unfinished):
        warnings.warn(
            f"These cells have not answered every question: {', '.join(unfinished)}. Their values "
            "are over the answers that there are, and an average that lacks a task is left out.",
            stacklevel=3,
        )
    if against is not None:
        untested = pd.concat([x["value"].notna() & x["differs"].isna() for x in values], axis=1)
        lacking = rows.loc[untested.any(axis=1) & ~names.is_called(rows, [BASELINE, against])]
        if len(lacking):
            warnings.warn(
                f"These cells have values that cannot be marked: {', '.join(lacking['label'])}. "
                f"A mark needs answers of {against} at the same size, on two contexts or more.",
                stacklevel=3,
            )


def _lacks_questions(results: pd.DataFrame, rows: pd.DataFrame, metric: str) -> pd.Series:
    """Whether each row has the metric for only some of its setting's questions."""
    measured = results.dropna(subset=metric)
    answered = measured.groupby(CELL_COLUMNS, dropna=False).size().rename("count").reset_index()
    asked = measured.groupby(SETTING_COLUMNS)["sample_id"].nunique().rename("asked").reset_index()
    counts = answered.merge(asked)
    return _for_rows(rows, counts, "count") < _for_rows(rows, counts, "asked")


def _results_of(column: Column, results: pd.DataFrame) -> pd.DataFrame:
    """A cell that lacks one of its setting's tasks has no average: it would not compare."""
    results = results.dropna(subset=column.metric.column)
    if column.task is not None:
        return results[results["task"] == column.task]
    of_cell, of_setting = (
        results.groupby(keys, dropna=False)["task"].transform("nunique")
        for keys in (CELL_COLUMNS, SETTING_COLUMNS)
    )
    return results[of_cell == of_setting]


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
    pairs = compare(results, metric, against=others["press"].iloc[0], confidence=confidence)
    pairs = pairs.merge(others.rename(columns={x: f"{x}_against" for x in _OF_A_PRESS}))
    if pairs.empty:
        return untested
    pairs["same_bits"] = pairs["bits"].fillna(0) == pairs["bits_against"].fillna(0)
    has_same_bits = pairs.groupby(CELL_COLUMNS, dropna=False)["same_bits"].transform("any")
    pairs = pairs[pairs["same_bits"] | ~has_same_bits].dropna(subset="low")
    # Rounded, as differences that cancel may leave a last digit.
    pairs = pairs.assign(differs=(pairs["low"].round(12) > 0) | (pairs["high"].round(12) < 0))
    verdicts = pairs.groupby(CELL_COLUMNS, dropna=False, as_index=False)["differs"].all()
    differs = _for_rows(rows, verdicts, "differs").astype("boolean")
    return differs.mask(names.is_called(rows, [against]))


def _for_rows(rows: pd.DataFrame, cells: pd.DataFrame, column: str) -> pd.Series:
    return rows[CELL_COLUMNS].merge(cells, on=CELL_COLUMNS, how="left")[column]
