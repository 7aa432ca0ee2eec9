"""Press objects as Hydra configs, so that a sweep can name those of a notebook."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore

from kvcomp.evaluation.results.names import QUANTIZED
from kvcomp.keys import of_object
from kvcomp.press.base import Press, check_is_press

_SIZES = ("compression_ratio", "budget")
_RATIO, _BUDGET = 0.1234567, 7654321  # unlikely values, to find where a press holds its size


@contextmanager
def registered(presses: Mapping[str, Press]) -> Iterator[None]:
    configs = {}
    for name, press in presses.items():
        _check_name(name)
        check_is_press(press)
        configs[name] = _swept_config(press, name)
    store = ConfigStore.instance()
    for name, config in configs.items():
        store.store(name, config, group="press")
    try:
        yield
    finally:
        for name in configs:
            del store.repo["press"][f"{name}.yaml"]


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"A press's name must be letters, digits and underscores; got {name!r}.")
    if name == QUANTIZED or (files("kvcomp.configs") / "press" / f"{name}.yaml").is_file():
        raise ValueError(f"kvcomp has a press named {name!r} already. Choose another name.")


def _swept_config(press: Press, name: str) -> dict[str, Any]:
    """If the press could have a size and has none, it follows the sweep's."""
    config = _press_config(press, name)
    if any(getattr(press, size, None) for size in _SIZES):
        return config
    for size, probe, key in zip(_SIZES, (_RATIO, _BUDGET), ("ratio", "budget"), strict=True):
        try:
            resized = press.resized(**{size: probe})  # type: ignore[arg-type]
        except (TypeError, ValueError):  # it takes no such size
            continue
        _bind(config, _press_config(resized, name), probe, f"${{{key}}}")
    return config


def _bind(config: Any, probed: Any, probe: float, interpolation: str) -> None:
    """Put the interpolation wherever the probed config holds the probe."""
    for key, value in probed.items() if isinstance(probed, dict) else enumerate(probed):
        if value == probe:
            config[key] = interpolation
        elif isinstance(value, dict | list):
            _bind(config[key], value, probe, interpolation)


def _config(value: Any, place: str) -> Any:
    if isinstance(value, Press):
        return _press_config(value, place)
    if isinstance(value, list | tuple):
        return [_config(item, place) for item in value]
    if isinstance(value, dict):
        return {key: _config(item, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, str | os.PathLike):
        if "${" in os.fspath(value):
            raise ValueError(f"{place} holds '${{', which Hydra would read as an interpolation.")
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float):
        return value
    raise TypeError(
        f"{place} is a {type(value).__name__}. A sweep stores a press's arguments, so they must be "
        "numbers, text, paths, presses, or lists and dicts of those."
    )


def _press_config(press: Press, place: str) -> dict[str, Any]:
    kind, arguments = type(press), {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if not hasattr(press, name) or parameter.kind == parameter.VAR_KEYWORD:
            raise TypeError(
                f"A sweep builds {kind.__name__} anew, and cannot tell its argument {name!r}. "
                "Make the class a dataclass."
            )
        value = getattr(press, name)
        if name not in _SIZES or value or parameter.default:  # or the cell would be named for it
            arguments[name] = value
    config = {name: _config(value, f"{place}.{name}") for name, value in arguments.items()}
    target, rebuilt = _target(kind), vars(kind(**arguments))
    for name, value in vars(press).items():
        twin = rebuilt.get(name, ...)
        if twin is not value and of_object(twin) != of_object(value):
            raise TypeError(
                f"A sweep builds {kind.__name__} anew from its arguments, which would not give "
                f"back its attribute {name!r}. Make that an argument, or load it from a path."
            )
    return {"_target_": target, **config}


def _target(kind: type) -> str:
    target = f"{kind.__module__}.{kind.__qualname__}"
    if "<locals>" in target:
        raise TypeError(f"Define {kind.__name__} at the top level, where a sweep can find it.")
    if hydra.utils.get_object(target) is not kind:
        raise TypeError(f"{kind.__name__} has been defined again. Build the press again too.")
    return target
