"""Quality against the bytes that it costs."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.plots.lines import draw_lines
from kvcomp.evaluation.results.load import CELL_COLUMNS
from kvcomp.evaluation.results.statistics import summarize

_SAME_BYTES = 0.002  # a share; presses at one ratio differ this much by rounding their quotas


def plot_tradeoff(
    results: pd.DataFrame, ax: Axes | None = None, *, metric: str | None = None
) -> Axes:
    """Each cell's `metric` against its measured bytes, with 95% intervals and the Pareto front.

    Of more than nine presses, those on the front and then the best are named. The rest are grey.
    """
    data.check_one_setting(results)
    shown = data.metric_of(results, metric)
    sizes = summarize(results.dropna(subset=shown.column), "cache_bytes")
    sizes = sizes[CELL_COLUMNS].assign(x=sizes["mean"] / 1e6)
    points = data.estimates(results, shown).rename(columns={"mean": "y"}).merge(sizes)
    front, (baseline, pressed) = _front(points, shown.sign), data.split(points)

    ax = style.axes_or_new(ax)
    band: Any = {"color": "gold", "linewidth": 6, "alpha": 0.45, "zorder": 0.5}
    legend: dict[str, Any] = {}
    steps = [*front["x"], points["x"].max()], [*front["y"], front["y"].iloc[-1]]
    [legend["Pareto front"]] = ax.step(*steps, where="post", label="Pareto front", **band)
    if len(baseline):
        ax.axhline(baseline["y"].mean(), **style.BASELINE_LOOK)
        ax.vlines(baseline["x"], baseline["low"], baseline["high"], color="0.25", linewidth=1)
        [legend[style.UNCOMPRESSED]] = ax.plot(
            baseline["x"], baseline["y"], marker="*", markersize=11, **style.BASELINE_LOOK
        )
    notable = [*data.split(front)[1]["name"], *data.best_first(pressed, "y", shown.sign)]
    legend |= draw_lines(ax, pressed, style.looks(notable))
    ax.set(
        xlabel="Cache (MB, measured)",
        ylabel=f"{shown.label}, with 95% intervals",
        xlim=(0, 1.04 * points["x"].max()),
        ylim=shown.limits,
    )
    return style.finish(ax, legend)


def _front(points: pd.DataFrame, sign: int) -> pd.DataFrame:
    """The points that none beats or equals with as few bytes, from the smallest."""
    points = points.assign(gain=sign * points["y"]).sort_values("x", kind="stable")
    size = (points["x"].pct_change() > _SAME_BYTES).cumsum()
    best = points.loc[points.groupby(size)["gain"].idxmax()]
    return best[~(best["gain"] <= best["gain"].cummax().shift())]
