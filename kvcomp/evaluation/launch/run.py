"""`run`: a plan's jobs, one after the other or by a launcher, and then the sweep's summary.

`_set_up_and_run` is the one way into a job, in this process and in a launcher's workers alike.
"""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from kvcomp.errors import FailedWorkError, UnsupportedError, explain
from kvcomp.evaluation.launch import launchers
from kvcomp.evaluation.launch.plan import Plan
from kvcomp.evaluation.sweep.build import importing_from
from kvcomp.evaluation.sweep.spec import NO_OBJECTS, Job, Outcome, SweepObjects
from kvcomp.integrations.kvpress.modules import stand_in_for_kvpress

log = logging.getLogger(__name__)

_FILE_FORMAT = "[%(asctime)s][%(name)s][%(levelname)s] - %(message)s"


def run(plan: Plan, objects: SweepObjects = NO_OBJECTS) -> None:
    """A job that fails stops no other. Its error is raised at the end, as a FailedWorkError."""
    # Imported late, as are the job and the summary, so that bad input does not wait for torch.
    from kvcomp.evaluation.sweep.identity import with_own_keys
    from kvcomp.evaluation.sweep.model import unload

    if objects.names and launchers.leaves_this_process(plan.config):
        raise ValueError(
            f"The {objects.names[0]} that run_sweep was given lives in this process, and a "
            "launcher runs its jobs in others. Save it, and name it by its path."
        )
    if len(plan.jobs) > 1:
        logs = Path(plan.jobs[0].log_file).parents[1]
        log.info(f"Starting {len(plan.jobs)} jobs. Their logs are in {logs}")
    try:
        with with_own_keys(plan.jobs, objects) as jobs:
            if launchers.is_asked_for(plan.config):
                task = partial(_set_up_and_run, objects=objects)
                outcomes = launchers.launch(task, jobs, plan.config)
            else:
                outcomes = [_set_up_and_run(job, objects) for job in jobs]
    finally:
        unload()
    if baselines := {outcome.baseline for outcome in outcomes if outcome.baseline}:
        _summarize(Path(jobs[0].out), baselines)
    _raise_failures(jobs, outcomes)


def _set_up_and_run(job: Job, objects: SweepObjects = NO_OBJECTS) -> Outcome:
    """Make this process as the job needs it, and run the job."""
    from kvcomp.evaluation.sweep.job import run_job

    with logging_to_console(), _logging_to_file(Path(job.log_file)):
        try:
            if job.stands_in_for_kvpress:
                stand_in_for_kvpress()
            with importing_from(job.import_paths), _handlers_interrupt():
                return run_job(job, objects)
        except _Interrupted as error:
            log.error(f"A job was interrupted. {error}")
            return Outcome(failures={"The job": f"It was interrupted. {error}"})
        except Exception as error:  # told now, as the sweep's other jobs may run for hours
            needs_traceback = not isinstance(error, ValueError | OSError | UnsupportedError)
            log.error(f"A job stopped. {explain(error)}", exc_info=needs_traceback)
            return Outcome(failures={"The job": explain(error)})


def _summarize(out: Path, baselines: set[str]) -> None:
    """The files cover the whole folder, and the printed table the settings that were run."""
    from kvcomp.evaluation.results.columns import SETTING_COLUMNS
    from kvcomp.evaluation.results.summary import sum_up
    from kvcomp.evaluation.results.tables import as_text

    cells = sum_up(out)
    if cells.empty:
        return
    settings = cells.loc[cells["cell_id"].isin(baselines), SETTING_COLUMNS].drop_duplicates()
    print(f"\n{as_text(cells.merge(settings) if len(settings) else cells)}\n")
    print(f"Results: {out}\nPlot:    {out / 'score.png'}")


def _raise_failures(jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> None:
    failures = dict.fromkeys(
        f"- {what}, on {job.setting.model.name}: {error}"
        for job, outcome in zip(jobs, outcomes, strict=True)
        for what, error in outcome.failures.items()
    )
    if failures:
        advice = "Some work failed. The same command will try only that again."
        raise FailedWorkError("\n".join([advice, *failures]))


@contextmanager
def logging_to_console() -> Iterator[None]:
    """Show kvcomp's progress, unless the caller has a console handler or a level of their own."""
    ours, consoles = logging.getLogger("kvcomp"), (sys.stderr, sys.stdout)
    with ExitStack() as undo:
        if ours.level == logging.NOTSET:
            ours.setLevel(logging.INFO)
            undo.callback(ours.setLevel, logging.NOTSET)
        if not any(getattr(x, "stream", None) in consoles for x in logging.root.handlers):
            handler = logging.StreamHandler(sys.stderr)
            handler.addFilter(lambda record: record.name != "submitit")  # it prints its own
            undo.enter_context(_handling(handler))
        yield


@contextmanager
def _logging_to_file(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter(_FILE_FORMAT))
    with _handling(handler):
        yield


@contextmanager
def _handling(handler: logging.Handler) -> Iterator[None]:
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        handler.close()


class _Interrupted(BaseException):
    """No `Exception`, so that nothing records it as the failure of a press, and goes on."""


@contextmanager
def _handlers_interrupt() -> Iterator[None]:
    """After a Slurm job's last requeue, submitit's signal handler raises an ordinary error."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # no other runs a handler
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    signal.signal(number, _interrupting(handler))
                    undo.callback(signal.signal, number, handler)
        yield


def _interrupting(handler: Callable[[int, Any], Any]) -> Callable[[int, Any], None]:
    def handle(number: int, frame: Any) -> None:
        try:
            handler(number, frame)
        except Exception as error:
            raise _Interrupted(str(error)) from error

    return handle
