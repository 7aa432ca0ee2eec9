"""`paper_table`: methods by tasks, grouped by size."""

import os
from collections.abc import Iterable, Mapping

import pandas as pd

from kvcomp.evaluation.paper import writers
from kvcomp.evaluation.paper.columns import choose_columns
from kvcomp.evaluation.paper.rows import choose_cells, ordered_rows, row_headings
from kvcomp.evaluation.paper.values import PARTS, notes_on_questions, values_of, warn_of_untested
from kvcomp.evaluation.results import names
from kvcomp.evaluation.results.batches import with_whole_batches
from kvcomp.evaluation.results.comparison import check_one_row_each, on_same_questions
from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import (
    CELL_COLUMNS,
    SETTING_COLUMNS,
    load_results,
    with_byte_columns,
)
from kvcomp.evaluation.results.statistics import check_columns, check_confidence
from kvcomp.evaluation.results.units import metric_of

_FORMATS = ("latex", "markdown", "dataframe")
_TEXT_COLUMNS = (*SETTING_COLUMNS, "press", "press_options", "task")


def paper_table(
    results: pd.DataFrame | str | os.PathLike[str],
    *,
    format: str = "latex",
    metric: str | None = None,
    columns: str | Iterable[str] | None = None,
    presses: str | Iterable[str] | None = None,
    labels: Mapping[str, str] | None = None,
    against: str | None = BASELINE,
    confidence: float = 0.95,
    digits: int | None = None,
    lower_is_better: str | Iterable[str] = (),
) -> str | pd.DataFrame:
    """Make a table with a row for each press at each size, and a column for each task.

    The values of a column are of the same questions. The best of each size is bold. A dagger marks
    a value whose paired difference from the press `against` has an interval that excludes 0.

    Args:
        results: Rows of [`load_results`][kvcomp.load_results], or a results folder.
        format: `"latex"` and `"markdown"` return text, and `"dataframe"` returns a DataFrame.
        metric: The column of numbers that the tasks show. By default it is the score, or else the
            perplexity, or else top-1 agreement.
        columns: The tasks, `"average"` and any further metrics to show, in order.
        presses: The presses to show, in their order within each size.
        labels: The text to print for any press, column, model or benchmark, by its name.
        against: The press that daggers compare with. None leaves the daggers out.
        confidence: The confidence of the paired intervals.
        digits: The digits after the point. By default each metric has its own number.
        lower_is_better: Further columns, such as your own, whose lowest value is the best.
    """
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}; got {format!r}.")
    if digits is not None and (type(digits) is not int or not 0 <= digits <= 12):
        raise ValueError(f"digits must be a whole number from 0 to 12; got {digits!r}.")
    check_confidence(confidence)
    results = _loaded(results)
    check_one_row_each(results)
    cells = names.named(results[CELL_COLUMNS].drop_duplicates())
    _check_against(against, cells)
    main = metric_of(results, metric)
    tasks = list(results["task"].unique())
    shown, results = choose_columns(results, main, columns, digits, lower_is_better)
    chosen = choose_cells(results, presses)
    others = cells[names.is_called(cells, [] if against is None else [against])]
    in_table = results.merge(pd.concat([chosen, others])[CELL_COLUMNS].drop_duplicates())
    rows = ordered_rows(chosen, results, on_same_questions(in_table, by=["task"]))
    settings = cells[SETTING_COLUMNS].to_numpy().ravel()
    known = [*names.all_aliases(cells), *tasks, *(x.name for x in shown), *filter(None, settings)]
    labels = names.checked_labels(labels, known)

    headings = [labels.get(column.name, column.heading) for column in shown]
    if len(set(headings)) < len(headings):
        raise ValueError(f"labels must give each column its own heading; got {headings}.")
    index = row_headings(rows, labels)
    values = values_of(in_table, rows, shown, against, confidence)
    if against is not None:
        warn_of_untested(rows, shown, values, against, confidence)
    table = pd.concat(dict(zip(headings, values, strict=True)), axis="columns").set_axis(index)
    table = table.swaplevel(axis="columns")[PARTS]
    if format == "dataframe":
        return table

    note = "The best of each size is bold."
    if any(column.metric.column == main.column for column in shown):
        note = f"{main.label}. {note}"
    if against is not None and not all(column.metric.is_size for column in shown):
        other = labels.get(against, "the uncompressed model" if against == BASELINE else against)
        interval = f"{100 * confidence:g}% interval of the paired difference from {other}"
        note += f" A dagger means that the {interval} excludes 0."
        note += " Sizes get none." * any(column.metric.is_size for column in shown)
    write = writers.as_latex if format == "latex" else writers.as_markdown
    footnotes = notes_on_questions(index, headings, values)
    return write(table, [column.metric for column in shown], note, footnotes)


def _loaded(results: pd.DataFrame | str | os.PathLike[str]) -> pd.DataFrame:
    if isinstance(results, str | os.PathLike):
        results = load_results(results)
    if not isinstance(results, pd.DataFrame):
        raise TypeError(
            "results must be the DataFrame of kvcomp.load_results, or a results folder; "
            f"got {type(results).__name__}."
        )
    results = with_byte_columns(results)
    check_columns(results, *CELL_COLUMNS, "task", "sample_id", "context_id", "cache_bytes")
    if results.empty:
        raise ValueError("results has no rows to make a table of.")
    # A frame that was read from CSV has NaN for an empty name.
    texts = {x: results[x].astype("string").fillna("").astype(str) for x in _TEXT_COLUMNS}
    return with_whole_batches(results.assign(**texts).reset_index(drop=True))


def _check_against(against: str | None, cells: pd.DataFrame) -> None:
    known = names.all_aliases(cells)
    if against is not None and against not in known:
        raise ValueError(
            f"against must be a press of these results ({', '.join(known)}); got {against!r}. "
            "For a table without marks, pass against=None, or --no-marks to the command."
        )
