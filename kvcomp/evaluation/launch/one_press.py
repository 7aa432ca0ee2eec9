"""One press outside a sweep: built from its config as a sweep builds it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.types import RunMode
from omegaconf import OmegaConf

from kvcomp.evaluation.launch import overrides
from kvcomp.evaluation.launch.plan import plan_jobs
from kvcomp.evaluation.sweep.build import build_press, importing_from
from kvcomp.evaluation.sweep.errors import SweepError, explain
from kvcomp.evaluation.sweep.spec import PressSpec
from kvcomp.press.base import Press

_FROM_FILE = "in_the_yaml_file"  # the name of a config that lies in no config folder


def configured_press(
    name: str, options: Mapping[str, Any], config_dir: str | os.PathLike[str] | None = None
) -> tuple[Press | None, PressSpec]:
    """As `kvcomp --config-dir CONFIG_DIR press=NAME KEY=VALUE ...` would build it.

    The name may also be the path of a YAML file. Every fault is raised as a ValueError.
    """
    try:
        if not name.endswith((".yaml", ".yml")):
            return _built(name, options, config_dir)
        file = Path(name).expanduser().absolute()
        with _stored(file), importing_from([str(file.parent)]):
            press, spec = _built(_FROM_FILE, options, config_dir)
        return press, replace(spec, name=file.stem)
    except Exception as error:
        raise ValueError(explain(error).replace(_FROM_FILE, name)) from error


def _built(
    name: str, options: Mapping[str, Any], config_dir: str | os.PathLike[str] | None
) -> tuple[Press | None, PressSpec]:
    loader = _loader(config_dir)
    master = loader.load_configuration("config", [], RunMode.MULTIRUN)
    words = [_word(key, value) for key, value in {"press": name, **options}.items()]
    for word in words:
        if overrides.parse(word, loader).is_sweep_override():
            raise SweepError(f"{word} gives several values, and a run has one press.")
    [job] = plan_jobs(loader, master, words, Path(), check_benchmark=lambda job: None)
    spec = job.presses[-1]  # the first is the baseline
    with importing_from(job.import_paths):
        return build_press(spec), spec


def _loader(config_dir: str | os.PathLike[str] | None) -> ConfigLoaderImpl:
    """Apart from Hydra's global one, which the caller's own application may be using."""
    search_path = create_config_search_path("pkg://kvcomp.configs")
    if config_dir is not None:
        if not (folder := Path(config_dir).expanduser().absolute()).is_dir():
            raise SweepError(f"config_dir must be a folder; got {os.fspath(config_dir)!r}.")
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)


def _word(key: str, value: Any) -> str:
    is_text = isinstance(value, str | os.PathLike)
    text = os.fspath(value) if is_text else json.dumps(value, ensure_ascii=False)
    return overrides.quoted(f"{key}={text}")


@contextmanager
def _stored(file: Path) -> Iterator[None]:
    if not file.is_file():
        raise SweepError(f"press names a YAML file, and there is no {file}.")
    store = ConfigStore.instance()
    store.store(_FROM_FILE, OmegaConf.load(file), group="press")
    try:
        yield
    finally:
        del store.repo["press"][f"{_FROM_FILE}.yaml"]
