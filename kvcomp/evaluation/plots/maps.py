"""Heat maps: where a needle is found, and what each head keeps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.plots.appearance import Appearance, Labels
from kvcomp.evaluation.results.comparison import Comparison, on_same_questions
from kvcomp.evaluation.results.load import CELL_COLUMNS
from kvcomp.evaluation.results.names import named

if TYPE_CHECKING:
    from kvcomp.integrations.pipeline.compressed_context import CompressedContext

_MOST_NUMBERS = 10  # along either axis, beyond which they would not fit their squares
_MOST_TICKS = 10


def plot_needle(
    results: pd.DataFrame,
    ax: Axes | None = None,
    *,
    colorbar: bool = True,
    labels: Labels = None,
    width: float | None = None,
) -> Axes:
    """Draw one cell's mean score by the needle's depth and the length, and return the axes.

    Args:
        results: The rows of one cell, from a sweep with `benchmark=needle`.
        ax: The axes to draw on. By default a new figure is made.
        colorbar: Whether to add a colour bar.
        labels: The text to show for a press, by its name.
        width: The width of the new figure, in inches.
    """
    results = data.across_lengths(results)
    data.check_one_setting(results)
    cells = named(results[CELL_COLUMNS].drop_duplicates())
    if len(cells) > 1:
        raise ValueError(
            f"The map shows one cell, and these rows have {len(cells)}. Choose one, as with "
            "results.query(\"press == 'keydiff' and ratio == 0.5\")."
        )
    if not has_needles(results):
        raise ValueError("The map needs each row's depth and length, which benchmark=needle gives.")
    appearance = Appearance(results, on_same_questions(results, "score").cells, labels=labels)
    return _draw_needle(style.axes_or_new(ax, width, (5.5, 4)), results, appearance, colorbar)


def _draw_needle(ax: Axes, results: pd.DataFrame, appearance: Appearance, colorbar: bool) -> Axes:
    places = [results["details"].str[name].rename(name) for name in ("depth", "length")]
    means = 100 * results["score"].groupby(places).mean().unstack()
    [cell] = named(results[:1]).to_dict("records")
    depths = [f"{100 * depth:.3g}%" for depth in means.index]
    image = draw_map(ax, means.to_numpy(float), depths, list(means.columns), Normalize(0, 100))
    style.set_title(ax, appearance.name(cell), cell["size"], appearance.setting_notes)
    ax.set(xlabel="Length (tokens)", ylabel="Needle's depth")
    if colorbar:
        add_colorbar(image, [ax], "Score (%)")
    return ax


def has_needles(results: pd.DataFrame) -> bool:
    return all({"depth", "length"} <= (details or {}).keys() for details in results["details"])


def needles_figure(compared: Comparison, cells: Sequence[pd.DataFrame], across: int) -> Figure:
    figure = Figure()
    axes = style.grid(figure, len(cells), across, (2.9, 2.6))
    for ax, rows in zip(axes, cells, strict=True):
        own = compared.cells.merge(rows[CELL_COLUMNS][:1])
        _draw_needle(ax, rows, Appearance(rows, own), colorbar=False)
    figure.colorbar(axes[0].images[0], ax=axes[:across], label="Score (%)", fraction=0.03)
    return figure


def plot_kept(
    context: "CompressedContext", ax: Axes | None = None, *, width: float | None = None
) -> Axes:
    """Draw the share of the tokens that each layer and KV head keeps, and return the axes.

    Args:
        context: A context from `pipe.compress`.
        ax: The axes to draw on. By default a new figure is made.
        width: The width of the new figure, in inches.
    """
    from kvcomp.integrations.pipeline.compressed_context import check_compressed

    check_compressed(context)
    kept = [100 * context.kept_mask(x).float().mean(1).numpy() for x in context.layers]
    shares = pd.DataFrame(kept).T  # layers may differ in their number of heads
    ax = style.axes_or_new(ax, width, (8, min(1.6 + 0.25 * len(shares), 6)))
    image = draw_map(ax, shares.to_numpy(), list(shares.index), context.layers, Normalize(0, 100))
    ax.set(xlabel="Layer", ylabel="KV head")
    add_colorbar(image, [ax], "Tokens kept (%)")
    return ax


def draw_map(
    ax: Axes, percents: np.ndarray, rows: Sequence[Any], columns: Sequence[Any], scale: Normalize
) -> AxesImage:
    """A square for each value, with its number if there is room. NaN is left blank."""
    image = ax.imshow(percents, cmap="viridis", norm=scale, aspect="auto", interpolation="nearest")
    inches = style.panel_width(ax)
    most_ticks = _MOST_TICKS if inches > 2.5 else _MOST_TICKS // 2
    for axis, labels in ((ax.yaxis, rows), (ax.xaxis, columns)):
        step = -(-len(labels) // most_ticks)
        axis.set_ticks(range(0, len(labels), step), labels[::step], fontsize=9)
    style.fit_type(ax)
    if sum(len(label.get_text()) + 1 for label in ax.get_xticklabels()) > 32:
        ax.tick_params("x", labelrotation=90)
    if max(percents.shape) <= (_MOST_NUMBERS if inches > 2.5 else _MOST_NUMBERS // 2):
        size = 9 if percents.shape[1] <= 6 and not style.is_narrow(ax) else 7
        for (row, column), value in np.ndenumerate(percents):
            if not np.isnan(value):
                color = "black" if scale(value) > 0.55 else "white"
                text = "<1" if 0 < value < 1 else f"{value:.0f}"
                ax.text(column, row, text, ha="center", va="center", c=color, size=size)
    return image


def add_colorbar(image: AxesImage, axes: list[Axes], label: str, below: bool = False) -> None:
    """One bar for these maps, beside them or below them."""
    is_narrow = style.is_narrow(axes[0])
    place: Any = {"location": "bottom", "pad": 0.1 / len(axes)} if below else {}
    bar = axes[0].figure.colorbar(image, ax=axes if len(axes) > 1 else axes[0], **place)
    if is_narrow:
        bar.set_label(label, size=style.SMALL_LABEL)
        bar.ax.tick_params(labelsize=style.SMALL_TYPE)
    else:
        bar.set_label(label)
