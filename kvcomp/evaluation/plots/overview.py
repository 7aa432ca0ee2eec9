"""The plot that a sweep ends with: score or perplexity against the ratio, or against the bytes."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.plots.appearance import Appearance
from kvcomp.evaluation.plots.lines import draw_lines
from kvcomp.evaluation.results.load import SETTING_COLUMNS
from kvcomp.evaluation.results.names import named
from kvcomp.evaluation.results.units import default_column, described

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
