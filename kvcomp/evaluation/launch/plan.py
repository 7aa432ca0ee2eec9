"""From a command line to jobs: compose every cell, then group those that can share a prefill."""

import copy
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue

from kvcomp.evaluation.launch import grid, overrides
from kvcomp.evaluation.launch.sizes import follow_axis, of_own_size, with_byte_fraction
from kvcomp.evaluation.results.names import BASELINE, QUANTIZED, flatten
from kvcomp.evaluation.sweep import options as validation
from kvcomp.evaluation.sweep.build import importing_from
from kvcomp.evaluation.sweep.errors import (
    SweepError,
    explain,
    keys_beside,
    refused_key,
    unknown_option,
)
from kvcomp.evaluation.sweep.spec import Job, PressSpec, Setting
from kvcomp.evaluation.sweep.unread_options import check_all_read, users_own_options
from kvcomp.integrations.kvpress.modules import is_standing_in, stand_in_for_kvpress

log = logging.getLogger(__name__)

DEFAULT_RATIO = 0.5

_BASELINE = PressSpec(BASELINE, {}, {}, 0.0, None)
# Unlikely values, to find the options of a press that follow these keys.
_PROBES = {"ratio": 0.1234567, "budget": 7654321, "seed": 1234567}
_ARGUMENTS = {"ratio": "compression_ratio", "budget": "budget"}
_SIZES = (*_ARGUMENTS, "byte_fraction", "bits")


def plan_jobs(
    loader: ConfigLoader,
    master: DictConfig,
    words: Sequence[str],
    out: Path,
    check_benchmark: Callable[[Job], None],
) -> list[Job]:
    """A job for each setting and shard. Those with one model are neighbours, to share a load.

    Each benchmark is checked at its first cell, so that a missing file does not wait for the rest.
    """
    paths = [os.getcwd(), *(x.path for x in loader.get_sources() if x.scheme() == "file")]
    jobs: list[Job] = []
    # The names of the presses that do not follow each axis, in order.
    own_size: dict[str, dict[str, None]] = {"ratio": {}, "byte_fraction": {}, "bits": {}}
    for config, used in _cells(loader, master, words):
        if config.out != master.out:
            raise SweepError(
                "A sweep writes to one folder, so `out` cannot vary. Its cells are told apart."
            )
        _stand_in_if_asked(config)
        values = {x.name: _plain(config, x.name) for x in fields(Setting)}
        values.update(dict.fromkeys(users_own_options(config)))
        setting = Setting(**values)
        validation.check_setting(setting)
        batch_size = setting.batch_size
        if setting.cost:  # one job times all the batch sizes
            setting = replace(setting, batch_size=None)
        job = next((job for job in jobs if job.setting == setting), None)
        if job is None:
            job = Job(str(out), setting, [_BASELINE], used, paths)
            if all(_what_is_read(x.setting) != _what_is_read(setting) for x in jobs):
                check_benchmark(job)
            jobs.append(job)
        if setting.cost and batch_size and batch_size not in job.timed_batch_sizes:
            job.timed_batch_sizes.append(batch_size)
        with importing_from(paths):
            for axis in ("budget", "byte_fraction"):
                if config[axis] is not None:
                    follow_axis(axis, config.get("press"), [_key(word) for word in used])
            press = _press(config, used)
        if press not in job.presses:
            job.presses.append(press)
        axis = "ratio" if config.byte_fraction is None else "byte_fraction"
        if press.config and config.budget is None and getattr(press, axis) != config[axis]:
            own_size[axis][press.name] = None
        if press.bits != config.bits:
            own_size["bits"][press.name] = None
    for axis, names in own_size.items():
        if names and (axis != "ratio" or axis in map(_key, words)):
            log.warning(f"`{axis}` does not reach {', '.join(names)}: each has a size of its own.")
    models = [job.setting.model for job in jobs]
    jobs.sort(key=lambda job: models.index(job.setting.model))
    jobs = list(map(_within_largest_batch, jobs))
    jobs = [replace(job, stands_in_for_kvpress=is_standing_in()) for job in jobs]
    return [replace(job, shard=shard) for job in jobs for shard in range(job.setting.shards)]


def _stand_in_if_asked(config: DictConfig) -> None:
    """Before any press's file is imported. A copy of an earlier root config lacks the key."""
    asked = config.get("stand_in_for_kvpress", False)
    validation.OPTION_CHECKS["stand_in_for_kvpress"](asked)
    if asked:
        stand_in_for_kvpress()


def _what_is_read(setting: Setting) -> tuple[Any, ...]:
    """The files and modules that a job would fail on."""
    return setting.benchmark, setting.metric, setting.tools


def _within_largest_batch(job: Job) -> Job:
    """Of the batch sizes that are timed, the largest also caps the batch that answers."""
    if not job.timed_batch_sizes:
        return job
    return replace(job, setting=replace(job.setting, batch_size=max(job.timed_batch_sizes)))


def _cells(
    loader: ConfigLoader, master: DictConfig, words: Sequence[str]
) -> Iterator[tuple[DictConfig, list[str]]]:
    """Each cell's config, and the overrides that it took.

    An option applies to the swept presses or benchmarks that have it, and one of them must.
    Composing is slow, so it is done once for all sizes and bit widths.
    """
    sizes: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for cell in grid.expand(words, loader):
        size = [word for word in cell if word.partition("=")[0] in _SIZES]
        sizes[tuple(word for word in cell if word not in size)].append(size)
    refused: dict[str, set[str]] = defaultdict(set)
    composed = [_compose(loader, master, list(rest), refused) for rest in sizes]
    taken = {_key(word) for _, used in composed for word in used}
    for key in refused.keys() - taken:
        raise SweepError(unknown_option(key, refused[key]))
    check_all_read([master, *(config for config, _ in composed)])
    for key in refused:
        group = key.partition(".")[0]
        without = [config for config, used in composed if key not in map(_key, used)]
        names = dict.fromkeys(str(x.hydra.runtime.choices.get(group)) for x in without)
        log.warning(f"{key} is no option of {', '.join(names)}, and is set only for the others.")
    for (config, used), variants in zip(composed, sizes.values(), strict=True):
        for size in variants:
            values = {_key(word): overrides.parse(word).value() for word in size}
            yield _sized(config, values), used


def _compose(
    loader: ConfigLoader, master: DictConfig, words: list[str], refused: dict[str, set[str]]
) -> tuple[DictConfig, list[str]]:
    """The config, without the options that it lacks. `refused` gains those, and the valid ones."""
    while True:
        try:
            config = loader.load_sweep_config(master, words)
        except ConfigCompositionException as error:
            valid, key = keys_beside(error), refused_key(error)
            lacking = [word for word in words if f"{_key(word)}.".startswith(f"{key}.")]
            if valid is None or not lacking:
                raise
            for word in lacking:
                refused[_key(word)].update(valid)
                words.remove(word)
        else:
            OmegaConf.set_struct(config, False)
            config.hydra = {"runtime": {"choices": config.hydra.runtime.choices}}  # quick to copy
            return config, words


def _sized(config: DictConfig, values: dict[str, Any]) -> DictConfig:
    config = copy.deepcopy(config)
    config.update(values)
    byte_fraction = config.get("byte_fraction")  # a copy of an earlier root config lacks the key
    validation.check_size(config.ratio, config.budget, config.bits, byte_fraction)
    config.byte_fraction = validation.parse_byte_fraction(byte_fraction)
    if config.ratio is None:
        config.ratio = DEFAULT_RATIO if config.budget is None and byte_fraction is None else 0.0
    config.ratio = float(config.ratio)
    return config


def _press(config: DictConfig, used: Sequence[str]) -> PressSpec:
    name = config.hydra.runtime.choices.get("press") or BASELINE
    try:
        resolved = _plain(config, "press")
    except MissingMandatoryValue as error:
        raise SweepError(f"In the press {name}, {explain(error)}") from None
    if not resolved and not config.bits:
        return _BASELINE
    if not resolved:
        quantized = replace(_BASELINE, name=QUANTIZED, bits=config.bits)
        return quantized if config.byte_fraction is None else of_own_size(quantized)
    if not isinstance(resolved, dict) or "_target_" not in resolved:
        raise SweepError(f"The press {name} has no _target_, the import path of its class.")
    if name in (BASELINE, QUANTIZED) or "press._target_" in map(_key, used):
        name = str(resolved["_target_"]).rpartition(".")[2]
    leaves = flatten(resolved)
    options = dict(leaves)
    sizes = dict.fromkeys(_ARGUMENTS)
    following = {"byte_fraction": [x for x in leaves if x.rpartition(".")[2] == "byte_fraction"]}
    for key, probe in _PROBES.items():
        probed = flatten(_press_with(config, key, probe))
        bound = following[key] = [leaf for leaf in leaves if probed.get(leaf) != leaves[leaf]]
        named = [leaf for leaf in leaves if leaf.rpartition(".")[2] == _ARGUMENTS.get(key)]
        if bound:
            sizes[key] = config[key]
        elif len(named) == 1 and isinstance(leaves[named[0]], int | float):
            bound, sizes[key] = named, leaves[named[0]]  # set directly: press.budget=64
        options = {leaf: value for leaf, value in options.items() if leaf not in bound}
    if config.budget is not None and sizes["budget"] is None and sizes["ratio"] == 0:
        raise SweepError(f"The press {name} takes a ratio, and no budget.")
    if config.budget is not None and sizes["budget"] != config.budget:
        log.warning(f"budget={config.budget} does not reach {name}, which has a size of its own.")
    ratio = None if sizes["budget"] and not sizes["ratio"] else sizes["ratio"]
    spec = PressSpec(name, resolved, options, ratio, sizes["budget"], config.bits)
    return with_byte_fraction(spec, config.byte_fraction, following)


def _press_with(config: DictConfig, key: str, value: Any) -> Any:
    """The press, were `key` this value. The config is put back, as a copy would be slow."""
    before, config[key] = config[key], value
    try:
        return _plain(config, "press")
    finally:
        config[key] = before


def _plain(config: DictConfig, key: str) -> Any:
    value = config.get(key)
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return value


def _key(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")
