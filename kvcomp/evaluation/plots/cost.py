"""Time and memory against the context's length."""

from itertools import chain
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.plots.lines import draw_lines
from kvcomp.evaluation.results.load import CELL_COLUMNS

_SAME_LENGTH = 1.1  # contexts up to this many times as long make one point


def plot_cost(
    results: pd.DataFrame, ax: Axes | None = None, *, metric: str = "seconds_per_token"
) -> Axes:
    """Each cell's cost against the tokens of the context, from a sweep with `cost=true`.

    `metric` may also be "first_token_seconds", "peak_memory_bytes", or a size that every sweep
    measures: "cache_bytes", "peak_cache_bytes" or "mean_cache_bytes". Of more than nine cells, the
    cheapest and the dearest are named.
    """
    results = data.across_lengths(results)
    data.check_one_setting(results)
    shown = data.metric_of(results, metric)
    rows = results.dropna(subset=metric)
    rows = rows.assign(x=rows["context_tokens"], y=rows[metric] * shown.scale)
    cells = rows.groupby([*CELL_COLUMNS, _lengths(rows["x"])], dropna=False, sort=False)
    points = data.named(cells[["x", "y"]].mean().reset_index())
    points["name"] = points["label"]
    baseline, pressed = data.split(points.sort_values("x"))

    ax = style.axes_or_new(ax)
    legend: dict[str, Any] = {}
    if len(baseline):
        look = {"marker": "*", "markersize": 11, "label": style.UNCOMPRESSED, **style.BASELINE_LOOK}
        [legend[style.UNCOMPRESSED]] = ax.plot(baseline["x"], baseline["y"], **look)
    order = data.best_first(pressed, "y", shown.sign, among="length")
    extremes = style.looks(chain.from_iterable(zip(order, reversed(order), strict=True)))
    legend |= draw_lines(ax, pressed, {x: extremes[x] for x in reversed(order) if x in extremes})
    ax.set(xlabel="Context (tokens)", ylabel=style.plain(shown.label))
    ax.set(xlim=(0, 1.04 * points["x"].max()), ylim=(0, 1.08 * points["y"].max() or 1))
    return style.finish(ax, legend)


def _lengths(tokens: pd.Series) -> pd.Series:
    """Each length, as the shortest of those that are near it."""
    shortest, near = 0, {}
    for length in sorted(tokens.unique()):
        shortest = near[length] = length if length > _SAME_LENGTH * shortest else shortest
    return tokens.map(near).rename("length")
