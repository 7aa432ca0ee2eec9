"""What all plots share: their axes, colours, legends and images."""

import io
import math
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from kvcomp.evaluation.results.labels import fraction_text

Look = dict[str, Any]

UNCOMPRESSED = "uncompressed"
BASELINE_LOOK: Look = {"color": "0.25", "linestyle": "--", "linewidth": 1}
OTHERS_LOOK: Look = {"color": "0.8", "marker": ".", "linewidth": 0.7, "zorder": 1}
MARKERS = "osD^vPX<>"
_COLORS = [x for x in mpl.color_sequences["tab10"] if len(set(x)) > 1]  # grey is for the others
_LONGEST_NAME = 120


def axes_or_new(ax: Axes | None, width: float = 8, height: float = 4.5) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # which chooses a back end, and shows figures in a notebook

    return pyplot.figure(figsize=(width, height), layout="constrained").add_subplot()


def grid(figure: Figure, panels: int, across: int, size: tuple[float, float]) -> list[Axes]:
    """Size a figure for `panels` of `size` inches, and add them."""
    across = min(panels, across)
    down = math.ceil(panels / across)
    figure.set_size_inches(size[0] * across, size[1] * down)
    figure.set_layout_engine("constrained")
    return [figure.add_subplot(down, across, number + 1) for number in range(panels)]


def looks(names: Iterable[str]) -> dict[str, Look]:
    """A look for each of the first names: as many as the eye can tell apart."""
    chosen = list(dict.fromkeys(names))[: len(_COLORS)]
    places = {name: place for place, name in enumerate(sorted(chosen))}  # the same in each panel
    size = {"markersize": 5, "linewidth": 1.5}
    return {x: {"color": _COLORS[places[x]], "marker": MARKERS[places[x]], **size} for x in chosen}


def plain(text: str, width: int = 40) -> str:
    """A user's name as a label: never a formula, and never wider than `width`."""
    text = re.sub(r"[\x00-\x1f\ud800-\udfff]", " ", text)
    if len(text) > _LONGEST_NAME:
        text = f"{text[: _LONGEST_NAME // 2]}…{text[-_LONGEST_NAME // 2 :]}"
    return textwrap.fill(text, width).replace("$", r"\$")


def byte_fraction_axis(ax: Axes, shares: Collection[float]) -> None:
    """Make the horizontal axis one of halvings, wide enough for these shares."""
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_locator(LogLocator(base=2, numticks=16))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(FuncFormatter(lambda share, _: fraction_text(share)))
    ax.set(
        xlabel="Share of a 16-bit cache's bytes (measured)",
        xlim=(min(shares) / 1.5, max(shares) * 1.5),
    )


def finish(ax: Axes, legend: Mapping[str, Artist] | None = None, grid: Any = "both") -> Axes:
    ax.grid(axis=grid, alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    if legend:
        beside: Any = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0}
        ax.legend(legend.values(), map(plain, legend), frameon=False, fontsize=9, **beside)
    return ax


def as_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, bbox_inches="tight")
    return image.getvalue()
