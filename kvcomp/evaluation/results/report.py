"""`write_report`: a results folder as one HTML page, and as tables."""

import base64
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from kvcomp.evaluation.results import store, tables
from kvcomp.evaluation.results.columns import (
    CELL_COLUMNS,
    COST_COLUMNS,
    SETTING_COLUMNS,
    column_named,
    default_metric,
    has_values,
    number_text,
)
from kvcomp.evaluation.results.comparison import further_comparisons, on_same_questions
from kvcomp.evaluation.results.load import as_frame, read_folder
from kvcomp.evaluation.results.names import BASELINE, named, with_remarks
from kvcomp.evaluation.results.plots import lines, maps, ranking, series, style
from kvcomp.evaluation.results.summary import leaderboard
from kvcomp.files import write_files
from kvcomp.press.budget import check_count

_QUESTION = [*SETTING_COLUMNS, "sample_id"]
_ANSWER = ["prediction", "score"]
_MAP_ROWS = 6  # in one figure, as the layout's time grows faster than a figure's panels
# The leaderboard's room on the page, and what report.html's type takes of it in a wide font.
_PAGE_PIXELS, _PADDING_PIXELS = 1240, 12
_LETTER_PIXELS, _INTERVAL_LETTER_PIXELS = 8, 6
_LEAST_NAME_LETTERS = 15  # in a line of a name that is wrapped

_Captioned = Iterator[tuple[str, Figure]]


def write_report(path: str | os.PathLike[str], *, questions: int = 100) -> Path:
    """Write `report.html` and its tables into a results folder, and return the page's path.

    Args:
        path: The results folder.
        questions: The most lost questions that the page shows for each setting.
    """
    check_count("questions", questions)
    folder = Path(path).expanduser().absolute()
    stored = read_folder(folder)
    results = as_frame(stored)
    if results.empty:
        raise ValueError(
            f"{folder} holds no answer yet. The sweep's logs are in its `logs` folder."
        )
    board, lost = leaderboard(results), _lost_answers(results)
    further = [leaderboard(*x) for x in further_comparisons(results)]
    boards = pd.concat([board, *further], ignore_index=True)
    texts = {
        "report.html": _page(folder.name, stored, results, boards, lost, questions),
        "leaderboard.md": tables.as_markdown(boards),
        "leaderboard.tex": tables.as_latex(boards),
    }
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    files["leaderboard.csv"] = tables.as_csv(board)
    files["lost.csv"] = tables.as_csv(lost)
    write_files(folder, files)
    return folder / "report.html"


def _lost_answers(results: pd.DataFrame) -> pd.DataFrame:
    """The rows that score at most half of what the baseline does, where that is above 0."""
    baseline = results.loc[results["press"] == BASELINE, [*_QUESTION, *_ANSWER]]
    columns = [*CELL_COLUMNS, "cell_id", "task", "sample_id", "question", "references", *_ANSWER]
    rows = results[columns].merge(baseline, on=_QUESTION, suffixes=("", "_baseline"))
    lost = rows[(rows["score_baseline"] > 0) & (rows["score"] <= rows["score_baseline"] / 2)]
    cells = on_same_questions(results).cells[[*CELL_COLUMNS, "remarks", "notes"]]
    return lost.merge(cells, on=CELL_COLUMNS, how="left")


def _page(
    title: str,
    stored: store.Stored,
    results: pd.DataFrame,
    board: pd.DataFrame,
    lost: pd.DataFrame,
    most_questions: int,
) -> str:
    """The template escapes all that it is given."""
    settings, losses = [], dict(iter(lost.groupby(SETTING_COLUMNS)))
    boards = dict(iter(_by_setting(board)))
    for key, rows in _by_setting(results):
        (name, cells), *further = tables.blocks(boards[key])
        own = losses.get(key, lost[:0])
        setting = {
            "name": name,
            "cells": cells,
            "further": further,
            "questions": rows["sample_id"].nunique(),
            "contexts": rows["context_id"].nunique(),
            "unfinished": _unfinished(stored, rows),
            "has_baseline": (rows["press"] == BASELINE).any(),
            "labelled": rows["score"].notna().any(),
            "has_perplexity": has_values(rows, "perplexity"),
            "figures": _images(_setting_figures(rows)),
            "lost_count": own["sample_id"].nunique(),
            "lost": list(_questions(stored, own, most_questions)),
            **_configuration(rows),
        }
        settings.append(setting)
    costs = {
        "  ".join(key).strip(): images
        for key, rows in _by_setting(series.across_lengths(results))
        if (images := _images(_cost_figures(rows)))
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number_text, "parts": _page_wide_parts}
    return environment.get_template("report.html").render(
        title=title, settings=settings, costs=costs, text_columns=tables.TEXT_COLUMNS
    )


def _page_wide_parts(cells: pd.DataFrame) -> list[pd.DataFrame]:
    """A leaderboard, in as many tables as it takes for none to scroll sideways.

    The page wraps names and headings, and puts an interval below its mean.
    """

    def pixels(column: str) -> float:
        texts, _, intervals = zip(*(text.partition(" [") for text in cells[column]), strict=True)
        letters = max(map(len, [*texts, *column.split()]))
        if column in tables.TEXT_COLUMNS:
            return _LETTER_PIXELS * min(letters, _LEAST_NAME_LETTERS)
        return max(_LETTER_PIXELS * letters, _INTERVAL_LETTER_PIXELS * max(map(len, intervals)))

    widths = {column: pixels(column) + _PADDING_PIXELS for column in cells.columns}
    return [cells[part] for part in tables.in_parts(cells, widths, _PAGE_PIXELS)]


def _by_setting(results: pd.DataFrame) -> Any:
    return results.groupby(SETTING_COLUMNS, sort=False)


def _unfinished(stored: store.Stored, rows: pd.DataFrame) -> list[str]:
    """The press of each cell that lacks some of the setting's questions, or all."""
    counts = rows["cell_id"].value_counts()
    setting = stored.cells[rows["cell_id"].iloc[0]]["setting"]
    return [
        cell["press"]
        for key, cell in stored.cells.items()
        if cell["setting"] == setting and counts.get(key, 0) < len(stored.samples[setting])
    ]


def _questions(stored: store.Stored, lost: pd.DataFrame, most: int) -> Iterator[dict[str, Any]]:
    """Those that most cells lost come first. Cells that gave one answer are listed together."""
    chosen = lost["sample_id"].value_counts(sort=False).nlargest(most).index
    lost = named(lost[lost["sample_id"].isin(chosen)])
    lost = lost.assign(full_name=list(map(with_remarks, lost["full_name"], lost["remarks"])))
    by_question = dict(iter(lost.groupby("sample_id")))
    for sample_id in chosen:
        rows = by_question[sample_id]
        first = rows.iloc[0].to_dict()
        answers = rows.groupby(["prediction", "score"], sort=False)["full_name"].agg(list)
        yield first | {
            "references": [x if isinstance(x, str) else _json(x) for x in first["references"]],
            "passage": stored.passage(first["cell_id"], sample_id),
            "count": len(rows),
            "answers": [(*answer, cells) for answer, cells in answers.items()],
        }


def _configuration(rows: pd.DataFrame) -> dict[str, Any]:
    cells = named(rows.drop_duplicates("cell_id"))
    shared = {name: value for name, value in cells["config"].iloc[0].items() if name != "press"}
    presses = [
        (cell["full_name"], _json(cell["config"].get("press")))
        for cell in series.split(cells)[1].to_dict("records")
    ]
    return {"configuration": _json(shared, indent=2), "presses": presses}


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False)


def _setting_figures(rows: pd.DataFrame) -> _Captioned:
    if has_values(rows, default_metric(rows).name):
        yield from _quality_figures(rows)
    if maps.has_diagnostics(rows):
        caption = "Attention on evicted entries, and the error of the attention's output"
        for figure in maps.diagnostics_figures(rows, _MAP_ROWS):
            yield caption, figure
    if lines.has_batch_sizes(rows):
        ax = (figure := _figure()).add_subplot()
        lines.plot_cost(rows, ax, metric="tokens_per_second", x="batch_size")
        yield "Speed against the batch size", figure


def _quality_figures(rows: pd.DataFrame) -> _Captioned:
    lines.plot_tradeoff(rows, (figure := _figure()).add_subplot())
    yield "Quality against measured bytes", figure
    if series.has_read_axis(rows):
        lines.plot_tradeoff(rows, (figure := _figure()).add_subplot(), x="read")
        yield "Quality against the bytes that a step reads", figure
    if (rows["press"] != BASELINE).any():
        yield "Every press, the best on top", ranking.ranking_figure(rows)
        if has_values(rows, "score") and has_values(rows, "perplexity"):
            yield "Perplexity; less is better", ranking.ranking_figure(rows, "perplexity")
        if rows["kl_divergence"].notna().any():
            caption = "Distance from the uncompressed model; less is better"
            yield caption, ranking.ranking_figure(rows, "kl_divergence")
        if rows["task"].nunique() > 1:
            yield "Each task, with 95% intervals", ranking.tasks_figure(rows)
    if maps.has_needles(rows) and rows["score"].notna().any():
        yield from _needle_figures(rows)


def _needle_figures(rows: pd.DataFrame) -> _Captioned:
    """Where every press has the same few sizes, each has a row."""
    compared = on_same_questions(rows, "score")
    rows = compared.rows
    baseline, pressed = series.split(rows)
    sizes = set(pressed.groupby(["press", "press_options"])["cell_id"].nunique())
    across = min(sizes) if sizes in ({3}, {4}, {5}) else None
    caption = "Needles found, by depth and length"
    for part in (baseline, pressed) if across else (rows,):
        cells, step = [x for _, x in part.groupby("cell_id", sort=False)], _MAP_ROWS * (across or 4)
        for start in range(0, len(cells), step):
            yield caption, maps.needles_figure(compared, cells[start : start + step], across or 4)


def _cost_figures(rows: pd.DataFrame) -> _Captioned:
    for column in COST_COLUMNS:
        if rows[column].notna().any():
            lines.plot_cost(rows, (figure := _figure()).add_subplot(), metric=column)
            yield column_named(column).label, figure


def _figure() -> Figure:
    return Figure(figsize=(9, 4.8), layout="constrained")


def _images(drawn: _Captioned) -> list[dict[str, Any]]:
    return [
        {
            "caption": caption,
            "data": base64.b64encode(style.as_png(figure)).decode(),
            "width": round(100 * figure.get_figwidth()),
        }
        for caption, figure in drawn
    ]
