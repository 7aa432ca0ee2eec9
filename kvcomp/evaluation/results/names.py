"""The names of cells in tables and plots, and the arguments that choose or rename them."""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pandas as pd

# ---- Short names for cells, which mention only what tells them apart.

BASELINE = "none"
QUANTIZED = "quantized"  # no press, but fewer bits

# Facts that follow from others, or that are hard to read, are named only if nothing else differs.
_LAST_RESORT = ("fingerprint", "_target_")


def fraction_text(share: float) -> str:
    """`1/32`, or a decimal where the share is not one over a whole number."""
    whole = round(1 / share, 0)
    return f"1/{whole:.0f}" if whole > 1 and math.isclose(1 / share, whole) else f"{share:.10g}"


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


def differences(configs: Mapping[str, tuple[Any, Mapping[str, Any]]]) -> dict[str, str]:
    """For each `key: (family, config)`, the values in which it differs within its family."""
    families: dict[Any, dict[str, dict[str, str]]] = defaultdict(dict)
    for key, (family, config) in configs.items():
        families[family][key] = {name: _text(value) for name, value in flatten(config).items()}
    labels: dict[str, str] = {}
    for members in families.values():
        every = dict.fromkeys(name for member in members.values() for name in member)
        varying = [name for name in every if len({x.get(name) for x in members.values()}) > 1]
        plain = [name for name in varying if not any(word in name for word in _LAST_RESORT)]
        full, short = _named(members, varying), _named(members, plain)
        labels |= short if len(set(short.values())) == len(set(full.values())) else full
    return labels


def _named(members: Mapping[str, Mapping[str, str]], names: list[str]) -> dict[str, str]:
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


# ---- The names of presses in tables and plots, and the arguments that choose or rename them.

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
