"""From rows of results to the series of a plot: each press's points, name and colour."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like, to_rgb, to_rgba
from matplotlib.lines import Line2D

from kvcomp.evaluation.results import names
from kvcomp.evaluation.results.columns import (
    CELL_COLUMNS,
    SETTING_COLUMNS,
    SIZE_COLUMNS,
    Column,
    check_results,
)
from kvcomp.evaluation.results.comparison import has_fraction
from kvcomp.evaluation.results.names import BASELINE, SEPARATOR, Labels, joined, named, with_remarks
from kvcomp.evaluation.results.plots import style
from kvcomp.evaluation.results.plots.style import Look
from kvcomp.evaluation.results.statistics import means

PEAK_MARK = " (peak)"
_LENGTH_OPTIONS = r"benchmark\.(lengths|depths)=\S+ ?"

_COLORS = [x for x in mpl.color_sequences["tab10"] if len(set(x)) > 1]  # grey is for the others
_SPARE_COLORS = ["navy", "darkgreen", "gold", "magenta", "black", "lime", "maroon", "lightskyblue"]
_MOST_COLORED = len(_COLORS)  # in one panel: as many as the eye can tell apart
_MOST_LEFT_OUT = 3  # that a legend names
_SIMILAR = 0.2  # a distance in RGB, below that of any two of `_COLORS`
_NORMAL: Look = {"markersize": 4.5, "linewidth": 1.4}
_HIGHLIGHTED: Look = {"markersize": 6, "linewidth": 2.6, "zorder": 3}
_FADED: Look = {"markersize": 3.5, "linewidth": 1, "alpha": 0.6}

# The press of each line that we drew, with its colour and marker, or with None if it is grey.
# The next panel of the same figure reads them. They go when the line does.
_DRAWN: WeakKeyDictionary[Line2D, tuple[str, Look | None]] = WeakKeyDictionary()


def check_one_setting(results: pd.DataFrame) -> None:
    check_results(results)
    settings = results[SETTING_COLUMNS].drop_duplicates().to_numpy()
    if len(settings) == 0:
        raise ValueError("There are no rows to plot.")
    if len(settings) > 1:
        found = "; ".join(" ".join(setting).strip() for setting in settings)
        raise ValueError(
            f"A plot shows one setting, and these rows have {len(settings)}: {found}. "
            f"Choose rows by {', '.join(SETTING_COLUMNS)}."
        )


def across_lengths(results: pd.DataFrame) -> pd.DataFrame:
    """Settings that differ only in their lengths or depths, as one."""
    check_results(results)
    setting = results["setting"].str.replace(_LENGTH_OPTIONS, "", regex=True).str.strip()
    return results.assign(setting=setting)


def estimates(results: pd.DataFrame, metric: Column, *by: str) -> pd.DataFrame:
    """The means of a comparison's rows, in the metric's unit, with each `name` and `size`."""
    table = means(results, metric.name, by)
    table[["mean", "low", "high"]] *= metric.scale
    return named(table)


def has_byte_axis(cells: pd.DataFrame) -> bool:
    """Whether any has a byte or read fraction, and all can be placed by the share they hold."""
    measured = cells["measured_byte_fraction"].notna() & ~cells["at_peak"]
    return bool(has_fraction(cells).any() and measured.all())


def has_read_axis(cells: pd.DataFrame) -> bool:
    """Whether any selects or has a read fraction, and all can be placed by what they read."""
    if not {"selects", "read_fraction"} <= set(cells):
        return False
    is_wanted = cells["target_read_fraction"].notna() | cells["selects"].isin([True])
    return bool(is_wanted.any() and cells["read_fraction"].notna().all())


def with_peaks_marked(cells: pd.DataFrame, at_peak: pd.Series) -> pd.DataFrame:
    """With a mark after the `name` of each cell that is placed by its peak."""
    return cells.assign(name=cells["name"].mask(at_peak, cells["name"] + PEAK_MARK))


def sizes_in_order(cells: pd.DataFrame) -> list[str]:
    """The distinct sizes of named cells, from the largest."""
    order = [name == "ratio" for name in SIZE_COLUMNS]
    return list(cells.sort_values(SIZE_COLUMNS, ascending=order)["size"].unique())


def split(cells: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The baseline's rows, and the others."""
    is_baseline = cells["press"] == BASELINE
    return cells[is_baseline], cells[~is_baseline]


def best_first(
    cells: pd.DataFrame, column: str, sign: int = 1, among: str = "size", key: str = "variant"
) -> list[str]:
    """Presses, by their mean lead over the cells of each size, as some may lack the harder ones."""
    lead = cells[column] - cells.groupby(among)[column].transform("mean")
    leads = (sign * lead).groupby(cells[key], sort=False).mean().round(12)
    return list(leads.sort_values(ascending=False, kind="stable").index)


class Appearance:
    """A plot's `colors`, `labels` and `highlight`, checked against its rows, and its remarks."""

    def __init__(
        self,
        results: pd.DataFrame,
        compared: pd.DataFrame,
        labels: Mapping[str, str] | None = None,
        latex_labels: bool = False,
        colors: Mapping[str, Any] | None = None,
        highlight: str | Iterable[str] | None = None,
    ) -> None:
        """`compared` has the cells of a `Comparison`."""
        self._compared = named(compared)
        cells = named(results[CELL_COLUMNS].drop_duplicates())
        known = names.all_aliases(cells)
        self.labels = Labels.checked(labels, latex_labels, results, cells, "uncompressed")
        colors = names.checked_mapping("colors", colors, known)
        for name, color in colors.items():
            if not is_color_like(color):
                raise ValueError(f"colors must give {name!r} a matplotlib colour; got {color!r}.")
        chosen = [] if highlight is None else names.checked_names("highlight", highlight, known)

        # These two go by `variant`.
        self._highlighted = set(cells.loc[names.is_called(cells, chosen), "variant"])
        self._colors = {
            cell["variant"]: colors[alias]
            for cell in cells.to_dict("records")
            if (alias := names.closest_alias(cell, colors)) is not None
        }
        self._chosen: dict[str, Look] = {}

    def name(self, cell: names.Cell) -> str:
        """Of its press at all sizes. A remark that holds at only some of them says at which."""
        cells = self._compared
        own = cells[(cells["variant"] == cell["variant"]) & ~cells["is_left_out"]]
        sizes: dict[str, list[str]] = {}
        for size, remarks in zip(own["size"], own["remarks"], strict=True):
            for remark in filter(None, remarks.split(SEPARATOR)):
                sizes.setdefault(remark, []).append(self.labels.of(size))
        texts = (x if len(at) == len(own) else f"{x} at {', '.join(at)}" for x, at in sizes.items())
        return with_remarks(self.labels.of_press(cell), joined(texts))

    def cell_name(self, cell: names.Cell) -> str:
        """Of one cell, with its size."""
        remarks = self._compared.loc[self._compared["full_name"] == cell["full_name"], "remarks"]
        name = f"{self.labels.of_press(cell)} {self.labels.of(cell['size'])}".strip()
        return with_remarks(name, joined(remarks))

    @property
    def setting_notes(self) -> str:
        return joined(self._compared["notes"])

    def notes(self) -> list[style.LegendEntry]:
        """The last lines of a legend: what holds for all cells, and which are left out."""
        left_out = self._compared[self._compared["is_left_out"]].to_dict("records")
        texts = [f"left out: {self.cell_name(cell)}" for cell in left_out[:_MOST_LEFT_OUT]]
        if more := len(left_out[_MOST_LEFT_OUT:]):
            texts.append(f"and {more} more")
        texts[:0] = [f"all: {note}" for note in self.setting_notes.split(SEPARATOR) if note]
        return [style.LegendEntry(text, Line2D([], [], linestyle="")) for text in texts]

    def is_highlighted(self, variant: str) -> bool:
        return variant in self._highlighted

    @property
    def baseline_name(self) -> str:
        return self.name(
            {"press": BASELINE, "press_options": ""} | dict.fromkeys(("name", "variant"), BASELINE)
        )

    @property
    def baseline_look(self) -> Look:
        width = _HIGHLIGHTED["linewidth"] if self.is_highlighted(BASELINE) else 1
        return {"color": self._colors.get(BASELINE, "0.25"), "linestyle": "--", "linewidth": width}

    def choose_colors(self, ax: Axes, variants: Iterable[str]) -> list[str]:
        """Decide the panel's colours, and return the presses that have one. The others are grey.

        `variants` are all the panel's presses, the most notable first. One that the figure
        already shows stays as it is there, and one that the user named always has a colour.
        """
        variants = list(dict.fromkeys(variants))
        lines = (line for panel in ax.figure.figure.axes for line in panel.lines)
        earlier = dict(_DRAWN[line] for line in lines if line in _DRAWN)
        taken = {variant: look for variant, look in earlier.items() if look is not None}
        certain = {*self._colors, *self._highlighted, *taken}.intersection(variants)
        new = [x for x in variants if x not in certain and x not in earlier]
        colored = certain.union(new[: max(_MOST_COLORED - len(certain), 0)])

        # The user's colours come first, so that ours can avoid them. Then the order is by name,
        # so that the same presses get the same colours whatever their scores.
        for variant in sorted(colored, key=lambda x: (x not in self._colors, x)):
            if variant not in taken:
                taken[variant] = _unused_look(variant, list(taken.values()))
            if variant in self._colors:
                taken[variant] = taken[variant] | {"color": self._colors[variant]}
        self._chosen, sharing = {}, Counter[Any]()
        for variant in sorted(colored):  # presses that share a colour differ in their dashes
            color = to_rgba(taken[variant]["color"])
            dashes = style.DASHES[sharing[color] % len(style.DASHES)]
            self._chosen[variant] = taken[variant] | {"linestyle": dashes}
            sharing[color] += 1
        return [variant for variant in variants if variant in colored]

    def look(self, variant: str) -> Look:
        """In the panel whose colours were chosen last."""
        if variant not in self._chosen:
            return style.OTHERS_LOOK
        if self.is_highlighted(variant):
            return self._chosen[variant] | _HIGHLIGHTED
        return self._chosen[variant] | (_FADED if self._highlighted else _NORMAL)

    def plot(self, ax: Axes, variant: str, x: Any, y: Any, **changes: Any) -> Line2D:
        [line] = ax.plot(x, y, **self.look(variant) | changes)
        _DRAWN[line] = variant, self._chosen.get(variant)
        return line


def _unused_look(variant: str, taken: list[Look]) -> Look:
    """The colour and the marker that the name points to, or the next ones that are free."""
    start = zlib.crc32(variant.encode(errors="replace")) % len(_COLORS)
    colors = [*_COLORS[start:], *_COLORS[:start], *_SPARE_COLORS]
    markers = style.MARKERS[start:] + style.MARKERS[:start]

    def uses_of_color(color: Any) -> int:
        return sum(math.dist(to_rgb(color), to_rgb(x["color"])) < _SIMILAR for x in taken)

    def uses_of_marker(marker: str) -> int:
        return sum(marker == x["marker"] for x in taken)

    return {"color": min(colors, key=uses_of_color), "marker": min(markers, key=uses_of_marker)}
