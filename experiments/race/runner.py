"""Starts a process for each side, and has them take turns at each workload. See `worker`."""

import json
import math
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import transformers

from experiments.race import figures, installs, setup
from experiments.race.installs import ROOT
from experiments.race.job import OUR_SIDES, Entry, Job, Measures, Outcome
from experiments.race.workloads import Suite, Workload

_SECONDS_TO_FINISH = 10  # that a side gets to leave a workload, even if its time is up


class SideError(Exception):
    """A side's process has ended, or ran out of time. The last line of the message says why."""


class Worker:
    def __init__(self, python: Path, entry: Entry) -> None:
        """It works in its own folder, which `-m` puts first on the path. This does not wait."""
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        path = os.pathsep.join([entry.folder, str(ROOT), *map(os.path.abspath, inherited)])
        self._log = Path(entry.folder) / "side.log"
        with self._log.open("w") as log:
            self._process: Any = subprocess.Popen(
                [python, "-m", "experiments.race.worker", json.dumps(asdict(entry))],
                cwd=entry.folder,
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def ask(self, order: Any, deadline: float) -> Any:
        """Send an order, and wait until it has been carried out. See `time.monotonic`."""
        with suppress(BrokenPipeError):  # then no reply comes either
            print(json.dumps(order), file=self._process.stdin, flush=True)
        seconds = None if deadline == math.inf else max(0, deadline - time.monotonic())
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            raise SideError("It overran the workload's time budget.")
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        status = self._process.wait()
        log = self._log.read_text(errors="replace").strip()
        raise SideError(log if status == 1 else f"{log}\nIt ended with status {status}.")

    def stop(self) -> None:
        self._process.kill()  # it has nothing to save, and a tidy exit takes seconds
        self._process.communicate()


class Workers:
    def __init__(self, entries: dict[str, tuple[Path, Entry]]) -> None:
        self._entries = entries  # with the Python of each
        self._running: dict[str, Worker] = {}
        self.ours_failed = False

    def run(
        self,
        job: Job,
        sides: list[str],
        on_round: Callable[[int, dict[str, Measures]], None],
        seconds: float = math.inf,
    ) -> Outcome:
        """Each side sets up alone. Then they take turns, so that noise hits all alike.

        After `seconds` the workload ends, with the rounds that it has.
        """
        outcome, deadline = Outcome(), time.monotonic() + seconds
        self._start(sides, deadline, outcome)
        ready = self._ask_each(sides, asdict(job), deadline, outcome)
        for number in range(1, job.rounds + 1):
            lanes = {
                f"{side} {variant}".strip(): measures
                for side, reply in self._ask_each(ready, "round", deadline, outcome).items()
                for variant, measures in reply.items()
            }
            for lane, measures in lanes.items():
                outcome.lanes.setdefault(lane, []).append(measures)
            if lanes:
                on_round(number, lanes)
        self._ask_each(
            ready, "finish", max(deadline, time.monotonic() + _SECONDS_TO_FINISH), outcome
        )
        return outcome

    def stop(self) -> None:
        while self._running:
            self._running.popitem()[1].stop()

    def _start(self, sides: list[str], deadline: float, outcome: Outcome) -> None:
        """Those that are not running load their models at the same time."""
        starting = [side for side in sides if side not in self._running]
        for side in starting:
            self._running[side] = Worker(*self._entries[side])
        loaded = self._ask_each(starting, "load", deadline, outcome)
        for side in starting:
            if side in self._running and side not in loaded:
                self._running.pop(side).stop()

    def _ask_each(
        self, sides: Iterable[str], order: Any, deadline: float, outcome: Outcome
    ) -> dict[str, Any]:
        """One after the other. A side that fails is out until the next workload restarts it."""
        replies = {}
        for side in [side for side in sides if side in self._running]:
            if time.monotonic() >= deadline:
                if not outcome.problems:
                    outcome.problems.append("The workload overran its time budget.")
                break
            try:
                replies[side] = self._running[side].ask(order, deadline)
            except SideError as error:
                self._running.pop(side).stop()
                if side in OUR_SIDES:
                    self.ours_failed = True
                    print(str(error)[-3000:], file=sys.stderr)
                reason = str(error).rpartition("\n")[2]
                outcome.problems.append(f"{side} failed, and is left out: {reason}")
        return replies


class Runner:
    """Runs a suite's workloads. A side's process starts when needed, and ends with the block."""

    def __init__(
        self,
        suite: Suite,
        pythons: dict[str, Path],
        scratch: Path,
        against: str | None = None,
        split_peer: bool = False,
    ) -> None:
        """`pythons` has the sides that take part. `against` is the kvcomp of the side `earlier`."""
        self._suite, self._sides, self._split_peer = suite, list(pythons), split_peer
        for side in pythons:
            (scratch / side).mkdir()
        if "kvcomp" in pythons:
            installs.install(installs.ROOT, scratch / "kvcomp")
        if "earlier" in pythons and against:
            installs.install_earlier(against, scratch / "earlier")
        folder = setup.model_folder(suite.model, scratch / "model")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = (str(folder), suite.model != "smollm", suite.device, suite.dtype)
        self.workers = Workers(
            {side: (pythons[side], Entry(side, str(scratch / side), *model)) for side in pythons}
        )

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *error: object) -> None:
        self.workers.stop()

    def run(
        self, title: str, workload: Workload, rounds: int, seconds: float = math.inf
    ) -> Outcome:
        """Each round is printed as it ends, so that a run that is cut off still tells something."""

        def print_round(number: int, lanes: dict[str, Measures]) -> None:
            alone = {lane: [measures] for lane, measures in lanes.items()}
            print(
                f"{title:18}   round {number}, {figures.summary(alone, workload.shown[0])}",
                flush=True,
            )

        sides = [side for side in self._sides if side in workload.sides]
        outcome = self.workers.run(self._job(workload, rounds), sides, print_round, seconds)
        if not self._suite.one_process:
            self.workers.stop()
        return outcome

    def _job(self, workload: Workload, rounds: int) -> Job:
        shared = {
            x.name: getattr(workload, x.name) for x in fields(Job) if hasattr(workload, x.name)
        }
        lengths = enumerate(workload.context_tokens)
        return Job(
            **shared,
            contexts=[setup.context_of(self._tokenizer, tokens, seed) for seed, tokens in lengths],
            rounds=rounds + workload.extra_rounds,
            warm_up=self._suite.one_process,
            split_peer=self._split_peer,
        )
