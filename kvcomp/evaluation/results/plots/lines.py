"""Plots with a line for each press: quality against bytes, cost, and a sweep's overview."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from kvcomp.evaluation.results.columns import (
    CELL_COLUMNS,
    SETTING_COLUMNS,
    Metric,
    batch_columns,
    default_column,
    described,
    metric_of,
    with_whole_batches,
)
from kvcomp.evaluation.results.comparison import (
    Comparison,
    check_one_row_each,
    on_same_questions,
    with_compared_sizes,
)
from kvcomp.evaluation.results.load import with_byte_columns
from kvcomp.evaluation.results.names import named
from kvcomp.evaluation.results.plots import series as data
from kvcomp.evaluation.results.plots import style
from kvcomp.evaluation.results.plots.series import Appearance, Colors, Highlight, Labels
from kvcomp.evaluation.results.plots.style import LegendEntry
from kvcomp.evaluation.results.statistics import means

# ---- Quality against the bytes that it costs.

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


# ---- Time and memory against the context's length, and speed against the batch size.

_SAME_LENGTH = 1.1  # contexts up to this many times as long make one point
_AXES = ("context_tokens", "batch_size")
_BATCH_METRICS = ("tokens_per_second", "seconds_per_token")


def plot_cost(
    results: pd.DataFrame,
    ax: Axes | None = None,
    *,
    metric: str = "seconds_per_token",
    x: str = "context_tokens",
    colors: Colors = None,
    labels: Labels = None,
    highlight: Highlight = None,
    width: float | None = None,
) -> Axes:
    """Plot each cell's time or memory against the context's length, and return the axes.

    Times and peak memory need a sweep with `cost=true`. If there are more than nine presses, the
    cheapest and the dearest get a colour and a label. The arguments that are not listed here are
    those of [`plot_tradeoff`][kvcomp.plot_tradeoff].

    Args:
        metric: The cost to draw. It may also be `"tokens_per_second"`, `"first_token_seconds"` or
            `"peak_memory_bytes"`, or a size that every sweep measures: `"cache_bytes"`,
            `"peak_cache_bytes"` or `"mean_cache_bytes"`.
        x: With `"batch_size"`, the speed is drawn against the batch size instead.
    """
    if x not in _AXES:
        raise ValueError(f"x must be one of {', '.join(_AXES)}; got {x!r}.")
    if x == "batch_size":
        compared, points, xlabel = _by_batch_size(with_byte_columns(results), metric)
        shown = described(metric)
    else:
        results = data.across_lengths(results)
        data.check_one_setting(results)
        shown = metric_of(results, metric)
        (compared, points), xlabel = _by_length(results, shown.column), "Context (tokens)"
    appearance = Appearance(results, compared.cells, colors, labels, highlight)
    points = named(points.assign(y=points["y"] * shown.scale))
    baseline, pressed = data.split(points.sort_values("x"))

    is_new, ax = ax is None, style.axes_or_new(ax, width)
    legend = []
    if len(baseline):
        name, look = appearance.baseline_name, appearance.baseline_look
        [line] = ax.plot(baseline["x"], baseline["y"], marker="*", ms=11, label=name, **look)
        legend.append(style.LegendEntry(name, line))
    order = data.best_first(pressed, "y", shown.sign, among="place")
    extremes = chain.from_iterable(zip(order, reversed(order), strict=True))
    colored = sorted(appearance.choose_colors(ax, extremes), key=order.index)
    if shown.sign < 0:  # the legend lists the lines from the top
        colored.reverse()
    legend += draw_lines(ax, pressed, appearance, colored, data.sizes_in_order(pressed))
    ax.set(xlabel=xlabel, ylabel=style.plain(shown.label), ylim=(0, 1.08 * points["y"].max() or 1))
    if x == "batch_size":
        ax.set_xscale("log", base=2)
        ax.xaxis.set_minor_locator(NullLocator())
        batch_sizes = sorted(points["place"].unique())
        ax.set_xticks(batch_sizes, [str(size) for size in batch_sizes])
    else:
        ax.set_xlim(0, 1.04 * points["x"].max())
    return style.add_legend(style.finish(ax), legend + appearance.notes(), grow=is_new)


def _by_length(results: pd.DataFrame, metric: str) -> tuple[Comparison, pd.DataFrame]:
    """Each cell's points `x` and `y`. Those at one `place` can be compared."""
    rows = results.dropna(subset=metric)
    tokens = rows["context_tokens"]
    rows = rows.assign(x=tokens, y=rows[metric], place=_lengths(tokens))
    compared = on_same_questions(rows, within=["place"])
    cells = compared.rows.groupby([*CELL_COLUMNS, "place"], dropna=False, sort=False)
    return compared, cells[["x", "y"]].mean().reset_index()


def _by_batch_size(results: pd.DataFrame, metric: str) -> tuple[Comparison, pd.DataFrame, str]:
    """The same, with the axis's label."""
    data.check_one_setting(results)
    if metric not in _BATCH_METRICS:
        choices = " or ".join(_BATCH_METRICS)
        raise ValueError(f"With x='batch_size', metric must be {choices}; got {metric!r}.")
    if not has_batch_sizes(results):
        raise ValueError(
            "x='batch_size' needs tokens per second at a batch size that fitted all of a cell's "
            "contexts, and these results have none. They need cost=true with batch sizes."
        )
    compared = on_same_questions(_measured_in_batches(results))
    columns, rows = batch_columns(results), compared.rows
    parts = []
    for batch_size, column in columns.items():
        y = rows[column] if metric == "tokens_per_second" else batch_size / rows[column]
        cells = rows.assign(y=y).groupby(CELL_COLUMNS, dropna=False, sort=False)["y"]
        parts.append(cells.mean().reset_index().assign(x=batch_size, place=batch_size))
    lengths = dict.fromkeys(f"{x:,.0f}" for x in rows["context_tokens"].agg(["min", "max"]))
    xlabel = f"Batch size (contexts of {' to '.join(lengths)} tokens)"
    return compared, pd.concat(parts, ignore_index=True).dropna(subset="y"), xlabel


def has_batch_sizes(results: pd.DataFrame) -> bool:
    return not _measured_in_batches(results).empty


def _measured_in_batches(results: pd.DataFrame) -> pd.DataFrame:
    columns = list(batch_columns(results).values())
    return with_whole_batches(results).dropna(subset=columns, how="all")


def _lengths(tokens: pd.Series) -> pd.Series:
    """Each length, as the shortest of those that are near it."""
    shortest, near = 0, {}
    for length in sorted(tokens.unique()):
        shortest = near[length] = length if length > _SAME_LENGTH * shortest else shortest
    return tokens.map(near)


# ---- The plot that a sweep ends with: score or perplexity against the ratio, or against the bytes.

_DODGE = 0.04  # the ratio that the presses' points spread over, so that equal scores all show


def overview_png(table: pd.DataFrame) -> bytes:
    return style.as_png(overview_figure(table))


def overview_figure(table: pd.DataFrame) -> Figure:
    """From a `summary`: a panel for each setting, and a line for each press."""
    panels, drawn = named(table).groupby(SETTING_COLUMNS, sort=False), Figure()
    axes = style.grid(drawn, len(panels), 2, (8, 4.5))
    for ax, (setting, cells) in zip(axes, panels, strict=True):
        ax.set_title(style.plain("  ".join(setting), 64), fontsize=10)
        _draw_overview(ax, cells)
    return drawn


def _draw_overview(ax: Axes, cells: pd.DataFrame) -> None:
    metric, appearance = described(default_column(cells)), Appearance(cells, cells)
    cells = cells.assign(y=metric.scale * cells[metric.column]).dropna(subset="y")
    by_bytes = cells["bits"].notna().any() and cells["cache_fraction"].notna().all()
    placed_by_peak = cells["at_peak"] & (cells["ratio"].isna() | by_bytes)
    cells = data.with_peaks_marked(cells, placed_by_peak)
    colored = appearance.choose_colors(ax, data.best_first(data.split(cells)[1], "y", metric.sign))
    on_byte_axis = data.has_byte_axis(cells)
    if on_byte_axis:
        x, xlabel = cells["measured_byte_fraction"], ""
    elif by_bytes:
        x, xlabel = 1 - cells["cache_fraction"], "Share of the cache's bytes saved (measured)"
    else:
        shifts = {name: _DODGE * ((i + 0.5) / len(colored) - 0.5) for i, name in enumerate(colored)}
        x = cells["ratio"].fillna(cells["measured_ratio"])
        x += cells["variant"].map(shifts).astype(float).fillna(0)
        measured = " (measured where none is set)" if cells["ratio"].isna().any() else ""
        xlabel = f"Compression ratio{measured}"
    if placed_by_peak.any():
        xlabel += f"\n{data.PEAK_MARK.strip()}: the share saved of the uncompressed peak's bytes"
    if x.isna().any():
        xlabel += "\nCells are left out where the uncompressed peak was not measured"
    points, ylabel = cells.assign(x=x), metric.label
    if f"{metric.column}_low" in cells:
        ends = {end: metric.scale * cells[f"{metric.column}_{end}"] for end in ("low", "high")}
        points, ylabel = points.assign(**ends), style.with_intervals(ax, metric.label)
    baseline, pressed = data.split(points)
    name, look = appearance.baseline_name, appearance.baseline_look
    legend = [style.LegendEntry(name, ax.axhline(y, label=name, **look)) for y in baseline["y"]]
    legend += draw_lines(ax, pressed, appearance, colored)
    if on_byte_axis:
        style.byte_fraction_axis(ax, pressed["x"])
    else:
        ax.set(xlabel=xlabel, xlim=(min([0, *x.dropna()]) - 0.02, 1))
    ax.set_ylabel(ylabel)
    style.metric_axis(ax, "y", metric, cells["y"])
    style.add_legend(style.finish(ax), legend + appearance.notes())


# ---- A line for each press, of which only the most notable have a colour and a name.


def draw_lines(
    ax: Axes,
    points: pd.DataFrame,
    appearance: Appearance,
    colored: Sequence[str],
    sizes: Sequence[str] = (),
) -> list[LegendEntry]:
    """From named cells with `x`, `y` and, if they have them, `low` and `high`. Gives the legend.

    A press's sizes are joined in one line, unless `sizes` lists them: then each has a line of its
    own, in the press's colour and with the size's marker.
    """
    handles: dict[str, dict[str, Line2D]] = {}  # by the variant, and by the name that is shown
    for _, line in points.sort_values("x").groupby(["name", "size"] if sizes else ["name"]):
        cell = line.iloc[0].to_dict()
        variant, name = cell["variant"], appearance.name(cell)
        changes = {"label": f"{name} {cell['size']}".strip() if sizes else name}
        if sizes and variant in colored:
            changes["marker"] = style.size_marker(sizes.index(cell["size"]))
        handle = appearance.plot(ax, variant, line["x"], line["y"], **changes)
        if sizes:
            handle = Line2D([], [], **appearance.look(variant))
            handle.set_marker("")
        handles.setdefault(variant, {})[name] = handle
        if "low" in line and variant in colored:
            ends = line["x"], line["low"], line["high"]
            ax.vlines(*ends, color=handle.get_color(), alpha=0.4, linewidth=1)
    legend = [
        LegendEntry(name, handle, appearance.is_highlighted(variant))
        for variant in colored
        for name, handle in handles.pop(variant).items()
    ]
    if handles:
        others = f"{len(handles)} other{'s' * (len(handles) > 1)}"
        legend.append(LegendEntry(others, Line2D([], [], **style.OTHERS_LOOK)))
    return legend + style.size_legend(sizes)
