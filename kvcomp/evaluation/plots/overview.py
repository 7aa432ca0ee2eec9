"""The plot that a sweep ends with: score against the ratio, or against the bytes."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.plots.lines import draw_lines
from kvcomp.evaluation.results.load import SETTING_COLUMNS

_DODGE = 0.04  # the ratio that the presses' points spread over, so that equal scores all show


def as_png(table: pd.DataFrame) -> bytes:
    return style.as_png(figure(table))


def figure(table: pd.DataFrame) -> Figure:
    """From a `summary`: a panel for each setting, and a line for each press."""
    panels, drawn = data.named(table).groupby(SETTING_COLUMNS, sort=False), Figure()
    axes = style.grid(drawn, len(panels), 2, (8, 4.5))
    for ax, (setting, cells) in zip(axes, panels, strict=True):
        ax.set_title(style.plain("  ".join(setting), 64), fontsize=10)
        _draw(ax, cells)
    return drawn


def _draw(ax: Axes, cells: pd.DataFrame) -> None:
    labelled = cells["score"].notna().any()
    cells = cells.assign(y=100 * cells["score" if labelled else "top1_agreement"]).dropna(
        subset="y"
    )
    by_bytes = cells["bits"].notna().any() and cells["cache_fraction"].notna().all()
    placed_by_peak = cells["at_peak"] & (cells["ratio"].isna() | by_bytes)
    cells = data.with_peaks_marked(cells, placed_by_peak)
    looks = style.looks(data.best_first(data.split(cells)[1], "y"))
    on_byte_axis = data.has_byte_axis(cells)
    if on_byte_axis:
        x, xlabel = cells["measured_byte_fraction"], ""
    elif by_bytes:
        x, xlabel = 1 - cells["cache_fraction"], "Share of the cache's bytes saved (measured)"
    else:
        shifts = {name: _DODGE * ((i + 0.5) / len(looks) - 0.5) for i, name in enumerate(looks)}
        x = cells["ratio"].fillna(cells["measured_ratio"])
        x += cells["name"].map(shifts).astype(float).fillna(0)
        measured = " (measured where none is set)" if cells["ratio"].isna().any() else ""
        xlabel = f"Compression ratio{measured}"
    if placed_by_peak.any():
        xlabel += f"\n{data.PEAK_MARK.strip()}: the share saved of the uncompressed peak's bytes"
    if x.isna().any():
        xlabel += "\nCells are left out where the uncompressed peak was not measured"
    points = cells.assign(x=x, low=100 * cells["score_low"], high=100 * cells["score_high"])
    baseline, pressed = data.split(points)
    legend: dict[str, Any] = {}
    for y in baseline["y"]:
        legend[style.UNCOMPRESSED] = ax.axhline(y, label=style.UNCOMPRESSED, **style.BASELINE_LOOK)
    legend |= draw_lines(ax, pressed, looks)
    if on_byte_axis:
        style.byte_fraction_axis(ax, pressed["x"])
    else:
        ax.set(xlabel=xlabel, xlim=(min([0, *x.dropna()]) - 0.02, 1))
    ax.set(
        ylabel="Score (%), with 95% intervals" if labelled else "Top-1 agreement (%)",
        ylim=(-3, 103),
    )
    style.finish(ax, legend)
