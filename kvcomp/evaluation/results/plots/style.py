"""What all plots share: their axes, legends and images, in a wide or a narrow panel."""

import io
import math
import re
import textwrap
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from kvcomp.evaluation.results.columns import Column
from kvcomp.evaluation.results.names import Labels, fraction_text

Look = dict[str, Any]

OTHERS_LOOK: Look = {"color": "0.8", "marker": ".", "linewidth": 0.7, "zorder": 1}
MARKERS = "osD^vPX<>"
DASHES = ["-", ":", "-.", "--"]
_LONGEST_NAME = 240  # with its remarks
_MOST_EXTENT = 3  # of an axis, as a multiple of the largest value on it
_PERCENT_LIMITS = (-3, 103)
_STAND_IN = "\x01"  # for each letter of a label in LaTeX, while its text is wrapped
_LOG_RANGE = 10  # the factor between values from which an axis may be logarithmic

# A panel of fewer inches has small type, and its legend goes below it.
NARROW = 5
SMALL_TYPE, SMALL_LABEL = 7, 8  # points
_LETTER_WIDTH = 0.56  # as a share of the type's size, on average
_WIDTHS = (2, 100)  # inches


class LegendEntry(NamedTuple):
    text: str
    handle: Artist
    bold: bool = False


def checked_width(width: float | None, axes: Any, default: float) -> float:
    """The inches of the figure that a plot makes if it is given no axes."""
    if width is None:
        return default
    if axes is not None:
        raise ValueError(
            "width is for a figure that the plot makes. With axes of your own, leave it out, "
            "and give their figure that size."
        )
    if not (isinstance(width, Real) and _WIDTHS[0] <= width <= _WIDTHS[1]):
        raise ValueError(
            f"width must be in inches, from {_WIDTHS[0]} to {_WIDTHS[1]}; got {width!r}."
        )
    return float(width)


def new_figure(**options: Any) -> Figure:
    from matplotlib import pyplot  # which chooses a back end, and shows figures in a notebook

    return pyplot.figure(layout="constrained", **options)


def axes_or_new(ax: Axes | None, width: float | None, size: tuple[float, float] = (8, 4.5)) -> Axes:
    """A new figure has that `size`, or that shape at `width`. A narrow one is less flat."""
    width = checked_width(width, ax, size[0])
    if ax is None:
        height = max(size[1] * width / size[0], min(size[1], 2.3))
        return new_figure(figsize=(width, height)).add_subplot()
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes; got {type(ax).__name__}.")
    return ax


def first_axes(axes: Sequence[Axes], count: int, of: str) -> list[Axes]:
    """The first `count` of a user's axes, row by row. `of` says what each is for."""
    flat = list(np.ravel(np.asarray(axes, dtype=object)))
    if not all(isinstance(ax, Axes) for ax in flat):
        raise TypeError(f"axes must be a list or an array of matplotlib Axes; got {axes!r}.")
    if len(flat) < count:
        raise ValueError(f"There are {count} {of}, and only {len(flat)} axes.")
    return flat[:count]


def panel_width(ax: Axes) -> float:
    """The inches of its figure that a panel has, with its labels."""
    place = ax.get_subplotspec()
    if place is None:
        share = ax.get_position().width
    else:
        place = place.get_topmost_subplotspec()  # a colour bar may have split the panel
        ratios = np.array(place.get_gridspec().get_width_ratios())
        share = ratios[place.colspan].sum() / ratios.sum()
    return share * ax.figure.bbox.width / ax.figure.dpi


def is_narrow(ax: Axes) -> bool:
    return panel_width(ax) < NARROW


def letters(inches: float, points: float) -> int:
    """About how many letters of that size fit in a line."""
    return max(int(72 * inches / (_LETTER_WIDTH * points)), 8)


def grid(figure: Figure, panels: int, across: int, size: tuple[float, float]) -> list[Axes]:
    """Size a figure for `panels` of `size` inches, and add them."""
    across = min(panels, across)
    down = math.ceil(panels / across)
    figure.set_size_inches(size[0] * across, size[1] * down)
    figure.set_layout_engine("constrained")
    return [figure.add_subplot(down, across, number + 1) for number in range(panels)]


def size_marker(index: int) -> str:
    return MARKERS[index % len(MARKERS)]


def size_look(index: int) -> Look:
    return {"color": "0.25", "marker": size_marker(index), "markersize": 4, "linestyle": ""}


def size_legend(sizes: Sequence[str], labels: Labels) -> list[LegendEntry]:
    """For plots in which a colour stands for a press, and a marker for a size."""
    return [
        LegendEntry(labels.of(size) or "no ratio", Line2D([], [], **size_look(index)))
        for index, size in enumerate(sizes)
    ]


def plain(text: str, labels: Labels, width: int = 40) -> str:
    """A user's text, wrapped to `width` letters. Only a label in LaTeX can hold a formula."""
    text = re.sub(r"[\x00-\x1f\ud800-\udfff]", " ", text)
    if len(text) > _LONGEST_NAME and len(labels.split(text)) == 1:
        text = f"{text[: _LONGEST_NAME // 2]}…{text[-_LONGEST_NAME // 2 :]}"
    return labels.escaped(_wrapped(text, labels, width), lambda x: x.replace("$", r"\$"))


def _wrapped(text: str, labels: Labels, width: int) -> str:
    """A line break within a label in LaTeX would spoil it, so each is wrapped as one word."""
    latex = labels.split(text)[1::2]
    words = labels.escaped(text, str, lambda label: _STAND_IN * len(label) + "\0")
    lines = textwrap.fill(words, width, break_long_words=not latex)
    return re.sub(f"{_STAND_IN}+\0", lambda _: latex.pop(0), lines)


def metric_label(metric: Column, labels: Labels, width: int = 40) -> str:
    return plain(labels.of(metric.name, metric.label), labels, width)


def with_intervals(ax: Axes, metric: Column, labels: Labels) -> str:
    """A metric's label. A narrow panel leaves it to the caption to say what the bars are."""
    return metric_label(metric, labels, 60) + ", with 95% intervals" * (not is_narrow(ax))


def set_title(ax: Axes, labels: Labels, *lines: str, inches: float | None = None) -> None:
    """A user's text over a panel, wrapped to fit these inches, or the panel without its ticks."""
    points = SMALL_LABEL if is_narrow(ax) else 10
    width = letters(inches or panel_width(ax) - 0.4, points)
    ax.set_title("\n".join(plain(line, labels, width) for line in lines if line), fontsize=points)


def metric_axis(ax: Axes, side: str, metric: Column, values: Collection[float]) -> None:
    """Give the axis `side`, "x" or "y", the range and the scale that suit these values."""
    if metric.axis == "percent":
        ax.set(**{f"{side}lim": _PERCENT_LIMITS})
    elif metric.axis == "log" and len(values) and max(values) > _LOG_RANGE * min(values):
        ax.set(**{f"{side}scale": "log"})
    if metric.axis != "percent" and len(values):
        # With few contexts, an interval may be so long that the points could not be told apart.
        low, high = getattr(ax, f"get_{side}lim")()
        extent = _MOST_EXTENT * max(map(abs, values))
        if extent and (low < -extent or high > extent):
            is_log = getattr(ax, f"get_{side}scale")() == "log"
            floor = min(values) / _MOST_EXTENT if is_log else min(0, *values) - extent / 20
            ax.set(**{f"{side}lim": (max(low, floor), min(high, extent))})


def byte_fraction_axis(ax: Axes, shares: Collection[float], are_read: bool = False) -> None:
    """Make the horizontal axis one of halvings, wide enough for these shares."""
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_locator(LogLocator(base=2, numticks=8 if is_narrow(ax) else 16))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(FuncFormatter(lambda share, _: fraction_text(share)))
    ax.set(
        xlabel=f"Share of a 16-bit cache's bytes{' read in a step' * are_read} (measured)",
        xlim=(min(shares) / 1.5, max(shares) * 1.5),
    )


def fit_type(ax: Axes) -> None:
    """In a narrow panel, use the type sizes of a paper's figures."""
    if is_narrow(ax):
        ax.tick_params(which="both", labelsize=SMALL_TYPE)
        for axis in (ax.xaxis, ax.yaxis):
            axis.label.set_fontsize(SMALL_LABEL)
            axis.get_offset_text().set_fontsize(SMALL_TYPE)


def finish(ax: Axes, labels: Labels, grid: Any = "both", label_inches: float | None = None) -> Axes:
    """`label_inches` is the room for the label below, if it is less than the panel's."""
    ax.grid(axis=grid, alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    fit_type(ax)
    if is_narrow(ax):
        if label_inches is None and ax.get_xscale() == "linear":
            ax.locator_params("x", nbins=5)  # matplotlib allows three digits for each number
        width = letters(label_inches or panel_width(ax) - 0.5, SMALL_LABEL)
        ax.set_xlabel("\n".join(_wrapped(x, labels, width) for x in ax.get_xlabel().splitlines()))
        ax.set_ylabel(_wrapped(ax.get_ylabel(), labels, 26))
    return ax


def add_legend(
    ax: Axes, entries: Sequence[LegendEntry], labels: Labels, *, grow: bool = False
) -> Axes:
    """Beside a wide panel, and below a narrow one. `grow` lets the figure grow to make room."""
    if not is_narrow(ax):
        legend_beside(ax, entries, labels)
    elif entries:
        label_lines = ax.get_xlabel().count("\n") + 1
        points = 18 + 1.25 * SMALL_LABEL * label_lines  # the ticks and the label come first
        below = ax.transAxes + ScaledTranslation(0, -points / 72, ax.figure.dpi_scale_trans)
        place = {"loc": "upper right", "bbox_to_anchor": (1, 0), "bbox_transform": below}
        legend_in_columns(ax, entries, labels, panel_width(ax), grow, borderaxespad=0, **place)
    return ax


def legend_beside(ax: Axes, entries: Sequence[LegendEntry], labels: Labels) -> None:
    if entries:
        place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "borderaxespad": 0}
        _legend(ax, entries, labels, 40, fontsize=9, **place)


def legend_in_columns(
    owner: Any,
    entries: Sequence[LegendEntry],
    labels: Labels,
    inches: float,
    grow: bool,
    **place: Any,
) -> None:
    """A legend of axes or of a figure, in small type and as many columns as fit in `inches`."""
    room, handle = letters(inches - 0.2, SMALL_TYPE), 6  # both in letters
    longest = min(max(len(entry.text) for entry in entries), room - handle)
    tight = {"handlelength": 1.8, "handletextpad": 0.5, "columnspacing": 1, "labelspacing": 0.3}
    columns = room // (longest + handle)
    legend = _legend(
        owner, entries, labels, longest, fontsize=SMALL_TYPE, ncols=columns, **tight, **place
    )
    if grow:
        figure = owner.figure
        height = legend.get_window_extent().height / figure.dpi
        figure.set_figheight(figure.get_figheight() + height)


def _legend(
    owner: Any, entries: Sequence[LegendEntry], labels: Labels, width: int, **options: Any
) -> Legend:
    texts = [plain(entry.text, labels, width) for entry in entries]
    legend = owner.legend([entry.handle for entry in entries], texts, frameon=False, **options)
    for text, entry in zip(legend.get_texts(), entries, strict=False):
        if entry.bold:
            text.set_fontweight("bold")
    return legend


def as_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, bbox_inches="tight")
    return image.getvalue()
