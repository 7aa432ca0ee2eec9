"""The names of cells in tables and plots, and the arguments that choose or rename them.

Planning a sweep needs the names too, so this file does not import pandas.
"""

from __future__ import annotations

import json
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

BASELINE = "none"
QUANTIZED = "quantized"  # no press, but fewer bits
CODEC_OPTIONS = ("key_codec", "value_codec")
PROTECT = "protect"  # the option of a cell whose press must keep some roles' tokens
AVERAGE = "average"  # the column of a paper's table that joins its tasks
SEPARATOR = "; "  # between remarks

# Facts that follow from others, or that are hard to read, are named only if nothing else differs.
_LAST_RESORT = ("fingerprint", "_target_")

Cell = Mapping[Any, Any]  # a row of `named`


def named(cells: pd.DataFrame) -> pd.DataFrame:
    """With the `name` that a press has at all its sizes, its `size`, and both as a `full_name`.

    A name has the press's options and bits. A plot may add a remark to it, but not to its copy
    in `variant`.
    """

    def option(column: str, text: Callable[[float], str] = "{:.10g}".format) -> pd.Series:
        return cells[column].map(lambda x: f" {column}={text(x)}" if x > 0 else "").astype(str)

    name = (cells["press"] + " " + cells["press_options"]).str.strip() + option("bits")
    size = option("ratio") + option("budget") + option("byte_fraction", fraction_text)
    size += option("target_read_fraction", fraction_text).str.replace("target_", "")
    return cells.assign(name=name, variant=name, size=size.str.strip(), full_name=name + size)


def fraction_text(share: float) -> str:
    """`1/32`, or a decimal where the share is not one over a whole number."""
    whole = round(1 / share, 0)
    return f"1/{whole:.0f}" if whole > 1 and math.isclose(1 / share, whole) else f"{share:.10g}"


def joined(remarks: Iterable[str]) -> str:
    return SEPARATOR.join(dict.fromkeys(filter(None, remarks)))


def with_remarks(name: str, remarks: str) -> str:
    return f"{name} ({remarks})" if remarks else name


def differences(configs: Mapping[str, tuple[Any, Mapping[str, Any]]]) -> dict[str, str]:
    """For each `key: (family, config)`, the values in which it differs within its family."""
    families: dict[Any, dict[str, dict[str, str]]] = defaultdict(dict)
    for key, (family, config) in configs.items():
        families[family][key] = {name: _text(value) for name, value in flatten(config).items()}
    found: dict[str, str] = {}
    for members in families.values():
        every = dict.fromkeys(name for member in members.values() for name in member)
        varying = [name for name in every if len({x.get(name) for x in members.values()}) > 1]
        plain = [name for name in varying if not any(word in name for word in _LAST_RESORT)]
        full, short = _options(members, varying), _options(members, plain)
        found |= short if len(set(short.values())) == len(set(full.values())) else full
    return found


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`. A list is one value, unless it holds mappings."""
    if isinstance(config, list) and any(isinstance(item, Mapping) for item in config):
        config = dict(enumerate(config))
    if not isinstance(config, Mapping):
        return {prefix[:-1]: config}
    return {
        name: leaf
        for key, value in config.items()
        for name, leaf in flatten(value, f"{prefix}{key}.").items()
    }


def _options(members: Mapping[str, Mapping[str, str]], names: list[str]) -> dict[str, str]:
    return {
        key: " ".join(f"{name}={member[name]}" for name in names if name in member)
        for key, member in members.items()
    }


def _text(value: Any) -> str:
    """As JSON, but a string goes unquoted where it cannot be taken for anything else."""
    if isinstance(value, str):
        try:
            json.loads(value)
        except ValueError:
            return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def all_aliases(cells: pd.DataFrame) -> list[str]:
    return sorted({alias for cell in cells.to_dict("records") for alias in _aliases(cell)})


def is_called(cells: pd.DataFrame, names: Collection[str]) -> np.ndarray:
    """Whether each cell goes by one of these names."""
    found = [closest_alias(cell, names) is not None for cell in cells.to_dict("records")]
    return np.array(found, bool)


def closest_alias(cell: Cell, names: Collection[str]) -> str | None:
    """Of these names, the one that says most about the cell."""
    return next((alias for alias in _aliases(cell) if alias in names), None)


def _aliases(cell: Cell) -> list[str]:
    """What a user may call a cell: `snapkv window_size=16 bits=4`, without the bits, `snapkv`."""
    return [cell["variant"], f"{cell['press']} {cell['press_options']}".strip(), cell["press"]]


@dataclass(frozen=True)
class Labels:
    """The texts that a table or a plot shows in place of names."""

    texts: Mapping[str, str] = field(default_factory=dict)
    latex: Collection[str] = ()  # those of the texts that must be neither escaped nor wrapped

    @classmethod
    def checked(
        cls,
        given: Mapping[str, str] | None,
        are_latex: bool,
        results: pd.DataFrame,
        cells: pd.DataFrame,
        baseline: str,
    ) -> Labels:
        """From a user's `labels` and `latex_labels`. `baseline` is its label by default."""
        if not isinstance(are_latex, bool):
            raise TypeError(f"latex_labels must be True or False; got {are_latex!r}.")
        given = checked_mapping("labels", given, _renamable(results, cells) if given else ())
        for name, label in given.items():
            if not isinstance(label, str) or not label.strip():
                raise ValueError(f"labels must give {name!r} a text to show; got {label!r}.")
        return cls({BASELINE: baseline} | given, list(given.values()) if are_latex else ())

    def of(self, name: str, default: str | None = None) -> str:
        return self.texts.get(name, name if default is None else default)

    def of_press(self, cell: Cell) -> str:
        """The cell's `name`, in which the part that has a label is replaced by it."""
        alias = closest_alias(cell, self.texts)
        return cell["name"] if alias is None else self.of(alias) + cell["name"].removeprefix(alias)

    def split(self, text: str) -> list[str]:
        """A text's pieces, of which the second, the fourth and so on are labels in LaTeX."""
        longest_first = map(re.escape, sorted(self.latex, key=len, reverse=True))
        return re.split(f"({'|'.join(longest_first)})", text) if self.latex else [text]

    def escaped(
        self, text: str, escape: Callable[[str], str], of_latex: Callable[[str], str] = str
    ) -> str:
        """The text after `escape`, but for the labels in it that are LaTeX."""
        pieces = enumerate(self.split(text))
        return "".join(of_latex(piece) if place % 2 else escape(piece) for place, piece in pieces)


def _renamable(results: pd.DataFrame, cells: pd.DataFrame) -> list[str]:
    """The same for every table and plot, so that one dict serves them all."""
    others = cells[["size", "model", "benchmark", "setting"]].to_numpy().ravel("F")
    metrics = results.select_dtypes(["number", "bool"]).columns
    names = [*all_aliases(cells), *results["task"].unique(), AVERAGE, *others, *metrics]
    return [str(name) for name in names if name != ""]


def checked_names(argument: str, given: str | Iterable[str], known: Collection[str]) -> list[str]:
    """One name or several, as a list. Each must be known."""
    if not isinstance(given, Iterable):
        raise TypeError(f"{argument} must be a name or a list of names; got {given!r}.")
    names = [given] if isinstance(given, str) else list(given)
    unknown = [name for name in names if not (isinstance(name, str) and name in known)]
    if unknown:
        raise ValueError(_not_found(argument, unknown, known))
    return list(dict.fromkeys(names))


def checked_mapping(
    argument: str, given: Mapping[str, Any] | None, known: Collection[str]
) -> dict[str, Any]:
    """One dict may serve a whole paper, so a name that these rows lack gets only a warning."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict with names as its keys; got {given!r}.")
    unknown = [name for name in given if name not in known]
    if unknown and len(unknown) == len(given):
        raise ValueError(_not_found(argument, unknown, known))
    if unknown:
        warnings.warn(_not_found(argument, unknown, known), stacklevel=2)
    return dict(given)


def _not_found(argument: str, unknown: list[Any], known: Collection[str]) -> str:
    return (
        f"{argument} names {', '.join(map(repr, unknown))}, which these results do not have. "
        f"They have: {', '.join(dict.fromkeys(known))}."
    )
