"""A line for each press, of which only the most notable have a colour and a name."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from kvcomp.evaluation.plots import style
from kvcomp.evaluation.plots.appearance import Appearance
from kvcomp.evaluation.plots.style import LegendEntry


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
