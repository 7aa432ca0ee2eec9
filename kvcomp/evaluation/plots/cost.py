"""Time and memory against the context's length, and speed against the batch size."""

from itertools import chain

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from kvcomp.evaluation.plots import data, style
from kvcomp.evaluation.plots.appearance import Appearance, Colors, Highlight, Labels
from kvcomp.evaluation.plots.lines import draw_lines
from kvcomp.evaluation.results.batches import batch_columns, with_whole_batches
from kvcomp.evaluation.results.comparison import Comparison, on_same_questions
from kvcomp.evaluation.results.load import CELL_COLUMNS, with_byte_columns
from kvcomp.evaluation.results.names import named
from kvcomp.evaluation.results.units import described, metric_of

_SAME_LENGTH = 1.1  # contexts up to this many times as long make one point
_AXES = ("context_tokens", "batch_size")
_BATCH_METRICS = ("tokens_per_second", "seconds_per_token")


def plot_cost(
    results: pd.DataFrame,
    ax: Axes | None = None,
    *,
    metric: str = "seconds_per_token",
    x: str = "context_tokens",
    colors: Colors = None,
    labels: Labels = None,
    highlight: Highlight = None,
    width: float | None = None,
) -> Axes:
    """Plot each cell's time or memory against the context's length, and return the axes.

    Times and peak memory need a sweep with `cost=true`. If there are more than nine presses, the
    cheapest and the dearest get a colour and a label. The arguments that are not listed here are
    those of [`plot_tradeoff`][kvcomp.plot_tradeoff].

    Args:
        metric: The cost to draw. It may also be `"tokens_per_second"`, `"first_token_seconds"` or
            `"peak_memory_bytes"`, or a size that every sweep measures: `"cache_bytes"`,
            `"peak_cache_bytes"` or `"mean_cache_bytes"`.
        x: With `"batch_size"`, the speed is drawn against the batch size instead.
    """
    if x not in _AXES:
        raise ValueError(f"x must be one of {', '.join(_AXES)}; got {x!r}.")
    if x == "batch_size":
        compared, points, xlabel = _by_batch_size(with_byte_columns(results), metric)
        shown = described(metric)
    else:
        results = data.across_lengths(results)
        data.check_one_setting(results)
        shown = metric_of(results, metric)
        (compared, points), xlabel = _by_length(results, shown.column), "Context (tokens)"
    appearance = Appearance(results, compared.cells, colors, labels, highlight)
    points = named(points.assign(y=points["y"] * shown.scale))
    baseline, pressed = data.split(points.sort_values("x"))

    is_new, ax = ax is None, style.axes_or_new(ax, width)
    legend = []
    if len(baseline):
        name, look = appearance.baseline_name, appearance.baseline_look
        [line] = ax.plot(baseline["x"], baseline["y"], marker="*", ms=11, label=name, **look)
        legend.append(style.LegendEntry(name, line))
    order = data.best_first(pressed, "y", shown.sign, among="place")
    extremes = chain.from_iterable(zip(order, reversed(order), strict=True))
    colored = sorted(appearance.choose_colors(ax, extremes), key=order.index)
    if shown.sign < 0:  # the legend lists the lines from the top
        colored.reverse()
    legend += draw_lines(ax, pressed, appearance, colored, data.sizes_in_order(pressed))
    ax.set(xlabel=xlabel, ylabel=style.plain(shown.label), ylim=(0, 1.08 * points["y"].max() or 1))
    if x == "batch_size":
        ax.set_xscale("log", base=2)
        ax.xaxis.set_minor_locator(NullLocator())
        batch_sizes = sorted(points["place"].unique())
        ax.set_xticks(batch_sizes, [str(size) for size in batch_sizes])
    else:
        ax.set_xlim(0, 1.04 * points["x"].max())
    return style.add_legend(style.finish(ax), legend + appearance.notes(), grow=is_new)


def _by_length(results: pd.DataFrame, metric: str) -> tuple[Comparison, pd.DataFrame]:
    """Each cell's points `x` and `y`. Those at one `place` can be compared."""
    rows = results.dropna(subset=metric)
    tokens = rows["context_tokens"]
    rows = rows.assign(x=tokens, y=rows[metric], place=_lengths(tokens))
    compared = on_same_questions(rows, within=["place"])
    cells = compared.rows.groupby([*CELL_COLUMNS, "place"], dropna=False, sort=False)
    return compared, cells[["x", "y"]].mean().reset_index()


def _by_batch_size(results: pd.DataFrame, metric: str) -> tuple[Comparison, pd.DataFrame, str]:
    """The same, with the axis's label."""
    data.check_one_setting(results)
    if metric not in _BATCH_METRICS:
        choices = " or ".join(_BATCH_METRICS)
        raise ValueError(f"With x='batch_size', metric must be {choices}; got {metric!r}.")
    if not has_batch_sizes(results):
        raise ValueError(
            "x='batch_size' needs tokens per second at a batch size that fitted all of a cell's "
            "contexts, and these results have none. They need cost=true with batch sizes."
        )
    compared = on_same_questions(_measured_in_batches(results))
    columns, rows = batch_columns(results), compared.rows
    parts = []
    for batch_size, column in columns.items():
        y = rows[column] if metric == "tokens_per_second" else batch_size / rows[column]
        cells = rows.assign(y=y).groupby(CELL_COLUMNS, dropna=False, sort=False)["y"]
        parts.append(cells.mean().reset_index().assign(x=batch_size, place=batch_size))
    lengths = dict.fromkeys(f"{x:,.0f}" for x in rows["context_tokens"].agg(["min", "max"]))
    xlabel = f"Batch size (contexts of {' to '.join(lengths)} tokens)"
    return compared, pd.concat(parts, ignore_index=True).dropna(subset="y"), xlabel


def has_batch_sizes(results: pd.DataFrame) -> bool:
    return not _measured_in_batches(results).empty


def _measured_in_batches(results: pd.DataFrame) -> pd.DataFrame:
    columns = list(batch_columns(results).values())
    return with_whole_batches(results).dropna(subset=columns, how="all")


def _lengths(tokens: pd.Series) -> pd.Series:
    """Each length, as the shortest of those that are near it."""
    shortest, near = 0, {}
    for length in sorted(tokens.unique()):
        shortest = near[length] = length if length > _SAME_LENGTH * shortest else shortest
    return tokens.map(near)
