"""The plot of score against compression ratio, or against bytes if there are bit widths."""

import io
import math
import textwrap
from itertools import cycle
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import SETTING_COLUMNS

_PANELS_ACROSS = 3
_LEGEND_ROWS = 20
_DODGE = 0.04  # the ratio that the presses' points spread over, so that equal scores all show


def as_png(table: pd.DataFrame) -> bytes:
    """The plot of a `summary` table."""
    with mpl.rc_context({"text.parse_math": False}):  # names are the user's text
        image = io.BytesIO()
        figure(table).savefig(image, format="png", dpi=130, bbox_inches="tight")
    return image.getvalue()


def figure(table: pd.DataFrame) -> Figure:
    """A panel for each setting, and a line for each press with its options and bits."""
    bits = table["bits"].map(lambda x: "" if pd.isna(x) else f" bits={x:.0f}")
    table = table.assign(name=(table["press"] + " " + table["press_options"]).str.strip() + bits)
    styles = _styles(list(table.loc[table["press"] != BASELINE, "name"].unique()))
    panels = table.groupby(SETTING_COLUMNS, sort=False)
    across = min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    drawn = Figure(figsize=(6 * across, 4.5 * down), layout="constrained")
    for number, (setting, cells) in enumerate(panels, start=1):
        axes = drawn.add_subplot(down, across, number)
        axes.set_title(textwrap.fill("  ".join(setting), 64), fontsize=10)
        _draw(axes, cells, styles)
    handles = {
        name: handle
        for axes in drawn.axes
        for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if handles:
        drawn.legend(
            handles.values(),
            handles,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            ncols=math.ceil(len(handles) / _LEGEND_ROWS),
            frameon=False,
            fontsize=9,
        )
    return drawn


def _styles(names: list[str]) -> dict[str, tuple[float, dict[str, Any]]]:
    """Each line's sideways shift and its look, the same in every panel."""
    looks = zip(cycle(mpl.color_sequences["tab10"]), cycle("osD^vPX"))
    return {
        name: (_DODGE * ((i + 0.5) / len(names) - 0.5), {"color": color, "marker": marker})
        for i, (name, (color, marker)) in enumerate(zip(names, looks, strict=False))
    }


def _by_bytes(cells: pd.DataFrame) -> bool:
    return bool(cells["bits"].notna().any() and cells["cache_fraction"].notna().all())


def _sizes(cells: pd.DataFrame) -> tuple[pd.Series, str]:
    """Each cell's place on the horizontal axis, and that axis's name."""
    if _by_bytes(cells):
        return 1 - cells["cache_fraction"], "Share of the cache's bytes saved (measured)"
    measured = " (measured where none is set)" if cells["ratio"].isna().any() else ""
    return cells["ratio"].fillna(1 - cells["kept_fraction"]), f"Compression ratio{measured}"


def _draw(axes: Axes, cells: pd.DataFrame, styles: dict[str, tuple[float, dict[str, Any]]]) -> None:
    labelled = cells["score"].notna().any()
    metric = "score" if labelled else "top1_agreement"
    cells = cells.dropna(subset=metric)
    x, xlabel = _sizes(cells)
    cells = cells.assign(x=x).sort_values("x")
    for value in cells.loc[cells["press"] == BASELINE, metric]:
        axes.axhline(100 * value, color="0.35", linestyle="--", linewidth=1, label="uncompressed")
    for name, (shift, look) in styles.items():
        line = cells[cells["name"] == name]
        if len(line):
            x = line["x"] + (0 if _by_bytes(cells) else shift)  # a shift would misstate bytes
            axes.plot(x, 100 * line[metric], label=name, markersize=5, linewidth=1.5, **look)
            low, high = 100 * line["score_low"], 100 * line["score_high"]
            axes.vlines(x, low, high, color=look["color"], alpha=0.4, linewidth=1)
    axes.set(
        xlabel=xlabel,
        ylabel="Score (%), with 95% intervals" if labelled else "Top-1 agreement (%)",
        xlim=(min([0, *cells["x"]]) - 0.02, 1),
        ylim=(-3, 103),
    )
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
