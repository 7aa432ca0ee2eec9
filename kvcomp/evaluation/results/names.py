"""The names of presses in tables and plots, and the arguments that choose or rename them."""

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pandas as pd

from kvcomp.evaluation.results.labels import fraction_text

Cell = Mapping[Any, Any]  # a row of `named`


def named(cells: pd.DataFrame) -> pd.DataFrame:
    """With the `name` that a press has at all its sizes, its `size`, and both as a `label`.

    A name has the press's options and bits. A plot may add a remark to it, but not to its copy
    in `variant`.
    """

    def setting(column: str) -> pd.Series:
        return cells[column].map(lambda x: f" {column}={x:.10g}" if x > 0 else "").astype(str)

    name = (cells["press"] + " " + cells["press_options"]).str.strip() + setting("bits")
    share = cells["byte_fraction"].map(
        lambda x: f" byte_fraction={fraction_text(x)}" if x > 0 else ""
    )
    size = setting("ratio") + setting("budget") + share.astype(str)
    return cells.assign(name=name, variant=name, size=size.str.strip(), label=name + size)


def aliases(cell: Cell) -> list[str]:
    """What a user may call a cell: `snapkv window_size=16 bits=4`, without the bits, `snapkv`."""
    return [cell["variant"], f"{cell['press']} {cell['press_options']}".strip(), cell["press"]]


def all_aliases(cells: pd.DataFrame) -> list[str]:
    return sorted({alias for cell in cells.to_dict("records") for alias in aliases(cell)})


def is_called(cells: pd.DataFrame, names: Collection[str]) -> pd.Series:
    """Whether each cell goes by one of these names."""
    found = [any(alias in names for alias in aliases(cell)) for cell in cells.to_dict("records")]
    return pd.Series(found, index=cells.index, dtype=bool)


def closest_alias(cell: Cell, names: Collection[str]) -> str | None:
    """Of these names, the one that says most about the cell."""
    return next((alias for alias in aliases(cell) if alias in names), None)


def display_name(cell: Cell, labels: Mapping[str, str]) -> str:
    """The cell's `name`, in which the part that has a label is replaced by it."""
    alias = closest_alias(cell, labels)
    return cell["name"] if alias is None else labels[alias] + cell["name"].removeprefix(alias)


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


def checked_labels(labels: Mapping[str, str] | None, known: Collection[str]) -> dict[str, str]:
    labels = checked_mapping("labels", labels, known)
    for name, label in labels.items():
        if not isinstance(label, str) or not label.strip():
            raise ValueError(f"labels must give {name!r} a text to show; got {label!r}.")
    return labels


def _not_found(argument: str, unknown: list[Any], known: Collection[str]) -> str:
    return (
        f"{argument} names {', '.join(map(repr, unknown))}, which these results do not have. "
        f"They have: {', '.join(dict.fromkeys(known))}."
    )
