"""Heat maps: where a needle is found, and what each head keeps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import CELL_COLUMNS

if TYPE_CHECKING:
    from kvcomp.integrations.pipeline.compressed_context import CompressedContext

_MOST_NUMBERS = 10  # along either axis, beyond which they would not fit their squares
_MOST_TICKS = 10


def plot_needle(results: pd.DataFrame, ax: Axes | None = None, *, colorbar: bool = True) -> Axes:
    """One cell's mean score on the `needle` benchmark, by the needle's depth and the length."""
    results = data.across_lengths(results)
    data.check_one_setting(results)
    cells = data.named(results[CELL_COLUMNS].drop_duplicates())
    if len(cells) > 1:
        raise ValueError(
            f"The map shows one cell, and these rows have {len(cells)}. Choose one, as with "
            "results.query(\"press == 'keydiff' and ratio == 0.5\")."
        )
    if not has_needles(results):
        raise ValueError("The map needs each row's depth and length, which benchmark=needle gives.")
    places = [results["details"].str[name].rename(name) for name in ("depth", "length")]
    means = 100 * results["score"].groupby(places).mean().unstack()
    ax, [cell] = style.axes_or_new(ax, 5.5, 4), cells.to_dict("records")
    depths = [f"{100 * depth:.3g}%" for depth in means.index]
    _heat(ax, means.to_numpy(float), depths, list(means.columns), "Score (%)" if colorbar else None)
    name = style.UNCOMPRESSED if cell["press"] == BASELINE else cell["name"]
    ax.set_title(f"{style.plain(name, 30)}\n{cell['size']}".strip(), fontsize=10)
    ax.set(xlabel="Length (tokens)", ylabel="Needle's depth")
    return ax


def has_needles(results: pd.DataFrame) -> bool:
    return all({"depth", "length"} <= (details or {}).keys() for details in results["details"])


def needles_figure(cells: Sequence[pd.DataFrame], across: int) -> Figure:
    figure = Figure()
    axes = style.grid(figure, len(cells), across, (2.9, 2.6))
    for ax, rows in zip(axes, cells, strict=True):
        plot_needle(rows, ax, colorbar=False)
    figure.colorbar(axes[0].images[0], ax=axes[:across], label="Score (%)", fraction=0.03)
    return figure


def plot_kept(context: "CompressedContext", ax: Axes | None = None) -> Axes:
    """The share of a compressed context's tokens that each layer and KV head keeps."""
    from kvcomp.integrations.pipeline.compressed_context import check_compressed

    check_compressed(context)
    kept = [100 * context.kept_mask(x).float().mean(1).numpy() for x in context.layers]
    shares = pd.DataFrame(kept).T  # layers may differ in their number of heads
    ax = style.axes_or_new(ax, 8, min(1.6 + 0.25 * len(shares), 6))
    _heat(ax, shares.to_numpy(), list(shares.index), context.layers, "Tokens kept (%)")
    ax.set(xlabel="Layer", ylabel="KV head")
    return ax


def _heat(
    ax: Axes, percents: np.ndarray, rows: Sequence[Any], columns: Sequence[Any], bar: str | None
) -> None:
    image = ax.imshow(percents, cmap="viridis", vmin=0, vmax=100, aspect="auto")
    for axis, labels in ((ax.yaxis, rows), (ax.xaxis, columns)):
        step = -(-len(labels) // _MOST_TICKS)
        axis.set_ticks(range(0, len(labels), step), labels[::step], fontsize=9)
    if sum(len(label.get_text()) + 1 for label in ax.get_xticklabels()) > 32:
        ax.tick_params("x", labelrotation=90)
    if max(percents.shape) <= _MOST_NUMBERS:
        size = 9 if percents.shape[1] <= 6 else 7
        for (row, column), value in np.ndenumerate(percents):
            if not np.isnan(value):
                color = "black" if value > 55 else "white"
                ax.text(column, row, f"{value:.0f}", ha="center", va="center", c=color, size=size)
    if bar:
        ax.figure.colorbar(image, ax=ax, label=bar)
