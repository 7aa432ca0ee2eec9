"""Plots with a line for each press: quality against bytes, cost, and a sweep's overview."""

from collections.abc import Iterable, Mapping, Sequence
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
    Column,
    batch_columns,
    chosen_metric,
    column_named,
    default_metric,
    with_later_columns,
    with_whole_batches,
)
from kvcomp.evaluation.results.comparison import (
    Comparison,
    check_one_row_each,
    on_same_questions,
    with_compared_sizes,
)
from kvcomp.evaluation.results.names import named
from kvcomp.evaluation.results.plots import series, style
from kvcomp.evaluation.results.plots.series import Appearance
from kvcomp.evaluation.results.plots.style import LegendEntry, Look
from kvcomp.evaluation.results.repeats import with_repeat_metrics
from kvcomp.evaluation.results.statistics import means

_SAME_BYTES = 0.002  # a share; presses at one ratio differ this much by rounding their quotas
_SAME_LENGTH = 1.1  # contexts up to this many times as long make one point
_DODGE = 0.04  # the ratio that the presses' points spread over, so that equal scores all show
_AXES = ("context_tokens", "batch_size")
_BATCH_METRICS = ("tokens_per_second", "seconds_per_token")
_FRONT_LOOK: Look = {"color": "black", "linewidth": 0.8, "zorder": 1.5}


def plot_tradeoff(
    results: pd.DataFrame,
    ax: Axes | None = None,
    *,
    metric: str | None = None,
    x: str = "held",
    pareto_front: bool = True,
    colors: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    latex_labels: bool = False,
    highlight: str | Iterable[str] | None = None,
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
            or else top-1 agreement. With repeats, it may also be `"majority_vote"`, or pass@k,
            such as `"pass@4"`.
        x: The bytes to draw against: those that are `"held"`, or those that a step has `"read"`.
        pareto_front: Whether to draw the front, as a thin line.
        colors: The matplotlib colour of a press, by its name.
        labels: The text to show for a press, a size or the metric, by its name.
        latex_labels: Whether the labels are LaTeX, such as `r"H$_2$O"`. matplotlib then sets what
            stands between dollar signs as a formula. By default they are text.
        highlight: A press, or a list of them, to draw heavier than the others.
        width: The width of the new figure, in inches.
    """
    results = with_later_columns(results)
    series.check_one_setting(results)
    check_one_row_each(results)
    results = with_repeat_metrics(results, [metric])
    shown = chosen_metric(results, metric)
    if x not in ("held", "read"):
        raise ValueError(f"x must be held or read; got {x!r}.")
    compared = on_same_questions(with_compared_sizes(results), shown.name)
    appearance = Appearance(results, compared.cells, labels, latex_labels, colors, highlight)
    rows, on_byte_axis = compared.rows, x == "read" or series.has_byte_axis(compared.rows)
    if x == "read":
        if "read_fraction" not in rows or rows["read_fraction"].isna().any():
            raise ValueError(
                "x='read' needs read_fraction in every row. A streamed text has none, and nor do "
                "the results of a release that did not count it."
            )
        points = _points(rows.assign(at_peak=False), shown, "read_fraction")
    else:
        points = _points(
            rows, shown, "measured_byte_fraction" if on_byte_axis else "compared_bytes"
        )
    baseline, pressed = series.split(points)

    is_new, ax = ax is None, style.axes_or_new(ax, width)
    legend: list[LegendEntry] = []
    notable: list[str] = []
    if len(baseline):
        ax.axhline(baseline["y"].mean(), **appearance.baseline_look)
    for at_peak, comparable in points.groupby("at_peak"):
        front = _front(
            comparable, shown.sign, "target_read_fraction" if x == "read" else "byte_fraction"
        )
        if pareto_front:
            legend += _draw_front(ax, front, comparable["x"].max(), bool(at_peak))
        legend += _draw_baseline(ax, series.split(comparable)[0], bool(at_peak), appearance)
        notable += list(series.split(front)[1]["variant"])
    notable += series.best_first(pressed, "y", shown.sign)
    legend += _draw_lines(ax, pressed, appearance, appearance.choose_colors(ax, notable))
    xlabel = "Cache (MB, measured)"
    if points["at_peak"].any():
        xlabel = "Cache (MB) at its peak"
        if not points["at_peak"].all():
            xlabel += f"\nwhere marked{series.PEAK_MARK}, else after the context"
    if on_byte_axis:
        style.byte_fraction_axis(ax, points["x"], are_read=x == "read")
    else:
        ax.set(xlabel=xlabel, xlim=(0, 1.04 * points["x"].max()))
    ax.set(ylabel=style.with_intervals(ax, shown, appearance.labels))
    style.metric_axis(ax, "y", shown, points["y"])
    return _finished(ax, legend, appearance, grow=is_new)


def _points(rows: pd.DataFrame, shown: Column, column: str) -> pd.DataFrame:
    """A point for each cell, and one for the baseline at each moment that a press is measured."""
    points = series.estimates(rows, shown).rename(columns={"mean": "y"})
    baseline, pressed = series.split(rows)
    if pressed["at_peak"].any():
        peaks = baseline.assign(at_peak=True, compared_bytes=baseline["peak_cache_bytes"])
        rows = pd.concat([pressed if pressed["at_peak"].all() else rows, peaks])
    unit = 1e6 if column == "compared_bytes" else 1
    sizes = means(rows, column, ["at_peak"])
    points = points.merge(sizes[[*CELL_COLUMNS, "at_peak"]].assign(x=sizes["mean"] / unit))
    return series.with_peaks_marked(points, points["at_peak"])


def _draw_front(ax: Axes, front: pd.DataFrame, end: float, at_peak: bool) -> list[LegendEntry]:
    """Of the cells that were measured at one moment, up to the size `end`. Gives the legend."""
    name = "Pareto front" + series.PEAK_MARK * at_peak
    steps = [*front["x"], end], [*front["y"], front["y"].iloc[-1]]
    [line] = ax.step(*steps, where="post", label=name, ls=":" if at_peak else "-", **_FRONT_LOOK)
    return [LegendEntry(name, line)]


def _draw_baseline(
    ax: Axes, baseline: pd.DataFrame, at_peak: bool, appearance: Appearance
) -> list[LegendEntry]:
    """As a star with its interval, which is hollow at the peak. Gives the legend."""
    if baseline.empty:
        return []
    name, look = appearance.baseline_name + series.PEAK_MARK * at_peak, appearance.baseline_look
    ax.vlines(baseline["x"], baseline["low"], baseline["high"], color=look["color"], linewidth=1)
    look |= {"marker": "*", "markersize": 11, "markerfacecolor": "white" if at_peak else None}
    [line] = ax.plot(baseline["x"], baseline["y"], label=name, **look)
    return [LegendEntry(name, line)]


def _front(points: pd.DataFrame, sign: int, target: str) -> pd.DataFrame:
    """The points that none beats or equals with as few bytes, from the smallest.

    The cells with one value in the column `target` count as equally large.
    """
    largest = points.groupby(target)["x"].transform("max").fillna(points["x"])
    points = points.assign(gain=sign * points["y"], held=largest).sort_values("held", kind="stable")
    size = (points["held"].pct_change() > _SAME_BYTES).cumsum()
    best = points.loc[points.groupby(size)["gain"].idxmax()]
    return best[~(best["gain"] <= best["gain"].cummax().shift())]


def plot_cost(
    results: pd.DataFrame,
    ax: Axes | None = None,
    *,
    metric: str = "seconds_per_token",
    x: str = "context_tokens",
    colors: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    latex_labels: bool = False,
    highlight: str | Iterable[str] | None = None,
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
    results = with_later_columns(results)
    if x not in _AXES:
        raise ValueError(f"x must be one of {', '.join(_AXES)}; got {x!r}.")
    if x == "batch_size":
        compared, points, xlabel = _by_batch_size(results, metric)
        shown = column_named(metric)
    else:
        results = series.across_lengths(results)
        series.check_one_setting(results)
        results = with_repeat_metrics(results, [metric])
        shown = chosen_metric(results, metric)
        (compared, points), xlabel = _by_length(results, shown.name), "Context (tokens)"
    appearance = Appearance(results, compared.cells, labels, latex_labels, colors, highlight)
    points = named(points.assign(y=points["y"] * shown.scale))
    baseline, pressed = series.split(points.sort_values("x"))

    is_new, ax = ax is None, style.axes_or_new(ax, width)
    legend = []
    if len(baseline):
        name, look = appearance.baseline_name, appearance.baseline_look
        [line] = ax.plot(baseline["x"], baseline["y"], marker="*", ms=11, label=name, **look)
        legend.append(LegendEntry(name, line))
    order = series.best_first(pressed, "y", shown.sign, among="place")
    extremes = chain.from_iterable(zip(order, reversed(order), strict=True))
    colored = sorted(appearance.choose_colors(ax, extremes), key=order.index)
    if shown.sign < 0:  # the legend lists the lines from the top
        colored.reverse()
    legend += _draw_lines(ax, pressed, appearance, colored, series.sizes_in_order(pressed))
    ylabel = style.metric_label(shown, appearance.labels)
    ax.set(xlabel=xlabel, ylabel=ylabel, ylim=(0, 1.08 * points["y"].max() or 1))
    if x == "batch_size":
        ax.set_xscale("log", base=2)
        ax.xaxis.set_minor_locator(NullLocator())
        batch_sizes = sorted(points["place"].unique())
        ax.set_xticks(batch_sizes, [str(size) for size in batch_sizes])
    else:
        ax.set_xlim(0, 1.04 * points["x"].max())
    return _finished(ax, legend, appearance, grow=is_new)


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
    series.check_one_setting(results)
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


def overview_png(table: pd.DataFrame) -> bytes:
    """The plot that a sweep ends with: its metric against the ratio, or against the bytes."""
    return style.as_png(overview_figure(table))


def overview_figure(table: pd.DataFrame) -> Figure:
    """From a `summary`: a panel for each setting, and a line for each press."""
    panels, drawn = named(table).groupby(SETTING_COLUMNS, sort=False), Figure()
    axes = style.grid(drawn, len(panels), 2, (8, 4.5))
    for ax, (setting, cells) in zip(axes, panels, strict=True):
        _draw_overview(ax, cells, "  ".join(setting))
    return drawn


def _draw_overview(ax: Axes, cells: pd.DataFrame, title: str) -> None:
    metric, appearance = default_metric(cells), Appearance(cells, cells)
    ax.set_title(style.plain(title, appearance.labels, 64), fontsize=10)
    cells = cells.assign(y=metric.scale * cells[metric.name]).dropna(subset="y")
    is_rounded = cells["bits"].notna() | cells["press_options"].str.contains("_codec=")
    by_bytes = is_rounded.any() and cells["cache_fraction"].notna().all()
    by_reads = series.has_read_axis(cells)
    placed_by_peak = cells["at_peak"] & (cells["ratio"].isna() | by_bytes) & (not by_reads)
    cells = series.with_peaks_marked(cells, placed_by_peak)
    colored = appearance.choose_colors(
        ax, series.best_first(series.split(cells)[1], "y", metric.sign)
    )
    on_byte_axis = by_reads or series.has_byte_axis(cells)
    if on_byte_axis:
        x, xlabel = cells["read_fraction" if by_reads else "measured_byte_fraction"], ""
    elif by_bytes:
        x, xlabel = 1 - cells["cache_fraction"], "Share of the cache's bytes saved (measured)"
    else:
        shifts = {name: _DODGE * ((i + 0.5) / len(colored) - 0.5) for i, name in enumerate(colored)}
        x = cells["ratio"].fillna(cells["measured_ratio"])
        x += cells["variant"].map(shifts).astype(float).fillna(0)
        measured = " (measured where none is set)" if cells["ratio"].isna().any() else ""
        xlabel = f"Compression ratio{measured}"
    if placed_by_peak.any():
        xlabel += f"\n{series.PEAK_MARK.strip()}: the share saved of the uncompressed peak's bytes"
    if x.isna().any():
        xlabel += "\nCells are left out where the uncompressed peak was not measured"
    points, ylabel = cells.assign(x=x), metric.label
    if f"{metric.name}_low" in cells:
        ends = {end: metric.scale * cells[f"{metric.name}_{end}"] for end in ("low", "high")}
        points, ylabel = points.assign(**ends), style.with_intervals(ax, metric, appearance.labels)
    baseline, pressed = series.split(points)
    name, look = appearance.baseline_name, appearance.baseline_look
    legend = [LegendEntry(name, ax.axhline(y, label=name, **look)) for y in baseline["y"]]
    legend += _draw_lines(ax, pressed, appearance, colored)
    if on_byte_axis:
        style.byte_fraction_axis(ax, pressed["x"], by_reads)
    else:
        ax.set(xlabel=xlabel, xlim=(min([0, *x.dropna()]) - 0.02, 1))
    ax.set_ylabel(ylabel)
    style.metric_axis(ax, "y", metric, cells["y"])
    _finished(ax, legend, appearance, grow=False)


def _draw_lines(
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
        size = appearance.labels.of(cell["size"])
        changes = {"label": f"{name} {size}".strip() if sizes else name}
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
    return legend + style.size_legend(sizes, appearance.labels)


def _finished(ax: Axes, legend: list[LegendEntry], appearance: Appearance, grow: bool) -> Axes:
    style.finish(ax, appearance.labels)
    return style.add_legend(ax, legend + appearance.notes(), appearance.labels, grow=grow)
