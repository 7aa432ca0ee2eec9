"""The report's HTML page. The template escapes all that it is given."""

import base64
import json
from collections.abc import Iterator
from typing import Any

import jinja2
import pandas as pd

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.report import figures
from kvcomp.evaluation.results import store, table
from kvcomp.evaluation.results.comparison import with_remarks
from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import SETTING_COLUMNS
from kvcomp.evaluation.results.names import named
from kvcomp.evaluation.results.units import has_values, number_text


def as_html(
    title: str,
    stored: store.Stored,
    results: pd.DataFrame,
    board: pd.DataFrame,
    lost: pd.DataFrame,
    most_questions: int,
) -> str:
    settings, losses = [], dict(iter(lost.groupby(SETTING_COLUMNS)))
    boards = dict(iter(_by_setting(board)))
    for key, rows in _by_setting(results):
        (name, cells), *further = table.blocks(boards[key])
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
            "figures": _images(figures.of_setting(rows)),
            "lost_count": own["sample_id"].nunique(),
            "lost": list(_questions(stored, own, most_questions)),
            **_configuration(rows),
        }
        settings.append(setting)
    costs = {
        "  ".join(key).strip(): images
        for key, rows in _by_setting(data.across_lengths(results))
        if (images := _images(figures.of_costs(rows)))
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number_text
    return environment.get_template("report.html").render(
        title=title, settings=settings, costs=costs, text_columns=table.TEXT_COLUMNS
    )


def _by_setting(results: pd.DataFrame) -> Any:
    return results.groupby(SETTING_COLUMNS, sort=False)


def _unfinished(stored: store.Stored, rows: pd.DataFrame) -> list[str]:
    """The press of each cell that lacks some of the setting's questions, or all."""
    counts, setting = (
        rows["cell_id"].value_counts(),
        stored.cells[rows["cell_id"].iloc[0]]["setting"],
    )
    return [
        cell["press"]
        for key, cell in stored.cells.items()
        if cell["setting"] == setting and counts.get(key, 0) < len(stored.samples[setting])
    ]


def _images(drawn: figures.Captioned) -> list[dict[str, Any]]:
    return [
        {
            "caption": caption,
            "data": base64.b64encode(style.as_png(figure)).decode(),
            "width": round(100 * figure.get_figwidth()),
        }
        for caption, figure in drawn
    ]


def _questions(stored: store.Stored, lost: pd.DataFrame, most: int) -> Iterator[dict[str, Any]]:
    """Those that most cells lost come first. Cells that gave one answer are listed together."""
    chosen = lost["sample_id"].value_counts(sort=False).nlargest(most).index
    lost = named(lost[lost["sample_id"].isin(chosen)])
    lost = lost.assign(label=list(map(with_remarks, lost["label"], lost["remarks"])))
    by_question = dict(iter(lost.groupby("sample_id")))
    for sample_id in chosen:
        rows = by_question[sample_id]
        first = rows.iloc[0].to_dict()
        answers = rows.groupby(["prediction", "score"], sort=False)["label"].agg(list)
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
        (cell["label"], _json(cell["config"].get("press")))
        for cell in data.split(cells)[1].to_dict("records")
    ]
    return {"configuration": _json(shared, indent=2), "presses": presses}


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False)
