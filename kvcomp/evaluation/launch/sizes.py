"""What `byte_fraction` means for each kind of press, settled before any model loads."""

import copy
import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import hydra
from omegaconf import DictConfig, OmegaConf

from kvcomp.evaluation.results.names import flatten
from kvcomp.evaluation.sweep.build import build_press
from kvcomp.evaluation.sweep.errors import SweepError
from kvcomp.evaluation.sweep.options import parse_byte_fraction
from kvcomp.evaluation.sweep.spec import PressSpec

if TYPE_CHECKING:
    from kvcomp import Press


_ARGUMENTS = {"ratio": "compression_ratio", "budget": "budget"}


def with_byte_fraction(
    spec: PressSpec, target: float | None, bound: Mapping[str, Sequence[str]]
) -> PressSpec:
    """`bound` has the press's options that hold each of `ratio`, `budget` and `byte_fraction`."""
    if bound["byte_fraction"]:
        return _self_sized(spec, bound["byte_fraction"], on_axis=target is not None)
    if target is None:
        return spec
    if options := _size_options(spec, bound):
        sized = replace(spec, ratio=None, budget=None, size_paths=options)
        return replace(sized, byte_fraction=target, in_16_bits=True)
    return of_own_size(spec)


def of_own_size(spec: PressSpec) -> PressSpec:
    """It runs once. The option tells it from the same press in a sweep without this axis."""
    return replace(spec, options=spec.options | {"in_16_bits": True}, in_16_bits=True)


def check_press(spec: PressSpec, press: "Press") -> None:
    """Refuse a press that the axis can neither size nor compare."""
    from kvcomp.evaluation.sweep.build import (
        FoundSize,  # it imports torch
        resized,  # it imports torch
    )

    if spec.in_16_bits and press.having("decodes"):
        raise SweepError(
            f"The press {spec.name} evicts while decoding, so its size depends on the answer, and "
            "byte_fraction is of the context. Run it with `ratio` or `budget`, in another command."
        )
    try:
        resized(press, spec.size_paths, FoundSize.of(budget=128, tokens=256))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SweepError(
            f"byte_fraction cannot set {', '.join(spec.size_paths)} of the press {spec.name}. A "
            "press needs `resized`, and a wrapper must hold it under its argument's name. "
            f"{type(error).__name__}: {error}"
        ) from error


def _size_options(spec: PressSpec, bound: Mapping[str, Sequence[str]]) -> list[str]:
    """Each part's budget, or else its ratio, unless the command gave that part a size."""
    leaves, options = flatten(spec.config), {}
    for key, argument in _ARGUMENTS.items():
        for option in bound[key]:
            if option.rpartition(".")[2] != argument:
                raise SweepError(
                    f"The press {spec.name} has no size that byte_fraction can set: `{key}` is its "
                    f"{option}, and only a compression_ratio or a budget tells how much of a "
                    f"context is kept. Run it with `{key}`, or give press.{option} a value."
                )
            part = option.removesuffix(argument)
            if not any(leaves.get(part + name) for name in _ARGUMENTS.values()):
                options[part] = option
    return list(options.values())


def _self_sized(spec: PressSpec, options: Sequence[str], on_axis: bool) -> PressSpec:
    """Its default is written into its config, so that it is one cell with the axis or without."""
    leaves, config = flatten(spec.config), copy.deepcopy(spec.config)
    fractions = [parse_byte_fraction(leaves[option]) for option in options]
    if None in fractions:
        fractions = _own_fractions(spec)
    if len(set(fractions)) != 1 or (own := fractions[0]) is None:
        return spec
    for option in options:
        *path, name = option.split(".")
        node: Any = config
        for step in path:
            node = node[int(step) if isinstance(node, list) else step]
        node[name] = own
    return replace(
        spec,
        config=config,
        options={key: value for key, value in spec.options.items() if key not in options},
        ratio=(spec.ratio or None) if on_axis else spec.ratio,
        byte_fraction=own,
        bits=None,  # rounding it further would only leave bytes unused
        in_16_bits=True,
    )


def _own_fractions(spec: PressSpec) -> list[float | None]:
    """What the press made of None, or else its class's default."""
    press = build_press(spec)
    assert press is not None
    parts = (part for part in press.walk() if hasattr(part, "byte_fraction"))
    return [x.byte_fraction or getattr(type(x), "byte_fraction", None) for x in parts]


# ---- Letting `budget=` or `byte_fraction=` reach a press that has one by default.

log = logging.getLogger(__name__)

_DEFAULTED = {"budget": ("budget", "target_size"), "byte_fraction": ("byte_fraction",)}


def follow_axis(axis: str, node: Any, given_keys: Sequence[str], path: str = "press") -> None:
    """Bind to the sweep's axis each such size in a press's config that is still at its default."""
    if not OmegaConf.is_config(node):
        return
    keys: Sequence[Any] = list(node) if isinstance(node, DictConfig) else range(len(node))
    for key in keys:
        if OmegaConf.is_missing(node, key) or OmegaConf.is_interpolation(node, key):
            continue
        if key not in _DEFAULTED[axis]:
            follow_axis(axis, node[key], given_keys, f"{path}.{key}")
        elif f"{path}.{key}" not in given_keys and _is_default(node, key):
            node[key] = f"${{{axis}}}"


def _is_default(node: DictConfig, key: str) -> bool:
    if node[key] is None:  # no budget at all, but a press's own choice of a byte fraction
        return key == "byte_fraction"
    if "_target_" not in node:
        return False
    try:
        parameters = inspect.signature(hydra.utils.get_object(node._target_)).parameters
    except (ImportError, ValueError) as error:  # building the press explains it
        log.debug(f"{node._target_} has no signature to read: {error}")
        return False
    return key in parameters and parameters[key].default == node[key]
