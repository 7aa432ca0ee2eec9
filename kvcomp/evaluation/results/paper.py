"""`paper_table`: methods by tasks, grouped by size."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

import pandas as pd

from kvcomp.evaluation.results import names
from kvcomp.evaluation.results import tables as markup
from kvcomp.evaluation.results.columns import (
    CELL_COLUMNS,
    SETTING_COLUMNS,
    Metric,
    check_columns,
    described,
    has_values,
    metric_of,
    with_whole_batches,
)
from kvcomp.evaluation.results.comparison import (
    OWN_PROMPTS,
    Comparison,
    check_one_row_each,
    held_sizes,
    on_same_questions,
    size_keys,
    with_remarks,
)
from kvcomp.evaluation.results.intervals import least_contexts
from kvcomp.evaluation.results.load import load_results, with_byte_columns
from kvcomp.evaluation.results.names import BASELINE, checked_names, fraction_text
from kvcomp.evaluation.results.statistics import (
    check_confidence,
    is_pooled,
    means,
    paired_differences,
)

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
    write = as_latex if format == "latex" else as_markdown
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


# ---- The columns of a paper's table: tasks, their average, and further metrics.

AVERAGE = "average"


@dataclass(frozen=True)
class Column:
    name: str  # what the user calls it
    heading: str
    metric: Metric
    task: str | None = None  # None for a column over all the table's tasks


def choose_columns(
    results: pd.DataFrame,
    main: Metric,
    chosen: str | Iterable[str] | None,
    digits: int | None,
    lower_is_better: str | Iterable[str],
) -> tuple[list[Column], pd.DataFrame]:
    """The columns, and the results of the tasks among them; of all tasks, if there is none."""
    numbers = [x for x in results.select_dtypes(["number", "bool"]).columns if isinstance(x, str)]
    lower = checked_names("lower_is_better", lower_is_better, numbers)

    def adjusted(metric: Metric) -> Metric:
        return replace(
            metric,
            sign=-1 if metric.column in lower else metric.sign,
            digits=metric.digits if digits is None else digits,
            significant=metric.significant if digits is None else 0,
        )

    tasks = list(results.loc[results[main.column].notna(), "task"].unique())
    heading = "Overall" if is_pooled(results, main.column) else "Average"
    average = Column(AVERAGE, heading, adjusted(main))
    by_task = {task: Column(task, task, adjusted(main), task) for task in tasks}
    if chosen is None:
        columns = [*by_task.values(), average] if len(tasks) > 1 else list(by_task.values())
        if lacking := [task for task in results["task"].unique() if task not in by_task]:
            warnings.warn(
                f"These tasks have no {main.column}, and are left out: {', '.join(lacking)}. "
                "For a table of them, choose a metric that they have.",
                stacklevel=3,
            )
    else:
        metrics = [adjusted(described(x)) for x in numbers if has_values(results, x)]
        offered = by_task.copy()  # a task keeps its name, even if a metric has the same
        for column in (average, *(Column(x.column, x.label, x) for x in metrics)):
            offered.setdefault(column.name, column)
        columns = [offered[name] for name in checked_names("columns", chosen, offered)]
    if not columns:
        raise ValueError(f"columns must name a task, a metric or {AVERAGE!r}; got none.")

    if shown_tasks := [column.task for column in columns if column.task is not None]:
        results = results[results["task"].isin(shown_tasks)]
    for column in columns:
        if not has_values(results, column.metric.column):
            raise ValueError(f"columns names {column.name!r}, which the tasks beside it lack.")
    return columns, results


# ---- The rows of a paper's table: cells, in groups of one size.

SIZE = "Size"


def choose_cells(results: pd.DataFrame, presses: str | Iterable[str] | None) -> pd.DataFrame:
    """The cells of these presses, each with its press's `place` among them."""
    cells = names.named(results[CELL_COLUMNS].drop_duplicates())
    if presses is None:
        return cells.assign(place=0)
    chosen = names.checked_names("presses", presses, names.all_aliases(cells))
    if not chosen:
        raise ValueError("presses must name at least one press; got none.")
    cells = cells[names.is_called(cells, chosen)]
    aliases = [names.closest_alias(cell, chosen) for cell in cells.to_dict("records")]
    return cells.assign(place=[chosen.index(str(alias)) for alias in aliases])


def ordered_rows(cells: pd.DataFrame, results: pd.DataFrame, compared: Comparison) -> pd.DataFrame:
    """The cells in the table's order, each with the number of its `group`, and its remarks.

    A size is measured against the baseline's in the `results`, even where that has no row.
    """
    baseline = results[results["press"] == BASELINE]
    pressed = compared.rows[compared.rows["press"] != BASELINE].merge(cells[CELL_COLUMNS])
    sizes = held_sizes(pd.concat([baseline, pressed], ignore_index=True))
    for part in (sizes, compared.cells):
        cells = cells.merge(part, on=CELL_COLUMNS, how="left")
    keys = size_keys(cells)
    size = list(keys.columns)
    keys = keys.assign(place=cells["place"]).sort_values([*size, "place"], kind="stable")
    group = (~keys.duplicated(size)).cumsum()
    return cells.loc[keys.index].assign(group=group).reset_index(drop=True)


def row_headings(rows: pd.DataFrame, labels: Mapping[str, str]) -> pd.MultiIndex:
    """The size and the method, after whichever of model, benchmark and setting differ.

    A benchmark is also named if its prompts are not the official ones.
    """
    has_own = rows["notes"].str.contains(OWN_PROMPTS)
    headings = {
        column.capitalize(): [
            with_remarks(labels.get(name, name), OWN_PROMPTS * (own and column == "benchmark"))
            for name, own in zip(rows[column], has_own, strict=True)
        ]
        for column in SETTING_COLUMNS
        if rows[column].nunique() > 1 or (column == "benchmark" and has_own.any())
    }
    sizes = {number: _size(group) for number, group in rows.groupby("group")}
    headings[SIZE] = [sizes[number] for number in rows["group"]]
    headings["Method"] = methods = [_method(cell, labels) for cell in rows.to_dict("records")]
    index = pd.MultiIndex.from_frame(pd.DataFrame(headings))
    if index.has_duplicates:
        twice = ", ".join(index[index.duplicated()][0])
        raise ValueError(f"labels must tell the rows apart, and two are called: {twice}.")
    headings["Method"] = list(map(with_remarks, methods, rows["remarks"]))
    return pd.MultiIndex.from_frame(pd.DataFrame(headings))


def _size(group: pd.DataFrame) -> str:
    """What the group's cells asked for, and what they hold if that does not follow from it."""
    cell = group.iloc[0]
    if cell["press"] == BASELINE:
        return "full"
    if cell["byte_fraction"] > 0:
        return f"{fraction_text(cell['byte_fraction'])} of the bytes"
    parts = [f"{name} {cell[name]:.10g}" for name in ("ratio", "budget") if pd.notna(cell[name])]
    has_request = bool(parts)
    if cell["bits"] > 0:
        parts = [*(part for part in parts if part != "ratio 0"), f"{cell['bits']:.0f} bits"]
    if pd.isna(cell["compared_bytes"]):
        return ", ".join(parts) or "not measured"
    if not (has_request and group["usual_size"].all()):
        parts.append(f"holds {group['compared_bytes'].max() / 1e6:.4g} MB")
    return ", ".join(parts)


def _method(cell: names.Cell, labels: Mapping[str, str]) -> str:
    name = names.display_name(cell, {BASELINE: "Uncompressed", **labels})
    size_tells_bits = pd.isna(cell["byte_fraction"])
    return name.removesuffix(f" bits={cell['bits']:.0f}") if size_tells_bits else name


# ---- The numbers of a paper's table, which of them are the best, and which differ from another's.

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


# ---- A paper's table as LaTeX and as Markdown.


def as_latex(table: pd.DataFrame, metrics: list[Metric], note: str, footnotes: list[str]) -> str:
    """The note is a comment, for the author to put into a caption. Footnotes are printed."""
    headings = _row_headings(table, markup.latex_text)
    rules = ["\\midrule\n" if opens else "" for opens in _opens_group(table)[1:]]
    headings.iloc[:, 0] = ["", *rules] + headings.iloc[:, 0]
    # The dagger takes no room, so that the digits of a column stay aligned.
    numbers = _numbers(table, metrics, r"\textbf{{{}}}", r"\rlap{$^\dagger$}", missing="--")
    cells = pd.concat([headings, numbers.rename(columns=markup.latex_text)], axis="columns")
    written = markup.latex_table(cells, _flush_left(table), "small")
    below = "".join(rf"\par{{\footnotesize {markup.latex_text(x)}\par}}" + "\n" for x in footnotes)
    return f"% {markup.one_line(note)}\n{written}\n{below}"


def as_markdown(table: pd.DataFrame, metrics: list[Metric], note: str, footnotes: list[str]) -> str:
    headings = _row_headings(table, markup.markdown_text)
    numbers = _numbers(table, metrics, "**{}**", "†", missing="–")
    cells = pd.concat([headings, numbers.rename(columns=markup.markdown_text)], axis="columns")
    below = markup.markdown_text(" ".join([note, *footnotes]))
    return f"{markup.markdown_table(cells, _flush_left(table))}\n\n{below}\n"


def _row_headings(table: pd.DataFrame, escape: Callable[[str], str]) -> pd.DataFrame:
    """A size or a setting is named on its first row only."""
    names = table.index.to_frame(index=False)
    headings = names.map(escape).assign(**{SIZE: names[SIZE]})  # sizes are our own plain words
    for count, level in enumerate(names.columns[:-1], start=1):
        headings[level] = headings[level].mask(names.iloc[:, :count].duplicated(), "")
    return headings


def _opens_group(table: pd.DataFrame) -> list[bool]:
    return list(~table.index.droplevel(-1).duplicated())


def _flush_left(table: pd.DataFrame) -> list[bool]:
    return [True] * table.index.nlevels + [False] * len(table["value"].columns)


def _numbers(
    table: pd.DataFrame, metrics: list[Metric], bold: str, mark: str, missing: str
) -> pd.DataFrame:
    def text(value: float, is_best: bool, differs: bool, metric: Metric) -> str:
        if pd.isna(value):
            return missing
        number = metric.text(value)
        return (bold.format(number) if is_best else number) + (mark if differs else "")

    columns = {}
    for heading, metric in zip(table["value"].columns, metrics, strict=True):
        values, best, differs = (table[part, heading] for part in ("value", "best", "differs"))
        cells = zip(values, best, differs.fillna(False), strict=True)
        columns[heading] = [text(*cell, metric) for cell in cells]
    return pd.DataFrame(columns)
