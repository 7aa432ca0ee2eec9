"""Where in the model a press does its harm: maps by layer and KV head."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.plots.appearance import Appearance, Labels
from kvcomp.evaluation.plots.maps import add_colorbar, draw_map
from kvcomp.evaluation.results.comparison import on_same_questions
from kvcomp.evaluation.results.load import CELL_COLUMNS, with_byte_columns
from kvcomp.evaluation.results.names import named
from kvcomp.evaluation.results.units import described, has_values

_METRICS = [described("evicted_attention"), described("attention_error")]
_WIDTH = 9  # inches


def plot_diagnostics(
    results: pd.DataFrame,
    axes: Sequence[Axes] | None = None,
    *,
    labels: Labels = None,
    width: float | None = None,
) -> list[Axes]:
    """Draw two maps by layer and KV head for each cell, and return their axes.

    The left map is the attention that a question puts on evicted entries, and the right one is the
    relative error of the attention's output. Both are means over the cell's questions. All the maps
    of one kind share a colour scale.

    Args:
        results: Rows of one setting, from a sweep with `diagnostics=true`.
        axes: Two axes for each cell, row by row. By default a new figure is made.
        labels: The text to show for a press, by its name.
        width: The width of the new figure, in inches.
    """
    maps = _Maps(results, labels)
    width = style.checked_width(width, axes, _WIDTH)
    if axes is None:
        return maps.draw(maps.cells, maps.panels(style.new_figure(), len(maps.cells), width))
    count = len(maps.cells) * len(_METRICS)
    return maps.draw(maps.cells, style.first_axes(axes, count, "maps"))


def has_diagnostics(results: pd.DataFrame) -> bool:
    pressed = data.split(results)[1]
    return all(has_values(pressed, f"{metric.column}_by_head") for metric in _METRICS)


def diagnostics_figures(results: pd.DataFrame, most_rows: int) -> Iterator[Figure]:
    """The maps in figures of a few rows each, all on the same scales."""
    maps = _Maps(results, None)
    for start in range(0, len(maps.cells), most_rows):
        figure, cells = Figure(), maps.cells[start : start + most_rows]
        maps.draw(cells, maps.panels(figure, len(cells), _WIDTH))
        yield figure


_Cell = tuple[str, list[np.ndarray]]  # its name, and for each metric `[kv_heads, layers]`


class _Maps:
    def __init__(self, results: pd.DataFrame, labels: Labels) -> None:
        data.check_one_setting(results)
        if not has_diagnostics(results):
            raise ValueError(
                "These results have no evicted_attention_by_head and attention_error_by_head "
                "of a press. A sweep records them with diagnostics=true."
            )
        columns = [f"{metric.column}_by_head" for metric in _METRICS]
        rows = data.split(with_byte_columns(results))[1].dropna(subset=columns)
        compared = on_same_questions(rows)
        appearance = Appearance(results, compared.cells, labels=labels)
        self.notes = [entry.text for entry in appearance.notes()]
        self.cells: list[_Cell] = []
        for _, own in compared.rows.groupby(CELL_COLUMNS, dropna=False, sort=False):
            [cell] = named(own[:1]).to_dict("records")
            means = [x.scale * _mean_map(own, f"{x.column}_by_head") for x in _METRICS]
            self.cells.append((appearance.cell_name(cell), means))
        self.scales = [_scale(kind) for kind in zip(*(x for _, x in self.cells), strict=True)]

    def panels(self, figure: Figure, rows: int, width: float) -> list[Axes]:
        heads = len(self.cells[0][1][0])
        height = min(0.8 + 0.012 * width * heads, 0.7 + width / 5)
        axes = style.grid(figure, rows * len(_METRICS), len(_METRICS), (width / 2, height))
        figure.set_figheight(figure.get_figheight() + 0.7)  # for the colour bars
        return axes

    def draw(self, cells: list[_Cell], axes: list[Axes]) -> list[Axes]:
        for kind, (metric, scale) in enumerate(zip(_METRICS, self.scales, strict=True)):
            column = axes[kind :: len(_METRICS)]
            for ax, (name, means) in zip(column, cells, strict=True):
                heads, layers = (range(count) for count in means[kind].shape)
                image = draw_map(ax, means[kind], heads, layers, scale)
                style.set_title(ax, name)
                ax.set_ylabel("KV head" if kind == 0 else "")
            notes = [style.plain(note, 60) for note in self.notes if kind == 0]
            column[-1].set_xlabel("\n".join(["Layer", *notes]))
            add_colorbar(image, column, metric.label, below=True)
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
