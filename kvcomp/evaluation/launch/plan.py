"""`plan`: from a user's words to jobs, with all that can be checked before a model loads.

The cells that differ only in their press or its size are one job, as they can share a prefill.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from kvcomp.evaluation.benchmarks.base import Benchmark
from kvcomp.evaluation.launch import overrides
from kvcomp.evaluation.launch.compose import Cell, Grid, compose
from kvcomp.evaluation.launch.press_specs import BASELINE_SPEC, check_spec, press_spec
from kvcomp.evaluation.results import store
from kvcomp.evaluation.results.names import CODEC_OPTIONS
from kvcomp.evaluation.sweep.build import build_benchmark, importing_from
from kvcomp.evaluation.sweep.options import Options, Setting
from kvcomp.evaluation.sweep.samples import read_tools, wanted_arguments
from kvcomp.evaluation.sweep.scoring import Scorer
from kvcomp.evaluation.sweep.spec import NO_OBJECTS, Job, PressSpec, SweepObjects
from kvcomp.integrations.kvpress.modules import is_standing_in, stand_in_for_kvpress

log = logging.getLogger(__name__)

# The options under `model` that say how to load one, as they are when not set.
_LOADING_OPTIONS: dict[str, Any] = {
    "revision": None,
    "device": "auto",
    "dtype": "auto",
    "chat_template": None,
    "response_template": None,
    "kwargs": {},
}


@dataclass(frozen=True)
class Plan:
    """A job for each setting and shard. Those with one model are neighbours, to share a load."""

    jobs: list[Job]
    config: DictConfig  # whose `hydra` says where the jobs run


@dataclass
class _Cells:
    """Those of one setting."""

    setting: Setting
    presses: list[PressSpec] = field(default_factory=lambda: [BASELINE_SPEC])
    timed_batch_sizes: list[int] = field(default_factory=list)

    def add(self, press: PressSpec, options: Options) -> None:
        if press not in self.presses:
            self.presses.append(press)
        size = options.batch_size
        if options.cost and size and size not in self.timed_batch_sizes:
            self.timed_batch_sizes.append(size)
            # The largest that is timed also caps the batch that answers.
            self.setting = _with_batch_size(self.setting, max(self.timed_batch_sizes))


def plan(
    words: Sequence[str],
    objects: SweepObjects = NO_OBJECTS,
    press_configs: Mapping[str, Any] | None = None,
    codec_configs: Mapping[str, Any] | None = None,
) -> Plan:
    """Nothing is written, and no model is touched. Bad input raises a ValueError."""
    grid = compose(words, press_configs, codec_configs)
    out = Path(grid.out).expanduser().absolute()
    store.check_folder(out)
    with importing_from(grid.import_paths):
        settings = _by_setting(grid, objects)
        _check_presses(settings)  # last, as it imports torch
    grid.root.out = overrides.escaped(str(out))
    logs = Path(grid.root.hydra.sweep.dir).absolute()
    shards = [(cells, shard) for cells in settings for shard in range(cells.setting.shards)]
    jobs = [
        Job(
            out=str(out),
            setting=cells.setting,
            presses=cells.presses,
            timed_batch_sizes=cells.timed_batch_sizes,
            shard=shard,
            log_file=str(logs / str(number) / "kvcomp.log"),
            import_paths=grid.import_paths,
            stands_in_for_kvpress=is_standing_in(),
        )
        for number, (cells, shard) in enumerate(shards)
    ]
    return Plan(jobs, grid.root)


def _by_setting(grid: Grid, objects: SweepObjects) -> list[_Cells]:
    """A benchmark is checked at its first cell, so a missing file does not wait for the rest."""
    found: dict[str, _Cells] = {}
    in_turns: dict[str, bool] = {}  # what each benchmark that has been checked says
    unreached = []
    for cell in grid.cells():
        _name_objects(cell.config, objects)
        options = cell.options()
        if str(options.out) != grid.out:
            raise ValueError(
                "A sweep writes to one folder, so `out` cannot vary. Its cells are told apart."
            )
        if objects.model is not None:
            _refuse_loading_options(options)
        if options.stand_in_for_kvpress:  # before any press's file is imported
            stand_in_for_kvpress()
        setting = options.setting
        if (reads := repr([setting.benchmark, setting.metric, setting.tools])) not in in_turns:
            in_turns[reads] = _checked_benchmark(setting, objects).turn_by_turn
        if setting.turn_by_turn is None:
            setting = setting.model_copy(update={"turn_by_turn": in_turns[reads]})
        if setting.turn_by_turn:
            _check_suits_turns(options)
        if setting.cost:  # one job times all the batch sizes
            setting = _with_batch_size(setting, None)
        press = press_spec(cell, options)
        found.setdefault(repr(setting), _Cells(setting)).add(press, options)
        unreached += [(axis, press.name) for axis in _unreached_axes(cell, options, press)]
    for axis in dict(unreached):
        names = dict.fromkeys(name for other, name in unreached if other == axis)
        own = "its own way to store entries" if axis in CODEC_OPTIONS else "a size of its own"
        log.warning(f"`{axis}` does not reach {', '.join(names)}: each has {own}.")
    models = [cells.setting.model for cells in found.values()]
    return sorted(found.values(), key=lambda cells: models.index(cells.setting.model))


def _check_presses(settings: Sequence[_Cells]) -> None:
    checked = set()
    for cells in settings:
        how = bool(cells.setting.diagnostics), bool(cells.setting.turn_by_turn)
        for spec in cells.presses:
            if (key := str([spec.config, spec.in_16_bits, spec.size_paths, how])) not in checked:
                check_spec(spec, *how)
                checked.add(key)


def _name_objects(config: DictConfig, objects: SweepObjects) -> None:
    """Results record the config, so it says what was run in the place of its defaults."""
    if objects.model is not None:
        config.model.name = overrides.escaped(objects.model.name)
    if objects.benchmark is not None:
        kind = type(objects.benchmark)
        config.benchmark = {"_target_": f"{kind.__module__}.{kind.__name__}"}
    if objects.data is not None:
        if "columns" not in config.benchmark:
            raise ValueError(
                "data= is read by benchmark=file or benchmark=perplexity; got "
                f"benchmark={config.hydra.runtime.choices.benchmark}."
            )
        config.benchmark.path = "in-memory"


def _refuse_loading_options(options: Options) -> None:
    for key, unset in _LOADING_OPTIONS.items():
        if (value := getattr(options.model, key)) != unset:
            raise ValueError(
                f"model.{key}={value!s:.60} says how to load a model, and one was given that is "
                "loaded already."
            )


def _checked_benchmark(setting: Setting, objects: SweepObjects) -> Benchmark:
    benchmark = build_benchmark(setting.benchmark, objects)
    wanted_arguments(benchmark)
    Scorer(benchmark, setting, objects.metric)
    read_tools(setting)
    benchmark.check()
    return benchmark


def _check_suits_turns(options: Options) -> None:
    reasons = {
        "byte_fraction": "is a share of a context that does not grow. Give a budget or a ratio",
        "read_fraction": "is a share of a context that does not grow. Give a budget or a ratio",
        "query_aware": "shows a press the question, which in use comes later. Leave it out",
        "cost": "times one prefill of a whole context. Leave it out",
    }
    for name, reason in reasons.items():
        if getattr(options, name):
            raise ValueError(
                f"This sweep compresses conversations turn by turn, and {name} {reason}, or set "
                "turn_by_turn=false."
            )


def _unreached_axes(cell: Cell, options: Options, press: PressSpec) -> list[str]:
    """The sizes and codecs that the command asks for, and that this press does not take."""
    asked: dict[str, Any] = {"bits": options.bits}
    asked |= {side: name for side in CODEC_OPTIONS if (name := getattr(options, side))}
    if press.config and options.fractions:
        asked |= options.fractions
    elif press.config and options.budget is None and "ratio" in cell.given_keys:
        asked["ratio"] = cell.config.ratio
    return [axis for axis, value in asked.items() if getattr(press, axis) != value]


def _with_batch_size(setting: Setting, size: int | None) -> Setting:
    return setting.model_copy(update={"batch_size": size})
