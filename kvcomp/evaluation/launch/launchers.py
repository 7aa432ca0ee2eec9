"""Handing jobs to one of Hydra's launchers, which runs them in other processes or on a cluster.

Any launcher plug-in serves, so a new one needs only a config in `configs/hydra/launcher/`. If its
jobs share a machine's GPUs, `_workers` must also know how many of them run at once.
"""

import copy
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from kvcomp.errors import FailedWorkError, explain
from kvcomp.evaluation.sweep.spec import Job, Outcome


def is_asked_for(config: DictConfig) -> bool:
    """By naming a launcher, or by an option of Hydra's that only a launcher acts on."""
    hydra = config.hydra
    options = hydra.callbacks, hydra.job.env_set, hydra.job.chdir, hydra.verbose
    return leaves_this_process(config) or any(options)


def leaves_this_process(config: DictConfig) -> bool:
    return not config.hydra.launcher._target_.endswith(".BasicLauncher")


def launch(
    run_job: Callable[[Job], Outcome], jobs: Sequence[Job], config: DictConfig
) -> list[Outcome]:
    """Returns when all the jobs have ended. They reach the workers inside the task function."""
    workers = _workers(config.hydra.launcher, len(jobs))
    task = partial(_run_numbered, run_job, [replace(job, workers=workers) for job in jobs])
    singletons, level = Singleton._instances, logging.root.level
    try:
        with _new_workers(config.hydra.launcher):
            return [ended.return_value for ended in _run_tasks(task, len(jobs), config)]
    except Exception as error:  # such as a partition that Slurm lacks, or a worker that was killed
        raise FailedWorkError(f"The launcher stopped. {explain(error)}") from error
    finally:  # joblib with one worker runs here, and `hydra.verbose` sets the level
        Singleton._instances = singletons
        logging.root.setLevel(level)


@contextmanager
def _new_workers(launcher: DictConfig) -> Iterator[None]:
    """joblib keeps its workers for later calls, with their working folder, their imports and their
    GPUs. One that is left from an earlier call would read other files, or run a press's old code.
    """
    with ExitStack() as afterwards:
        if launcher._target_.endswith(".JoblibLauncher"):
            _end_joblib_workers()
            afterwards.callback(_end_joblib_workers)
        yield


def _end_joblib_workers() -> None:
    from joblib.externals.loky import get_reusable_executor

    get_reusable_executor(reuse=True).shutdown()


def _run_tasks(task: TaskFunction, count: int, config: DictConfig) -> Sequence[JobReturn]:
    loader: Any = _AlreadyComposed()
    callbacks = Callbacks(config)
    launcher = Plugins.instance().instantiate_launcher(
        HydraContext(loader, callbacks), task, config
    )
    callbacks.on_multirun_start(config=config, config_name=config.hydra.job.config_name)
    ended = launcher.launch([[] for _ in range(count)], initial_job_idx=0)
    callbacks.on_multirun_end(config=config, config_name=config.hydra.job.config_name)
    return ended


def _workers(launcher: DictConfig, jobs: int) -> int:
    """Only joblib's share a machine's GPUs. Slurm shows each job its own."""
    wanted = launcher.get("n_jobs", 1)
    return max(1, min(jobs, wanted if wanted > 0 else (os.cpu_count() or 1) + 1 + wanted))


def _run_numbered(run_job: Callable[[Job], Outcome], jobs: Sequence[Job], _: DictConfig) -> Outcome:
    return run_job(jobs[HydraConfig.get().job.num])


class _AlreadyComposed:
    """Stands for Hydra's loader on a worker, so that no config file is read there again."""

    def load_sweep_config(self, config: DictConfig, overrides: list[str]) -> DictConfig:
        return copy.deepcopy(config)
