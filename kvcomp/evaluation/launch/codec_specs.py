"""A cell's `key_codec` and `value_codec`: from names to configs, and to the press that gets them.

A press that has such an argument is given the codec. Any other is put inside a `CodedPress`. So a
job knows nothing of codecs: they are a part of the press's config.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from omegaconf import OmegaConf

from kvcomp.errors import unknown
from kvcomp.evaluation.launch.compose import Cell
from kvcomp.evaluation.results.names import CODEC_OPTIONS, flatten
from kvcomp.evaluation.sweep.build import build_press, imported
from kvcomp.evaluation.sweep.options import Options
from kvcomp.evaluation.sweep.spec import PressSpec

BUILT_IN: dict[str, dict[str, Any]] = {"half": {"_target_": "kvcomp.HalfCodec"}} | {
    f"{kind.lower()}{bits}": {"_target_": f"kvcomp.{kind}Codec", "bits": bits}
    for kind in ("MinMax", "Rotated")
    for bits in range(2, 9)
}


@dataclass(frozen=True)
class _Codec:
    name: str
    config: dict[str, Any]

    def options(self, place: str) -> dict[str, Any]:
        """A user's codec may keep its name when its settings change."""
        settings = {} if self.name in BUILT_IN else flatten(self.config, f"{place}.")
        return {place: self.name} | settings


@dataclass
class CellCodecs:
    """`around` has the codecs of a `CodedPress`, and `inside` the press's own, by their paths."""

    around: dict[str, _Codec] = field(default_factory=dict)
    inside: dict[str, _Codec | None] = field(default_factory=dict)
    sides: dict[str, str] = field(default_factory=dict)  # of those paths
    is_fixed: bool = False  # whether the press's config names a codec of `around`

    @classmethod
    def take(cls, cell: Cell, options: Options, paths: Mapping[str, Sequence[str]]) -> "CellCodecs":
        """Leave the press's config ready to be built. `paths` has its places for each side."""
        asked = {side: _codec(cell, getattr(options, side)) for side in CODEC_OPTIONS}
        found, press = cls({side: x for side, x in asked.items() if x}), cell.config.get("press")
        for side, path in ((side, path) for side, own in paths.items() for path in own):
            part, _, argument = f"press.{path}".rpartition(".")
            holder = OmegaConf.select(cell.config, part)
            codec = _codec(cell, holder[argument])
            if path == side and not _takes(press._target_, side):
                del press[side]
                if codec is not None and codec != asked[side]:
                    found.around[side], found.is_fixed = codec, True
            else:
                holder[argument] = codec and codec.config
                found.inside[path], found.sides[path] = codec, side
        return found

    def applied(self, spec: PressSpec) -> PressSpec:
        """`spec` is that of the press alone."""
        wraps = self.around and not (self.inside or _has_own_storage(spec))
        if self.is_fixed and not wraps:
            raise ValueError(
                f"The press {spec.name} has its own way to store entries, so it cannot take the "
                "codec that its config names."
            )
        if wraps:
            codecs, sides = self.around, {side: side for side in self.around}
            spec = spec.inside("kvcomp.CodedPress", **{x: codecs[x].config for x in codecs})
        else:
            codecs, sides = {path: x for path, x in self.inside.items() if x}, self.sides
        places = tuple(f"{path}." for path in self.inside)
        options = {key: x for key, x in spec.options.items() if not f"{key}.".startswith(places)}
        for path, codec in codecs.items():
            options |= codec.options(path)
            spec = replace(spec, bits=None, **{sides[path]: codec.name})  # type: ignore[arg-type]
        return replace(spec, options=options)


def _codec(cell: Cell, given: Any) -> _Codec | None:
    """From its name, or from a config that stands in the name's place."""
    if given is None:
        return None
    if OmegaConf.is_dict(given) and "_target_" in given:
        name = given._target_.rpartition(".")[2]
    else:
        known = BUILT_IN | cell.codec_configs
        if not isinstance(name := given, str) or name not in known:
            raise ValueError(unknown("codec", str(name), known))
        if name in BUILT_IN and name in cell.codec_configs:
            raise ValueError(f"kvcomp has a codec named {name!r} already. Choose another name.")
        given = known[name]
    cell.config.codec = given  # where its interpolations can be resolved
    config = cell.resolved("codec")
    del cell.config.codec
    if not isinstance(config, dict) or "_target_" not in config:
        raise ValueError(f"The codec {name} has no _target_, the import path of its class.")
    return _Codec(name, config)


def _takes(target: str, argument: str) -> bool:
    return argument in inspect.signature(imported("press", target)).parameters


def _has_own_storage(spec: PressSpec) -> bool:
    """Whether the press rounds by codecs of its own, or sizes itself by what it stores."""
    if (press := build_press(spec)) is None:
        return False
    sizes_itself = any(hasattr(part, "byte_fraction") for part in press.walk())
    return sizes_itself or press.having("answer_rounding") is not None
