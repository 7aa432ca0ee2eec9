"""One press outside a sweep, for lm-evaluation-harness: composed and built as a sweep's is."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from kvcomp.errors import explain
from kvcomp.evaluation.launch import overrides
from kvcomp.evaluation.launch.compose import compose
from kvcomp.evaluation.launch.press_specs import press_spec
from kvcomp.evaluation.sweep.build import build_press, importing_from
from kvcomp.evaluation.sweep.spec import PressSpec
from kvcomp.press.base import Press

_FROM_FILE = "in_the_yaml_file"  # the name of a config that lies in no config folder


def configured_press(
    name: str, options: Mapping[str, Any], config_dir: str | os.PathLike[str] | None = None
) -> tuple[Press | None, PressSpec]:
    """As `kvcomp --config-dir CONFIG_DIR press=NAME KEY=VALUE ...` would build it.

    The name may also be the path of a YAML file. Every fault is raised as a ValueError.
    """
    flags = [] if config_dir is None else [f"--config-dir={os.fspath(config_dir)}"]
    try:
        words = [*flags, *(_word(key, value) for key, value in options.items())]
        if not name.endswith((".yaml", ".yml")):
            return _built([_word("press", name), *words], {})
        if not (file := Path(name).expanduser().absolute()).is_file():
            raise ValueError(f"press names a YAML file, and there is no {file}.")
        with importing_from([str(file.parent)]):
            configs = {_FROM_FILE: OmegaConf.load(file)}
            press, spec = _built([f"press={_FROM_FILE}", *words], configs)
        return press, replace(spec, name=file.stem)
    except Exception as error:
        raise ValueError(explain(error).replace(_FROM_FILE, name)) from error


def _built(words: list[str], press_configs: Mapping[str, Any]) -> tuple[Press | None, PressSpec]:
    grid = compose(words, press_configs)
    [cell] = grid.cells()
    with importing_from(grid.import_paths):
        spec = press_spec(cell, cell.options())
        return build_press(spec), spec


def _word(key: str, value: Any) -> str:
    is_text = isinstance(value, str | os.PathLike)
    text = os.fspath(value) if is_text else json.dumps(value, ensure_ascii=False)
    word = overrides.quoted(f"{key}={text}")
    if overrides.parse(word).is_sweep_override():
        raise ValueError(f"{word} gives several values, and a run has one press.")
    return word
