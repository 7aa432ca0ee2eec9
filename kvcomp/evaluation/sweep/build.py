"""Building the benchmarks and presses that configs name, and setting the size of a built press."""

import copy
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import hydra
from hydra.errors import InstantiationException

import kvcomp
from kvcomp.errors import explain, unknown
from kvcomp.evaluation.benchmarks.base import Benchmark
from kvcomp.evaluation.sweep.spec import PressSpec, SweepObjects

if TYPE_CHECKING:  # it imports torch, for which bad input should not wait
    from kvcomp.press.base import Press

_MARGIN = 1e-6  # of a token, so that a press which rounds down still comes to the budget


@contextmanager
def importing_from(paths: Sequence[str]) -> Iterator[None]:
    """Within the block, a `_target_` can name a module in the working folder or a config folder."""
    added = [path for path in dict.fromkeys(paths) if path not in sys.path]
    sys.path.extend(added)
    try:
        yield
    finally:
        sys.path[:] = [path for path in sys.path if path not in added]


def build_benchmark(config: dict[str, Any], objects: SweepObjects) -> Benchmark:
    """Its `_target_` is a class, a function that returns a benchmark, or a benchmark itself."""
    if objects.benchmark is not None:
        return objects.benchmark
    if "_target_" not in config:
        raise ValueError("The benchmark has no _target_, the import path of its class.")
    named = imported("benchmark", config["_target_"])
    if isinstance(named, Benchmark):
        if options := sorted(config.keys() - {"_target_"}):
            raise ValueError(f"{config['_target_']} is built already, and takes no {options[0]}.")
        return named
    if objects.data is None:
        benchmark = _instantiate(config)
    else:
        benchmark = _instantiate(config | {"_partial_": True})(path=objects.data)
    if not isinstance(benchmark, Benchmark):
        raise ValueError(f"The benchmark's _target_ must build a Benchmark; got {benchmark!r}.")
    return benchmark


def imported(option: str, path: str) -> Any:
    try:
        return hydra.utils.get_object(path)
    except (ImportError, ValueError) as error:
        cause = explain(error.__cause__ or error)
        raise ValueError(f"The {option} {path} cannot be imported. {cause}") from error


def build_press(spec: PressSpec) -> "Press | None":
    if not spec.config:
        return None
    try:
        for target, node in targets(spec.config):
            _check_arguments(target, node)
        press = _instantiate(spec.config)
    except Exception as error:
        cause = explain(error) + _if_kvpress_is_missing(error)
        raise ValueError(f"The press {spec.name} cannot be built. {cause}") from error
    if not isinstance(press, kvcomp.Press):
        raise ValueError(f"The press {spec.name} must build a kvcomp.Press; got {press!r}.")
    return press


def _if_kvpress_is_missing(error: BaseException | None) -> str:
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name == "kvpress":
            return "\nFor a press that was written for kvpress, add stand_in_for_kvpress=true."
        error = error.__cause__
    return ""


def targets(config: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each class or function that a config names, with its part of the config."""
    if isinstance(config, dict):
        if "_target_" in config:
            yield hydra.utils.get_object(config["_target_"]), config
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from targets(item)


def _instantiate(config: dict[str, Any]) -> Any:
    """The config is resolved, so any `${` that is left in it is text."""

    def as_text(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(as_text, value))
        if isinstance(value, str) and "${" in value:  # Hydra resolves twice, so no escape lasts
            return {"_target_": "urllib.parse.unquote", "_args_": [quote(value)]}
        return value

    try:
        return hydra.utils.instantiate(as_text(config), _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or ValueError(str(error))
    raise cause  # the constructor's own error, which says more than Hydra's


def _check_arguments(target: Any, node: dict[str, Any]) -> None:
    try:
        parameters = inspect.signature(target).parameters
    except ValueError:  # a built-in
        return
    if all(item.kind != item.VAR_KEYWORD for item in parameters.values()):
        for key in node:
            if key not in parameters and not key.startswith("_"):
                raise ValueError(unknown(f"{target.__name__} option", key, parameters))


@dataclass(frozen=True)
class FoundSize:
    """One size for one context, in both of the forms that a press may take."""

    budget: int
    ratio: float

    @classmethod
    def of(cls, budget: int, tokens: int) -> "FoundSize":
        return cls(budget, max(0.0, 1 - (budget + _MARGIN) / tokens))


def resized(press: "Press", paths: Sequence[str], size: FoundSize) -> "Press":
    """A copy with the size set at each of a spec's `size_paths`. All else stays shared."""
    for path in paths:
        press = _with_size(press, path.split("."), size)
    return press


def part_at(press: "Press", path: str) -> Any:
    """The press that has the option at this path."""
    holder: Any = press
    for name in path.split(".")[:-1]:
        if isinstance(holder, dict | list | tuple):
            holder = holder[name] if isinstance(holder, dict) else holder[int(name)]
        else:
            holder = getattr(holder, name)
    return holder


def _with_size(holder: Any, path: list[str], size: FoundSize) -> Any:
    name, *rest = path
    if not rest and name == "byte_fraction":  # the bytes of so many entries in 16 bits
        twin = copy.copy(holder)
        twin.byte_fraction = 1 - size.ratio
        return twin
    if not rest:
        return holder.resized(**{name: size.budget if name == "budget" else size.ratio})
    if isinstance(holder, dict):
        return holder | {name: _with_size(holder[name], rest, size)}
    if isinstance(holder, list | tuple):
        items = list(holder)
        items[int(name)] = _with_size(items[int(name)], rest, size)
        return type(holder)(items)
    twin = copy.copy(holder)
    setattr(twin, name, _with_size(getattr(holder, name), rest, size))
    return twin
