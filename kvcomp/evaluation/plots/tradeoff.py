"""Quality against the bytes that it costs."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.plots.appearance import Appearance, Colors, Highlight, Labels
from kvcomp.evaluation.plots.lines import draw_lines
from kvcomp.evaluation.plots.style import LegendEntry
from kvcomp.evaluation.results.comparison import check_one_row_each, on_same_questions
from kvcomp.evaluation.results.load import CELL_COLUMNS
from kvcomp.evaluation.results.sizes import with_compared_sizes
from kvcomp.evaluation.results.statistics import means
from kvcomp.evaluation.results.units import Metric, metric_of

_SAME_BYTES = 0.002  # a share; presses at one ratio differ this much by rounding their quotas


def plot_tradeoff(
    results: pd.DataFrame,
    ax: Axes | None = None,
    *,
    metric: str | None = None,
    colors: Colors = None,
    labels: Labels = None,
    highlight: Highlight = None,
    width: float | None = None,
) -> Axes:
    """Plot each cell's quality against its measured bytes, and return the axes.

    The plot shows 95% intervals and the Pareto front. If there are more than nine presses, nine get
    a colour and a label: first those on a front, and then the best. The others are grey.

    A cell that evicts while decoding is placed at its peak size. Such cells have a front of their
    own, and are compared with the baseline at its peak. If any cell was sized by a byte fraction,
    the axis shows shares of a 16-bit cache.

    Args:
        results: Rows of [`load_results`][kvcomp.load_results], all of one setting.
        ax: The axes to draw on. By default a new figure is made.
        metric: The column of numbers to draw. By default it is the score, or else the perplexity,
            or else top-1 agreement.
        colors: The matplotlib colour of a press, by its name.
        labels: The text to show for a press, by its name.
        highlight: A press, or a list of them, to draw heavier than the others.
        width: The width of the new figure, in inches.
    """
    data.check_one_setting(results)
    check_one_row_each(results)
    shown = metric_of(results, metric)
    compared = on_same_questions(with_compared_sizes(results), shown.column)
    rows, appearance = compared.rows, Appearance(results, compared.cells, colors, labels, highlight)
    on_byte_axis = data.has_byte_axis(rows)
    points = _points(rows, shown, on_byte_axis)
    baseline, pressed = data.split(points)

    is_new, ax = ax is None, style.axes_or_new(ax, width)
    legend: list[LegendEntry] = []
    notable: list[str] = []
    if len(baseline):
        ax.axhline(baseline["y"].mean(), **appearance.baseline_look)
    for at_peak, comparable in points.groupby("at_peak"):
        front = _front(comparable, shown.sign)
        legend += _draw_front_and_baseline(ax, front, comparable, bool(at_peak), appearance)
        notable += list(data.split(front)[1]["variant"])
    notable += data.best_first(pressed, "y", shown.sign)
    legend += draw_lines(ax, pressed, appearance, appearance.choose_colors(ax, notable))
    xlabel = "Cache (MB, measured)"
    if points["at_peak"].any():
        xlabel = "Cache (MB) at the answer's peak"
        if not points["at_peak"].all():
            xlabel += f" where marked{data.PEAK_MARK}, else after the context"
    if on_byte_axis:
        style.byte_fraction_axis(ax, points["x"])
    else:
        ax.set(xlabel=xlabel, xlim=(0, 1.04 * points["x"].max()))
    ax.set(ylabel=style.with_intervals(ax, shown.label))
    style.metric_axis(ax, "y", shown, points["y"])
    return style.add_legend(style.finish(ax), legend + appearance.notes(), grow=is_new)


def _points(rows: pd.DataFrame, shown: Metric, on_byte_axis: bool) -> pd.DataFrame:
    """A point for each cell, and one for the baseline at each moment that a press is measured."""
    points = data.estimates(rows, shown).rename(columns={"mean": "y"})
    baseline, pressed = data.split(rows)
    if pressed["at_peak"].any():
        peaks = baseline.assign(at_peak=True, compared_bytes=baseline["peak_cache_bytes"])
        rows = pd.concat([pressed if pressed["at_peak"].all() else rows, peaks])
    column, unit = ("measured_byte_fraction", 1) if on_byte_axis else ("compared_bytes", 1e6)
    sizes = means(rows, column, ["at_peak"])
    points = points.merge(sizes[[*CELL_COLUMNS, "at_peak"]].assign(x=sizes["mean"] / unit))
    return data.with_peaks_marked(points, points["at_peak"])


def _draw_front_and_baseline(
    ax: Axes, front: pd.DataFrame, points: pd.DataFrame, at_peak: bool, appearance: Appearance
) -> list[LegendEntry]:
    """Of `points` that were all measured at one moment. Gives the legend."""
    mark = data.PEAK_MARK if at_peak else ""
    color = "skyblue" if at_peak else "gold"
    band: Any = {"color": color, "linewidth": 6, "alpha": 0.45, "zorder": 0.5}
    steps = [*front["x"], points["x"].max()], [*front["y"], front["y"].iloc[-1]]
    lines = ax.step(*steps, where="post", label=f"Pareto front{mark}", **band)
    baseline = data.split(points)[0]
    if len(baseline):
        ends = baseline["x"], baseline["low"], baseline["high"]
        ax.vlines(*ends, color=appearance.baseline_look["color"], linewidth=1)
        star = {"marker": "*", "markersize": 11, "markerfacecolor": "white" if at_peak else None}
        look = {"label": appearance.baseline_name + mark, **star, **appearance.baseline_look}
        lines += ax.plot(baseline["x"], baseline["y"], **look)
    return [LegendEntry(str(line.get_label()), line) for line in lines]


def _front(points: pd.DataFrame, sign: int) -> pd.DataFrame:
    """The points that none beats or equals with as few bytes, from the smallest.

    The cells of one byte fraction count as equally large.
    """
    largest = points.groupby("byte_fraction")["x"].transform("max").fillna(points["x"])
    points = points.assign(gain=sign * points["y"], held=largest).sort_values("held", kind="stable")
    size = (points["held"].pct_change() > _SAME_BYTES).cumsum()
    best = points.loc[points.groupby(size)["gain"].idxmax()]
    return best[~(best["gain"] <= best["gain"].cummax().shift())]
