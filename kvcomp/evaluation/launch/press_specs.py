"""From a cell's config to its `PressSpec`: what the press is called, and where its size lies.

A press follows one of the sweep's axes wherever its config reads it, as in `budget: ${budget}`.
`_paths_that_follow` finds those places. They say what a cell's size is, and which options are
left to tell cells apart. Under `byte_fraction` they are also recorded as the spec's `size_paths`,
where `resized` then sets a size for each context. `read_fraction` does the same, unless the press
has a selector, whose size is then at the spec's `read_paths`.
"""

import inspect
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import hydra
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from kvcomp.evaluation.launch.codec_specs import CellCodecs
from kvcomp.evaluation.launch.compose import Cell
from kvcomp.evaluation.results.names import BASELINE, CODEC_OPTIONS, PROTECT, QUANTIZED, flatten
from kvcomp.evaluation.sweep.build import FoundSize, build_press, part_at, resized
from kvcomp.evaluation.sweep.options import Options, parse_fraction
from kvcomp.evaluation.sweep.spec import PressSpec

if TYPE_CHECKING:  # it imports torch, for which bad input should not wait
    from kvcomp.press.base import Press

log = logging.getLogger(__name__)

BASELINE_SPEC = PressSpec(BASELINE, {}, {}, 0.0, None)
# The argument of a press that says, for each axis, how much of a context is kept.
SIZE_ARGUMENTS = {"ratio": "compression_ratio", "budget": "budget"}

_DEFAULT_RATIO = 0.5
# The arguments that an axis reaches while they are at their defaults, without an interpolation.
_REACHED_AT_DEFAULT = {"budget": ("budget", "target_size"), "byte_fraction": ("byte_fraction",)}
_REACHED_AT_DEFAULT |= {side: (side,) for side in CODEC_OPTIONS}


def press_spec(cell: Cell, options: Options) -> PressSpec:
    """The cell's config gains the sizes and the codecs as the press is to read them."""
    _settle_sizes(cell, options)
    codecs = CellCodecs.take(cell, options, _codec_paths(cell))
    if not cell.config.get("press"):
        return codecs.applied(_without_press(options))
    return codecs.applied(_protected(_sized_spec(cell, options), options.protected_roles))


def _protected(spec: PressSpec, roles: list[str]) -> PressSpec:
    if not roles:
        return spec
    spec = spec.inside("kvcomp.ProtectedPress", roles=roles)
    return replace(spec, options=spec.options | {PROTECT: "+".join(roles)})


def _sized_spec(cell: Cell, options: Options) -> PressSpec:
    config = cell.config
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
    shown = _without(leaves, hidden)
    ratio = None if budget and not ratio else ratio
    spec = PressSpec(name, resolved, shown, ratio, budget, options.bits)

    own_paths = _paths_named("byte_fraction", leaves)
    if not (own_paths or options.fractions):
        return spec
    told = [x for x in _paths_that_follow("byte_fraction", config, leaves) if x in own_paths]
    for path in (x for x in own_paths if isinstance(leaves[x], str)):  # such as 1/8
        _set_option(cell, path, parse_fraction(leaves[path]))
        leaves = flatten(resolved := _named_config(cell)[1])
        spec = replace(spec, config=resolved, options=_without(leaves, hidden))
    if (press := build_press(spec)) is not None and press.query_selector is not None:
        return _with_selector(spec, press, paths, told, options)
    if len(options.fractions) > 1:
        raise ValueError(
            f"The press {name} has no selector, and reads all that it stores. Give it "
            "byte_fraction or read_fraction, not both."
        )
    if told and options.read_fraction is not None:
        spec = replace(spec, ratio=spec.ratio or None, bits=None, options=_without(shown, told))
        return replace(spec, size_paths=told, read_fraction=options.read_fraction, in_16_bits=True)
    if own_paths:
        return _sized_by_itself(spec, own_paths, cell, options)
    if not (size_paths := _paths_for_bytes(spec, paths, options)):
        return _of_own_size(spec)
    sized = replace(spec, ratio=None, budget=None, size_paths=size_paths, in_16_bits=True)
    return replace(sized, byte_fraction=options.byte_fraction, read_fraction=options.read_fraction)


def check_spec(spec: PressSpec, is_diagnosed: bool, turn_by_turn: bool) -> None:
    """Refuse a press that cannot be built, or that a fraction can neither size nor compare."""
    if (press := build_press(spec)) is None:
        return
    if turn_by_turn and (reason := _why_not_in_turns(spec, press)):
        raise ValueError(
            f"The press {spec.name} {reason}, so it cannot compress a conversation turn by turn. "
            "With turn_by_turn=false, each conversation is compressed once, as a whole."
        )
    if is_diagnosed and press.query_selector is not None:
        raise ValueError(
            f"The press {spec.name} chooses what each query reads, and diagnostics measure only "
            "what was evicted or edited. Use fidelity=true, or run it in another command."
        )
    if spec.in_16_bits and press.having("decodes"):
        raise ValueError(
            f"The press {spec.name} evicts while decoding, so its size depends on the answer, and "
            "byte_fraction is of the context, as is the size that read_fraction sets. Run it with "
            "`ratio` or `budget`, in another command."
        )
    axis = "byte_fraction" if spec.read_fraction is None else "read_fraction"
    paths = [*spec.size_paths, *spec.read_paths]
    try:
        resized(press, paths, FoundSize.of(budget=128, tokens=256))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{axis} cannot set {', '.join(paths)} of the press {spec.name}. A "
            "press needs `resized`, and a wrapper must hold it under its argument's name. "
            f"{type(error).__name__}: {error}"
        ) from error


def _why_not_in_turns(spec: PressSpec, press: "Press") -> str | None:
    if press.having("needs_question"):
        return "needs to see the question"
    if press.having("prefill_only") and not press.decodes:  # or only the opening is a prefill
        return "needs the whole context in one call"
    return "sizes itself by the bytes of one context" if spec.in_16_bits else None


def _settle_sizes(cell: Cell, options: Options) -> None:
    config, ratio = cell.config, options.ratio
    if ratio is None:
        ratio = _DEFAULT_RATIO if options.budget is None and not options.fractions else 0.0
    config.ratio, config.budget, config.byte_fraction = ratio, options.budget, options.byte_fraction
    for axis in _REACHED_AT_DEFAULT:
        if config[axis] is not None or (axis == "byte_fraction" and options.fractions):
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
    if node[key] is None:  # no budget at all, but a press's own choice of a fraction or a codec
        return key not in _REACHED_AT_DEFAULT["budget"]
    if "_target_" not in node:
        return False
    try:
        parameters = inspect.signature(hydra.utils.get_object(node._target_)).parameters
    except (ImportError, ValueError) as error:  # building the press explains it
        log.debug(f"{node._target_} has no signature to read: {error}")
        return False
    return key in parameters and parameters[key].default == node[key]


def _without_press(options: Options) -> PressSpec:
    if not (options.bits or options.key_codec or options.value_codec):
        return BASELINE_SPEC
    quantized = replace(BASELINE_SPEC, name=QUANTIZED, bits=options.bits)
    return _of_own_size(quantized) if options.fractions else quantized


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


def _codec_paths(cell: Cell) -> dict[str, list[str]]:
    """For keys and for values: the press's options that read the axis, or have its name."""
    if not cell.config.get("press"):
        return {}
    leaves, found = flatten(_named_config(cell)[1]), {}
    places = [path.removesuffix("._target_") for path in leaves]  # a codec may be a config
    for side in CODEC_OPTIONS:
        paths = [*_paths_that_follow(side, cell.config, leaves), *_paths_named(side, places)]
        found[side] = list(dict.fromkeys(paths))
    return found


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


def _without(options: Mapping[str, Any], paths: Collection[str]) -> dict[str, Any]:
    return {path: value for path, value in options.items() if path not in paths}


def _paths_for_bytes(
    spec: PressSpec, paths: Mapping[str, Sequence[str]], options: Options
) -> list[str]:
    """Each part's budget, or else its ratio, unless the command gave that part a size."""
    leaves, by_part = flatten(spec.config), {}
    for axis, argument in SIZE_ARGUMENTS.items():
        for path in paths[axis]:
            if not _paths_named(argument, [path]):
                fraction = " or ".join(options.fractions)
                raise ValueError(
                    f"The press {spec.name} has no size that {fraction} can set: `{axis}` is "
                    f"its {path}, and only a compression_ratio or a budget tells how much of a "
                    f"context is kept. Run it with `{axis}`, or give press.{path} a value."
                )
            part = path.removesuffix(argument)
            if not any(leaves.get(part + name) for name in SIZE_ARGUMENTS.values()):
                by_part[part] = path
    return list(by_part.values())


def _with_selector(
    spec: PressSpec,
    press: "Press",
    paths: Mapping[str, Sequence[str]],
    told: list[str],
    options: Options,
) -> PressSpec:
    """`read_fraction` sizes the selector, and `byte_fraction` what comes before it.

    `told` has the paths at which a press that sizes itself reads `byte_fraction`.
    """
    if not options.fractions:
        return replace(spec, in_16_bits=True)  # as a press that sizes itself always is
    free = _paths_for_bytes(spec, paths, options)
    selecting = [x for x in free if _selects(press, x)]
    storing = [x for x in free if x not in selecting]
    if selecting and options.read_fraction is None:
        raise ValueError(
            f"The press {spec.name} chooses what each query reads, which byte_fraction does not "
            f"size. Give read_fraction, or press.{selecting[0]} a value."
        )
    if storing and options.byte_fraction is None:
        raise ValueError(
            f"read_fraction sizes the selector of the press {spec.name}, and not what it stores. "
            f"Give byte_fraction too, or press.{storing[0]} a value."
        )
    if options.byte_fraction is not None and (storing := told or storing):
        spec = replace(spec, options=_without(spec.options, told), size_paths=storing)
        spec = replace(spec, byte_fraction=options.byte_fraction, bits=None if told else spec.bits)
    if selecting:
        budgets = [x.removesuffix(x.rpartition(".")[2]) + "budget" for x in selecting]
        spec = replace(spec, read_fraction=options.read_fraction, read_paths=budgets)
    if not (spec.size_paths or spec.read_paths):
        return _of_own_size(spec)
    own = flatten(spec.config)  # a part's own size is then one of the options
    sizes = (x for name in SIZE_ARGUMENTS.values() for x in _paths_named(name, own) if own[x])
    shown = spec.options | {path: own[path] for path in sizes}
    return replace(spec, options=shown, ratio=None, budget=None, in_16_bits=True)


def _selects(press: "Press", path: str) -> bool:
    try:
        return part_at(press, path).query_selector is not None
    except (AttributeError, LookupError, ValueError):  # `check_spec` explains it
        return True


def _of_own_size(spec: PressSpec) -> PressSpec:
    """It runs once. The option tells it from the same press in a sweep without `byte_fraction`."""
    return replace(spec, options=spec.options | {"in_16_bits": True}, in_16_bits=True)


def _sized_by_itself(
    spec: PressSpec, paths: Sequence[str], cell: Cell, options: Options
) -> PressSpec:
    """Its default is written into its config, so that it is one cell with the axis or without."""
    leaves = flatten(spec.config)
    fractions = [parse_fraction(leaves[path]) for path in paths]
    if None in fractions:
        fractions = _own_fractions(spec)
    if len(set(fractions)) != 1 or (own := fractions[0]) is None:
        return spec
    for path in paths:
        _set_option(cell, path, own)
    return replace(
        spec,
        config=cell.resolved("press"),
        options=_without(spec.options, paths),
        ratio=spec.ratio or None if options.fractions else spec.ratio,
        byte_fraction=own,
        bits=None,  # rounding it further would only leave bytes unused
        in_16_bits=True,
    )


def _set_option(cell: Cell, path: str, value: Any) -> None:
    part, _, argument = f"press.{path}".rpartition(".")
    OmegaConf.select(cell.config, part)[argument] = value  # `update` follows no interpolation


def _own_fractions(spec: PressSpec) -> list[float | None]:
    """What the press made of None, or else its class's default."""
    press = build_press(spec)
    assert press is not None
    parts = (part for part in press.walk() if hasattr(part, "byte_fraction"))
    return [x.byte_fraction or getattr(type(x), "byte_fraction", None) for x in parts]
