"""One press outside a sweep, for the harness and the server: built as a sweep's is."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from kvcomp.errors import explain
from kvcomp.evaluation.launch import overrides
from kvcomp.evaluation.launch.compose import compose
from kvcomp.evaluation.launch.press_specs import press_spec
from kvcomp.evaluation.results.names import BASELINE, QUANTIZED
from kvcomp.evaluation.sweep.build import build_press, importing_from
from kvcomp.evaluation.sweep.options import ModelOptions, Options
from kvcomp.evaluation.sweep.spec import PressSpec
from kvcomp.integrations.kvpress.modules import stand_in_for_kvpress
from kvcomp.press.base import Press, check_repeatable

_FROM_FILE = "in_the_yaml_file"  # the name of a config that lies in no config folder
_SERVED_OPTIONS = (
    "model", "press", "ratio", "budget", "byte_fraction", "bits", "key_codec", "value_codec",
    "protect", "prefill_chunk_size", "seed", "stand_in_for_kvpress",
)  # fmt: skip


@dataclass(frozen=True)
class Served:
    """One model and one press, with the options that go with them."""

    model: ModelOptions
    press: Press | None  # inside the wrappers that `protect` and the codecs ask for
    spec: PressSpec  # as text, it names the press and its size
    prefill_chunk_size: int | None
    seed: int

    @property
    def bits(self) -> int | None:
        return self.spec.bits


def served(words: Sequence[str]) -> Served:
    """From a sweep's words, whose defaults are here `press=none protect=system`.

    No model is touched. Every fault is raised as a ValueError.
    """
    for word in overrides.command_line(words).overrides:
        _check_one_value(word)
        name = re.split("[./]", overrides.parse(word).key_or_group)[0]
        if name in {*Options.model_fields, "experiment", "hydra"} - {*_SERVED_OPTIONS}:
            raise ValueError(
                f"{name} is an option of a sweep, and means nothing to a server. Of a sweep's "
                f"options, it takes {', '.join(_SERVED_OPTIONS)}."
            )
    press, spec, options = _built(["press=none", "protect=system", *words], {})
    if spec.size_paths:
        raise ValueError(
            f"Only a sweep can size {spec.name} by byte_fraction. Give it a budget or a ratio."
        )
    for name in ("ratio", "budget", "byte_fraction", "bits", "key_codec", "value_codec"):
        if (value := getattr(options, name)) not in (None, getattr(spec, name)):
            own = f"{spec.name} has a size or a storage of its own"
            reason = own if spec.name not in (BASELINE, QUANTIZED) else "no press is named"
            raise ValueError(f"{name}={value} would have no effect, as {reason}.")
    if options.prefill_chunk_size is not None:
        check_repeatable(press, "prefill_chunk_size")
    return Served(options.model, press, spec, options.prefill_chunk_size, options.seed)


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
            return _built([_word("press", name), *words], {})[:2]
        if not (file := Path(name).expanduser().absolute()).is_file():
            raise ValueError(f"press names a YAML file, and there is no {file}.")
        with importing_from([str(file.parent)]):
            configs = {_FROM_FILE: OmegaConf.load(file)}
            press, spec, _ = _built([f"press={_FROM_FILE}", *words], configs)
        return press, replace(spec, name=file.stem)
    except Exception as error:
        raise ValueError(explain(error).replace(_FROM_FILE, name)) from error


def _built(
    words: list[str], press_configs: Mapping[str, Any]
) -> tuple[Press | None, PressSpec, Options]:
    grid = compose(words, press_configs)
    [cell] = grid.cells()
    options = cell.options()
    if options.stand_in_for_kvpress:
        stand_in_for_kvpress()
    with importing_from(grid.import_paths):
        spec = press_spec(cell, options)
        return build_press(spec), spec, options


def _word(key: str, value: Any) -> str:
    is_text = isinstance(value, str | os.PathLike)
    text = os.fspath(value) if is_text else json.dumps(value, ensure_ascii=False)
    word = overrides.quoted(f"{key}={text}")
    _check_one_value(word)
    return word


def _check_one_value(word: str) -> None:
    if overrides.parse(word).is_sweep_override():
        raise ValueError(f"{word} gives several values, and a run has one press.")
