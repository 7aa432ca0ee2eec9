"""A whole sweep: check it, hand its jobs to Hydra's launcher, and sum up."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig

from kvcomp.evaluation.launch.overrides import literal
from kvcomp.evaluation.launch.plan import plan_jobs
from kvcomp.evaluation.launch.sizes import check_press
from kvcomp.evaluation.results import store
from kvcomp.evaluation.sweep.build import build_benchmark, build_press, importing_from
from kvcomp.evaluation.sweep.errors import SweepError
from kvcomp.evaluation.sweep.given import given
from kvcomp.evaluation.sweep.samples import read_tools, wanted_arguments
from kvcomp.evaluation.sweep.scoring import Scorer
from kvcomp.evaluation.sweep.spec import Job, Outcome

log = logging.getLogger(__name__)


def launch_sweep(
    loader: ConfigLoader, launcher: Launcher, master: DictConfig, words: Sequence[str]
) -> None:
    out = Path(str(master.out)).expanduser().absolute()
    store.check_folder(out)
    if given().names and not master.hydra.launcher._target_.endswith(".BasicLauncher"):
        raise SweepError(
            f"The {given().names[0]} that run_sweep was given lives in this process, and a "
            "launcher runs its jobs in others. Save it, and name it by its path."
        )
    jobs = plan_jobs(loader, master, words, out, _check_benchmark)
    with importing_from(jobs[0].import_paths):
        _check_presses(jobs)
    workers = _workers(master.hydra.launcher, len(jobs))
    jobs = [replace(job, workers=workers) for job in jobs]
    from kvcomp.evaluation.sweep.identity import with_own_keys  # late, as it imports torch

    with with_own_keys(jobs) as jobs:
        outcomes = _launch(launcher, jobs, Path(master.hydra.sweep.dir).absolute())
    if baselines := {outcome.baseline for outcome in outcomes if outcome.baseline}:
        _summarize(Path(jobs[0].out), baselines)
    failures = dict.fromkeys(
        f"- {what}, on {job.setting.model['name']}: {error}"
        for job, outcome in zip(jobs, outcomes, strict=True)
        for what, error in outcome.failures.items()
    )
    if failures:
        advice = "Some work failed. The same command will try only that again."
        raise SweepError("\n".join([advice, *failures]))


def _check_benchmark(job: Job) -> None:
    with importing_from(job.import_paths):
        benchmark = build_benchmark(job.setting.benchmark)
        wanted_arguments(benchmark)
        Scorer(benchmark, job.setting)
        read_tools(job.setting)
        benchmark.check()


def _check_presses(jobs: Sequence[Job]) -> None:
    """Before any job is queued or any model is loaded, and last, as it imports torch."""
    specs = {str([x.config, x.in_16_bits]): x for job in jobs for x in job.presses}
    for spec in specs.values():
        if (press := build_press(spec)) is not None:
            check_press(spec, press)


def _workers(launcher: DictConfig, jobs: int) -> int:
    """Only joblib's share a machine's GPUs. Slurm shows each job its own."""
    wanted = launcher.get("n_jobs", 1)
    return max(1, min(jobs, wanted if wanted > 0 else (os.cpu_count() or 1) + 1 + wanted))


def _launch(launcher: Launcher, jobs: Sequence[Job], logs: Path) -> list[Outcome]:
    """A launcher passes only overrides, so each job goes in a file that one of them names."""
    from kvcomp.evaluation.sweep.model import unload

    batch = []
    for number, job in enumerate(jobs):
        job.save(path := logs / f"job-{number}.json")
        batch.append([*job.overrides, f"+job={literal(str(path))}"])
    if len(jobs) > 1:
        log.info(f"Starting {len(jobs)} jobs. Their logs are in {logs}")
    try:
        return [done.return_value for done in launcher.launch(batch, initial_job_idx=0)]
    finally:
        unload()


def _summarize(out: Path, baselines: set[str]) -> None:
    """The files cover the whole folder, and the printed table the settings that were run."""
    from kvcomp.evaluation.results import tables as table
    from kvcomp.evaluation.results.columns import SETTING_COLUMNS
    from kvcomp.evaluation.results.summary import sum_up

    cells = sum_up(out)
    if cells.empty:
        return
    run = cells.loc[cells["cell_id"].isin(baselines), SETTING_COLUMNS].drop_duplicates()
    print(f"\n{table.as_text(cells.merge(run) if len(run) else cells)}\n")
    print(f"Results: {out}\nPlot:    {out / 'score.png'}")
