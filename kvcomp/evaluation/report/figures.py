"""The plots that a report's rows allow, each with its caption."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from kvcomp.evaluation.plots import data, diagnostics, maps, ranking
from kvcomp.evaluation.plots.cost import has_batch_sizes, plot_cost
from kvcomp.evaluation.plots.tradeoff import plot_tradeoff
from kvcomp.evaluation.results.comparison import on_same_questions
from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import COST_COLUMNS
from kvcomp.evaluation.results.units import default_column, has_values

_MAP_ROWS = 6  # in one figure, as the layout's time grows faster than a figure's panels
_COSTS = ["Time to the first token", "Time per later token", "Peak memory above the model"]
Captioned = Iterator[tuple[str, Figure]]


def of_setting(rows: pd.DataFrame) -> Captioned:
    if has_values(rows, default_column(rows)):
        yield from _quality(rows)
    if diagnostics.has_diagnostics(rows):
        caption = "Attention on evicted entries, and the error of the attention's output"
        for figure in diagnostics.diagnostics_figures(rows, _MAP_ROWS):
            yield caption, figure
    if has_batch_sizes(rows):
        ax = (figure := _figure()).add_subplot()
        plot_cost(rows, ax, metric="tokens_per_second", x="batch_size")
        yield "Speed against the batch size", figure


def _quality(rows: pd.DataFrame) -> Captioned:
    plot_tradeoff(rows, (figure := _figure()).add_subplot())
    yield "Quality against measured bytes", figure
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
        yield from _needles(rows)


def _needles(rows: pd.DataFrame) -> Captioned:
    """Where every press has the same few sizes, each has a row."""
    compared = on_same_questions(rows, "score")
    rows = compared.rows
    baseline, pressed = data.split(rows)
    sizes = set(pressed.groupby(["press", "press_options"])["cell_id"].nunique())
    across = min(sizes) if sizes in ({3}, {4}, {5}) else None
    caption = "Needles found, by depth and length"
    for part in (baseline, pressed) if across else (rows,):
        cells, step = [x for _, x in part.groupby("cell_id", sort=False)], _MAP_ROWS * (across or 4)
        for start in range(0, len(cells), step):
            yield caption, maps.needles_figure(compared, cells[start : start + step], across or 4)


def of_costs(rows: pd.DataFrame) -> Captioned:
    for column, caption in zip(COST_COLUMNS, _COSTS, strict=True):
        if rows[column].notna().any():
            plot_cost(rows, (figure := _figure()).add_subplot(), metric=column)
            yield caption, figure


def _figure() -> Figure:
    return Figure(figsize=(9, 4.8), layout="constrained")
