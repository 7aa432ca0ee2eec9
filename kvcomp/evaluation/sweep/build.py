"""Building the presses and benchmarks that configs name."""

import copy
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import hydra

import kvcomp
from kvcomp.evaluation.benchmarks.base import Benchmark
from kvcomp.evaluation.sweep.errors import SweepError, explain, unknown
from kvcomp.evaluation.sweep.given import DATA_PATH, given
from kvcomp.evaluation.sweep.spec import PressSpec
from kvcomp.press.base import Press


@contextmanager
def importing_from(paths: Sequence[str]) -> Iterator[None]:
    """Within the block, a `_target_` can name a module in the working folder or a config folder."""
    added = [path for path in dict.fromkeys(paths) if path not in sys.path]
    sys.path.extend(added)
    try:
        yield
    finally:
        sys.path[:] = [path for path in sys.path if path not in added]


def build_benchmark(config: dict[str, Any]) -> Benchmark:
    """Its `_target_` is a class, a function that returns a benchmark, or a benchmark itself."""
    if (benchmark := given().benchmark) is not None:
        return benchmark
    named = _benchmark_target(config)
    if isinstance(named, Benchmark):
        if options := sorted(config.keys() - {"_target_"}):
            raise SweepError(f"{config['_target_']} is built already, and takes no {options[0]}.")
        return named
    if given().data is not None and config.get("path") == DATA_PATH:
        others = {key: value for key, value in config.items() if key != "path"}
        benchmark = _instantiate(others | {"_partial_": True})(path=given().data)
    else:
        benchmark = _instantiate(config)
    if not isinstance(benchmark, Benchmark):
        raise SweepError(f"The benchmark's _target_ must build a Benchmark; got {benchmark!r}.")
    return benchmark


def _benchmark_target(config: dict[str, Any]) -> Any:
    if "_target_" not in config:
        raise SweepError("The benchmark has no _target_, the import path of its class.")
    return imported("benchmark", config["_target_"])


def imported(option: str, path: str) -> Any:
    try:
        return hydra.utils.get_object(path)
    except (ImportError, ValueError) as error:
        cause = explain(error.__cause__ or error)
        raise SweepError(f"The {option} {path} cannot be imported. {cause}") from error


def build_press(spec: PressSpec) -> "Press | None":
    if not spec.config:
        return None
    try:
        for target, node in targets(spec.config):
            _check_arguments(target, node)
        press = _instantiate(spec.config)
    except Exception as error:
        cause = explain(error) + _if_kvpress_is_missing(error)
        raise SweepError(f"The press {spec.name} cannot be built. {cause}") from error
    if not isinstance(press, kvcomp.Press):
        raise SweepError(f"The press {spec.name} must build a kvcomp.Press; got {press!r}.")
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

    return hydra.utils.instantiate(as_text(config), _convert_="all")


def _check_arguments(target: Any, node: dict[str, Any]) -> None:
    try:
        parameters = inspect.signature(target).parameters
    except ValueError:  # a built-in
        return
    if all(item.kind != item.VAR_KEYWORD for item in parameters.values()):
        for key in node:
            if key not in parameters and not key.startswith("_"):
                raise SweepError(unknown(f"{target.__name__} option", key, parameters))


# ---- Setting the size of a press that is built, wherever its config follows `budget` or `ratio`.

_MARGIN = 1e-6  # of a token, so that a press which rounds down still comes to the budget


@dataclass(frozen=True)
class FoundSize:
    """One size for one context, in both of the forms that a press may take."""

    budget: int
    ratio: float

    @classmethod
    def of(cls, budget: int, tokens: int) -> "FoundSize":
        return cls(budget, max(0.0, 1 - (budget + _MARGIN) / tokens))


def resized(press: Press, options: Sequence[str], size: FoundSize) -> Press:
    """A copy with these options set, such as `presses.0.budget`. All else stays shared."""
    for option in options:
        press = _with_size(press, option.split("."), size)
    return press


def _with_size(holder: Any, path: list[str], size: FoundSize) -> Any:
    name, *rest = path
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
