"""Presses in rows, the best on top: legible however many there are."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.results.load import CELL_COLUMNS, SIZE_COLUMNS

_TASKS_ACROSS = 4
_NAME_WIDTH = 44


def plot_ranking(
    results: pd.DataFrame, ax: Axes | None = None, *, metric: str | None = None
) -> Axes:
    """A row for each press, with a point and a 95% interval for each of its sizes."""
    rows = _Rows(results, metric)
    return rows.draw_overall(style.axes_or_new(ax, 8, rows.height))


def plot_tasks(
    results: pd.DataFrame, axes: Sequence[Axes] | None = None, *, metric: str | None = None
) -> list[Axes]:
    """`plot_ranking` for each task, with the presses in one order. `axes` has one for each task."""
    rows = _Rows(results, metric)
    if axes is None:
        from matplotlib import pyplot

        axes = rows.panels(pyplot.figure())
    return rows.draw_tasks(list(np.ravel(np.asarray(axes, dtype=object))))


def ranking_figure(results: pd.DataFrame, metric: str | None = None) -> Figure:
    rows = _Rows(results, metric)
    figure = Figure(figsize=(9, rows.height), layout="constrained")
    rows.draw_overall(figure.add_subplot())
    return figure


def tasks_figure(results: pd.DataFrame) -> Figure:
    figure, rows = Figure(), _Rows(results, None)
    rows.draw_tasks(rows.panels(figure))
    return figure


class _Rows:
    def __init__(self, results: pd.DataFrame, metric: str | None) -> None:
        data.check_one_setting(results)
        self.metric = data.metric_of(results, metric)
        self.results = results.dropna(subset=self.metric.column)
        self.held = data.held_sizes(results)
        self.overall = self.estimates()
        baseline, pressed = data.split(self.overall)
        self.has_baseline = bool(len(baseline))
        self.names = data.best_first(pressed, "mean", self.metric.sign, among="peers")
        self.labels = [style.plain(name, _NAME_WIDTH) for name in self.names]
        ordered = pressed.sort_values(SIZE_COLUMNS, ascending=[True, False, False])
        self.sizes = list(ordered["size"].unique())
        self.tasks = list(self.results["task"].unique())

    def estimates(self, *by: str) -> pd.DataFrame:
        """A cell that holds other bytes than its peers says so, and is not compared with them."""
        cells = data.estimates(self.results, self.metric, *by)
        cells = cells.merge(self.held, on=CELL_COLUMNS, how="left")
        peers = cells["size"] + " " + cells["size_class"].astype(str)
        return cells.assign(name=cells["name"] + cells["size_mark"], peers=peers)

    @property
    def height(self) -> float:
        lines = max((label.count("\n") + 1 for label in self.labels), default=1)
        row = max(0.08 + 0.14 * lines, 0.075 * len(self.sizes))
        return max(1.1 + row * len(self.names), 0.9 + 0.22 * (len(self.sizes) + 1))

    def panels(self, figure: Figure) -> list[Axes]:
        axes = style.grid(figure, len(self.tasks), _TASKS_ACROSS, (2.4, self.height))
        figure.set_figwidth(figure.get_figwidth() + 4)  # for the names and the legend
        return axes

    def draw_overall(self, ax: Axes) -> Axes:
        self.draw(ax, self.overall)
        return style.finish(ax, self.legend(), "x")

    def draw_tasks(self, axes: list[Axes]) -> list[Axes]:
        if len(axes) < len(self.tasks):
            raise ValueError(f"There are {len(self.tasks)} tasks, and only {len(axes)} axes.")
        by_task = self.estimates("task")
        axes = axes[: len(self.tasks)]
        for ax, task in zip(axes, self.tasks, strict=True):
            self.draw(ax, by_task[by_task["task"] == task])
            ax.set_title(style.plain(str(task), 24), fontsize=10)
            ax.set_xlabel(self.metric.label)
            if (place := ax.get_subplotspec()) is not None and not place.is_first_col():
                ax.tick_params(labelleft=False)
            style.finish(ax, grid="x")
        top = max(axes, key=lambda ax: (ax.get_position().y1, ax.get_position().x1))
        style.finish(top, self.legend(), "x")
        return axes

    def draw(self, ax: Axes, cells: pd.DataFrame) -> None:
        baseline, pressed = data.split(cells)
        for cell in baseline.to_dict("records"):
            ax.axvline(cell["mean"], **style.BASELINE_LOOK)
            if pd.notna(cell["low"]):
                ax.axvspan(cell["low"], cell["high"], color="0.93", zorder=0)
        for index, size in enumerate(self.sizes):
            own, look = pressed[pressed["size"] == size], self._look(index)
            shift = 0.75 * ((index + 0.5) / len(self.sizes) - 0.5)
            y = [self.names.index(name) + shift for name in own["name"]]
            ax.hlines(y, own["low"], own["high"], color=look["color"], alpha=0.5, linewidth=1)
            ax.plot(own["mean"], y, label=size, **look)
        ax.set_yticks(range(len(self.names)), self.labels, fontsize=9)
        ax.set_yticks(np.arange(len(self.names) - 1) + 0.5, minor=True)  # lines between the rows
        ax.tick_params("y", which="both", length=0)
        ax.grid(True, "minor", "y", alpha=0.4)
        ax.set(
            xlabel=f"{self.metric.label}, with 95% intervals",
            xlim=self.metric.limits,
            ylim=(max(len(self.names), 1) - 0.5, -0.5),
        )

    def legend(self) -> dict[str, Any]:
        legend = {style.UNCOMPRESSED: Line2D([], [], **style.BASELINE_LOOK)}
        sizes = {x or "no ratio": Line2D([], [], **self._look(i)) for i, x in enumerate(self.sizes)}
        return (legend if self.has_baseline else {}) | sizes

    def _look(self, index: int) -> style.Look:
        color = mpl.colormaps["plasma"](0.8 * index / max(len(self.sizes) - 1, 1))
        marker = style.MARKERS[index % len(style.MARKERS)]
        return {"color": color, "marker": marker, "markersize": 4, "linestyle": ""}
