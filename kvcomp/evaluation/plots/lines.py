"""A line for each press, of which only the most notable have a colour and a name."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from kvcomp.evaluation.plots.style import OTHERS_LOOK, Look


def draw_lines(ax: Axes, points: pd.DataFrame, looks: Mapping[str, Look]) -> dict[str, Artist]:
    """From the columns `name`, `x`, `y` and, if it has them, `low` and `high`. Gives the legend."""
    lines = dict(iter(points.sort_values("x").groupby("name", sort=False)))
    legend: dict[str, Artist] = {}
    for name in (name for name in looks if name in lines):
        line, look = lines.pop(name), looks[name]
        [legend[name]] = ax.plot(line["x"], line["y"], label=name, **look)
        if "low" in line:
            ends = line["x"], line["low"], line["high"]
            ax.vlines(*ends, color=look["color"], alpha=0.4, linewidth=1)
    for name, line in lines.items():
        others = f"{len(lines)} other{'s' * (len(lines) > 1)}"
        [legend[others]] = ax.plot(line["x"], line["y"], label=name, **OTHERS_LOOK)
    return legend
