"""From a cell's config to its `PressSpec`: what the press is called, and where its size lies.

A press follows one of the sweep's axes wherever its config reads it, as in `budget: ${budget}`.
`_paths_that_follow` finds those places. They say what a cell's size is, and which options are
left to tell cells apart. Under `byte_fraction` they are also recorded as the spec's `size_paths`,
where `resized` then sets a size for each context.
"""

import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import hydra
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from kvcomp.evaluation.launch.compose import Cell
from kvcomp.evaluation.results.names import BASELINE, QUANTIZED, flatten
from kvcomp.evaluation.sweep.build import FoundSize, build_press, resized
from kvcomp.evaluation.sweep.options import Options, parse_byte_fraction
from kvcomp.evaluation.sweep.spec import PressSpec

log = logging.getLogger(__name__)

BASELINE_SPEC = PressSpec(BASELINE, {}, {}, 0.0, None)
# The argument of a press that says, for each axis, how much of a context is kept.
SIZE_ARGUMENTS = {"ratio": "compression_ratio", "budget": "budget"}

_DEFAULT_RATIO = 0.5
# The arguments that an axis reaches while they are at their defaults, without an interpolation.
_REACHED_AT_DEFAULT = {"budget": ("budget", "target_size"), "byte_fraction": ("byte_fraction",)}


def press_spec(cell: Cell, options: Options) -> PressSpec:
    """The cell's config gains the sizes as the press is to read them."""
    config = cell.config
    _settle_sizes(cell, options)
    if not config.get("press"):
        return _without_press(options)
    name, resolved = _named_config(cell)
    leaves = flatten(resolved)
    paths = {axis: _paths_that_follow(axis, config, leaves) for axis in (*SIZE_ARGUMENTS, "seed")}
    sizes, hidden = dict.fromkeys(SIZE_ARGUMENTS), set().union(*paths.values())
    for axis, argument in SIZE_ARGUMENTS.items():
        own = _paths_named(argument, leaves)
        if paths[axis]:
            sizes[axis] = config[axis]
        elif len(own) == 1 and isinstance(leaves[own[0]], int | float):  # as by press.budget=64
            sizes[axis] = leaves[own[0]]
            hidden.add(own[0])
    ratio, budget = sizes["ratio"], sizes["budget"]
    if options.budget is not None and budget is None and ratio == 0:
        raise ValueError(f"The press {name} takes a ratio, and no budget.")
    if options.budget is not None and budget != options.budget:
        log.warning(f"budget={options.budget} does not reach {name}, which has a size of its own.")
    shown = {path: value for path, value in leaves.items() if path not in hidden}
    ratio = None if budget and not ratio else ratio
    spec = PressSpec(name, resolved, shown, ratio, budget, options.bits)

    if own_paths := _paths_named("byte_fraction", leaves):
        return _sized_by_itself(spec, own_paths, cell, options)
    if options.byte_fraction is None:
        return spec
    if not (size_paths := _paths_for_bytes(spec, paths)):
        return _of_own_size(spec)
    sized = replace(spec, ratio=None, budget=None, size_paths=size_paths)
    return replace(sized, byte_fraction=options.byte_fraction, in_16_bits=True)


def check_spec(spec: PressSpec) -> None:
    """Refuse a press that cannot be built, or that `byte_fraction` can neither size nor compare."""
    if (press := build_press(spec)) is None:
        return
    if spec.in_16_bits and press.having("decodes"):
        raise ValueError(
            f"The press {spec.name} evicts while decoding, so its size depends on the answer, and "
            "byte_fraction is of the context. Run it with `ratio` or `budget`, in another command."
        )
    try:
        resized(press, spec.size_paths, FoundSize.of(budget=128, tokens=256))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"byte_fraction cannot set {', '.join(spec.size_paths)} of the press {spec.name}. A "
            "press needs `resized`, and a wrapper must hold it under its argument's name. "
            f"{type(error).__name__}: {error}"
        ) from error


def _settle_sizes(cell: Cell, options: Options) -> None:
    config, ratio = cell.config, options.ratio
    if ratio is None:
        ratio = _DEFAULT_RATIO if options.budget is None and options.byte_fraction is None else 0.0
    config.ratio, config.budget, config.byte_fraction = ratio, options.budget, options.byte_fraction
    for axis in _REACHED_AT_DEFAULT:
        if config[axis] is not None:
            _bind_defaults(axis, config.get("press"), cell.given_keys)


def _bind_defaults(axis: str, node: Any, given_keys: Sequence[str], path: str = "press") -> None:
    """Have each such size in a press's config follow the axis, if it is still at its default."""
    if not OmegaConf.is_config(node):
        return
    for key in _keys(node):
        if OmegaConf.is_missing(node, key) or OmegaConf.is_interpolation(node, key):
            continue
        if key not in _REACHED_AT_DEFAULT[axis]:
            _bind_defaults(axis, node[key], given_keys, f"{path}.{key}")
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


def _without_press(options: Options) -> PressSpec:
    if not options.bits:
        return BASELINE_SPEC
    quantized = replace(BASELINE_SPEC, name=QUANTIZED, bits=options.bits)
    return quantized if options.byte_fraction is None else _of_own_size(quantized)


def _named_config(cell: Cell) -> tuple[str, dict[str, Any]]:
    """A press whose class the command gave is named for that class."""
    name = cell.config.hydra.runtime.choices.get("press") or BASELINE
    try:
        resolved = cell.resolved("press")
    except ValueError as error:
        raise ValueError(f"In the press {name}, {error}") from error
    if not isinstance(resolved, dict) or "_target_" not in resolved:
        raise ValueError(f"The press {name} has no _target_, the import path of its class.")
    if name in (BASELINE, QUANTIZED) or "press._target_" in cell.given_keys:
        name = str(resolved["_target_"]).rpartition(".")[2]
    return name, resolved


def _paths_that_follow(axis: str, config: DictConfig, leaves: Mapping[str, Any]) -> list[str]:
    """The press's options that lose their values without the axis, however they come to read it."""
    value, config[axis] = config[axis], MISSING
    without = flatten(_resolved_where_possible(config.press))
    config[axis] = value
    return [path for path in leaves if repr(without.get(path, MISSING)) != repr(leaves[path])]


def _resolved_where_possible(node: Any) -> Any:
    if not OmegaConf.is_config(node):
        return node
    found = {}
    for key in _keys(node):
        try:
            found[key] = _resolved_where_possible(node[key])
        except InterpolationResolutionError:
            found[key] = MISSING
    return found if isinstance(node, DictConfig) else list(found.values())


def _keys(node: Any) -> Sequence[Any]:
    return list(node) if isinstance(node, DictConfig) else range(len(node))


def _paths_named(argument: str, paths: Iterable[str]) -> list[str]:
    return [path for path in paths if path.rpartition(".")[2] == argument]


def _paths_for_bytes(spec: PressSpec, paths: Mapping[str, Sequence[str]]) -> list[str]:
    """Each part's budget, or else its ratio, unless the command gave that part a size."""
    leaves, by_part = flatten(spec.config), {}
    for axis, argument in SIZE_ARGUMENTS.items():
        for path in paths[axis]:
            if not _paths_named(argument, [path]):
                raise ValueError(
                    f"The press {spec.name} has no size that byte_fraction can set: `{axis}` is "
                    f"its {path}, and only a compression_ratio or a budget tells how much of a "
                    f"context is kept. Run it with `{axis}`, or give press.{path} a value."
                )
            part = path.removesuffix(argument)
            if not any(leaves.get(part + name) for name in SIZE_ARGUMENTS.values()):
                by_part[part] = path
    return list(by_part.values())


def _of_own_size(spec: PressSpec) -> PressSpec:
    """It runs once. The option tells it from the same press in a sweep without `byte_fraction`."""
    return replace(spec, options=spec.options | {"in_16_bits": True}, in_16_bits=True)


def _sized_by_itself(
    spec: PressSpec, paths: Sequence[str], cell: Cell, options: Options
) -> PressSpec:
    """Its default is written into its config, so that it is one cell with the axis or without."""
    leaves = flatten(spec.config)
    fractions = [parse_byte_fraction(leaves[path]) for path in paths]
    if None in fractions:
        fractions = _own_fractions(spec)
    if len(set(fractions)) != 1 or (own := fractions[0]) is None:
        return spec
    for path in paths:
        part, _, argument = f"press.{path}".rpartition(".")
        OmegaConf.select(cell.config, part)[argument] = own  # `update` follows no interpolation
    return replace(
        spec,
        config=cell.resolved("press"),
        options={path: value for path, value in spec.options.items() if path not in paths},
        ratio=spec.ratio if options.byte_fraction is None else spec.ratio or None,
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
