"""Heat maps: where a needle is found, what each head keeps, and where a press does harm."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from kvcomp.evaluation.results.columns import (
    CELL_COLUMNS,
    column_named,
    has_values,
    with_later_columns,
)
from kvcomp.evaluation.results.comparison import Comparison, on_same_questions
from kvcomp.evaluation.results.names import named
from kvcomp.evaluation.results.plots import series, style
from kvcomp.evaluation.results.plots.series import Appearance

if TYPE_CHECKING:
    from kvcomp.integrations.pipeline.compressed_context import CompressedContext


_MOST_NUMBERS = 10  # along either axis, beyond which they would not fit their squares
_MOST_TICKS = 10
_SCORE = column_named("score")
_DIAGNOSTICS = [column_named("evicted_attention"), column_named("attention_error")]
_DIAGNOSTICS_WIDTH = 9  # inches

_Cell = tuple[str, list[np.ndarray]]  # its name, and for each metric `[kv_heads, layers]`


def plot_needle(
    results: pd.DataFrame,
    ax: Axes | None = None,
    *,
    colorbar: bool = True,
    labels: Mapping[str, str] | None = None,
    latex_labels: bool = False,
    width: float | None = None,
) -> Axes:
    """Draw one cell's mean score by the needle's depth and the length, and return the axes.

    Args:
        results: The rows of one cell, from a sweep with `benchmark=needle`.
        ax: The axes to draw on. By default a new figure is made.
        colorbar: Whether to add a colour bar.
        labels: The text to show for a press, a size or a metric, by its name.
        latex_labels: Whether the labels are LaTeX, as in [`plot_tradeoff`][kvcomp.plot_tradeoff].
        width: The width of the new figure, in inches.
    """
    results = with_later_columns(results)
    results = series.across_lengths(results)
    series.check_one_setting(results)
    cells = named(results[CELL_COLUMNS].drop_duplicates())
    if len(cells) > 1:
        raise ValueError(
            f"The map shows one cell, and these rows have {len(cells)}. Choose one, as with "
            "results.query(\"press == 'keydiff' and ratio == 0.5\")."
        )
    if not has_needles(results):
        raise ValueError("The map needs each row's depth and length, which benchmark=needle gives.")
    compared = on_same_questions(results, "score")
    appearance = Appearance(results, compared.cells, labels, latex_labels)
    return _draw_needle(style.axes_or_new(ax, width, (5.5, 4)), results, appearance, colorbar)


def _draw_needle(ax: Axes, results: pd.DataFrame, appearance: Appearance, colorbar: bool) -> Axes:
    places = [results["details"].str[name].rename(name) for name in ("depth", "length")]
    means = 100 * results["score"].groupby(places).mean().unstack()
    [cell] = named(results[:1]).to_dict("records")
    depths = [f"{100 * depth:.3g}%" for depth in means.index]
    image = _draw_map(ax, means.to_numpy(float), depths, list(means.columns), Normalize(0, 100))
    labels = appearance.labels
    size = labels.of(cell["size"])
    style.set_title(ax, labels, appearance.name(cell), size, appearance.setting_notes)
    ax.set(xlabel="Length (tokens)", ylabel="Needle's depth")
    if colorbar:
        _add_colorbar(image, [ax], style.metric_label(_SCORE, labels))
    return ax


def has_needles(results: pd.DataFrame) -> bool:
    return all({"depth", "length"} <= (details or {}).keys() for details in results["details"])


def needles_figure(compared: Comparison, cells: Sequence[pd.DataFrame], across: int) -> Figure:
    figure = Figure()
    axes = style.grid(figure, len(cells), across, (2.9, 2.6))
    for ax, rows in zip(axes, cells, strict=True):
        own = compared.cells.merge(rows[CELL_COLUMNS][:1])
        _draw_needle(ax, rows, Appearance(rows, own), colorbar=False)
    figure.colorbar(axes[0].images[0], ax=axes[:across], label=_SCORE.label, fraction=0.03)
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
    image = _draw_map(ax, shares.to_numpy(), list(shares.index), context.layers, Normalize(0, 100))
    ax.set(xlabel="Layer", ylabel="KV head")
    _add_colorbar(image, [ax], "Tokens kept (%)")
    return ax


def plot_diagnostics(
    results: pd.DataFrame,
    axes: Sequence[Axes] | None = None,
    *,
    labels: Mapping[str, str] | None = None,
    latex_labels: bool = False,
    width: float | None = None,
) -> list[Axes]:
    """Draw two maps by layer and KV head for each cell, and return their axes.

    The left map is the attention that a question puts on evicted entries, and the right one is the
    relative error of the attention's output. Both are means over the cell's questions. All the maps
    of one kind share a colour scale.

    Args:
        results: Rows of one setting, from a sweep with `diagnostics=true`.
        axes: Two axes for each cell, row by row. By default a new figure is made.
        labels: The text to show for a press, a size or a metric, by its name.
        latex_labels: Whether the labels are LaTeX, as in [`plot_tradeoff`][kvcomp.plot_tradeoff].
        width: The width of the new figure, in inches.
    """
    results = with_later_columns(results)
    maps = _Diagnostics(results, labels, latex_labels)
    width = style.checked_width(width, axes, _DIAGNOSTICS_WIDTH)
    if axes is None:
        return maps.draw(maps.cells, maps.panels(style.new_figure(), len(maps.cells), width))
    count = len(maps.cells) * len(_DIAGNOSTICS)
    return maps.draw(maps.cells, style.first_axes(axes, count, "maps"))


def has_diagnostics(results: pd.DataFrame) -> bool:
    pressed = series.split(results)[1]
    return all(has_values(pressed, f"{metric.name}_by_head") for metric in _DIAGNOSTICS)


def diagnostics_figures(results: pd.DataFrame, most_rows: int) -> Iterator[Figure]:
    """The maps in figures of a few rows each, all on the same scales."""
    maps = _Diagnostics(results, None, False)
    for start in range(0, len(maps.cells), most_rows):
        figure, cells = Figure(), maps.cells[start : start + most_rows]
        maps.draw(cells, maps.panels(figure, len(cells), _DIAGNOSTICS_WIDTH))
        yield figure


class _Diagnostics:
    """The maps of all cells, with a colour scale for each metric."""

    def __init__(
        self, results: pd.DataFrame, labels: Mapping[str, str] | None, latex_labels: bool
    ) -> None:
        series.check_one_setting(results)
        if not has_diagnostics(results):
            raise ValueError(
                "These results have no evicted_attention_by_head and attention_error_by_head "
                "of a press. A sweep records them with diagnostics=true."
            )
        columns = [f"{metric.name}_by_head" for metric in _DIAGNOSTICS]
        rows = series.split(results)[1].dropna(subset=columns)
        compared = on_same_questions(rows)
        appearance = Appearance(results, compared.cells, labels, latex_labels)
        self.labels = appearance.labels
        self.notes = [entry.text for entry in appearance.notes()]
        self.cells: list[_Cell] = []
        for _, own in compared.rows.groupby(CELL_COLUMNS, dropna=False, sort=False):
            [cell] = named(own[:1]).to_dict("records")
            means = [x.scale * _mean_map(own, f"{x.name}_by_head") for x in _DIAGNOSTICS]
            self.cells.append((appearance.cell_name(cell), means))
        self.scales = [_scale(kind) for kind in zip(*(x for _, x in self.cells), strict=True)]

    def panels(self, figure: Figure, rows: int, width: float) -> list[Axes]:
        heads = len(self.cells[0][1][0])
        height = min(0.8 + 0.012 * width * heads, 0.7 + width / 5)
        axes = style.grid(figure, rows * len(_DIAGNOSTICS), len(_DIAGNOSTICS), (width / 2, height))
        figure.set_figheight(figure.get_figheight() + 0.7)  # for the colour bars
        return axes

    def draw(self, cells: list[_Cell], axes: list[Axes]) -> list[Axes]:
        for kind, (metric, scale) in enumerate(zip(_DIAGNOSTICS, self.scales, strict=True)):
            column = axes[kind :: len(_DIAGNOSTICS)]
            for ax, (name, means) in zip(column, cells, strict=True):
                heads, layers = (range(count) for count in means[kind].shape)
                image = _draw_map(ax, means[kind], heads, layers, scale)
                style.set_title(ax, self.labels, name)
                ax.set_ylabel("KV head" if kind == 0 else "")
            notes = [style.plain(note, self.labels, 60) for note in self.notes if kind == 0]
            column[-1].set_xlabel("\n".join(["Layer", *notes]))
            _add_colorbar(image, column, style.metric_label(metric, self.labels), below=True)
        return axes


def _mean_map(rows: pd.DataFrame, column: str) -> np.ndarray:
    """`[kv_heads, layers]`, with NaN where a layer lacks that head. Tasks weigh the same."""
    heads = max(len(layer) for layers in rows[column] for layer in layers)
    padded = [[[*x, *[np.nan] * (heads - len(x))] for x in layers] for layers in rows[column]]
    values = np.array(padded, dtype=float)  # [questions, layers, kv_heads]
    by_task = pd.DataFrame(values.reshape(len(rows), -1)).groupby(rows["task"].to_numpy()).mean()
    return by_task.mean().to_numpy().reshape(values.shape[1:]).T


def _scale(maps: Sequence[np.ndarray]) -> Normalize:
    highest = max(values[np.isfinite(values)].max(initial=0) for values in maps)
    return Normalize(0, highest or 1)


def _draw_map(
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


def _add_colorbar(image: AxesImage, axes: list[Axes], label: str, below: bool = False) -> None:
    """One bar for these maps, beside them or below them."""
    is_narrow = style.is_narrow(axes[0])
    place: Any = {"location": "bottom", "pad": 0.1 / len(axes)} if below else {}
    bar = axes[0].figure.colorbar(image, ax=axes if len(axes) > 1 else axes[0], **place)
    if is_narrow:
        bar.set_label(label, size=style.SMALL_LABEL)
        bar.ax.tick_params(labelsize=style.SMALL_TYPE)
    else:
        bar.set_label(label)
