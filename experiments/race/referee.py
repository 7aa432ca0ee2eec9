"""Starting the sides' processes, and giving them their turns. `turns` is the other end."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from experiments.race.installs import ROOT
from experiments.race.job import OUR_SIDES, Entry, Job

Results = dict[str, list[dict[str, float]]]  # each side's measures, round by round


class SideError(Exception):
    """A side's process has ended. The message is its log."""


class SideProcess:
    def __init__(self, python: Path, entry: Entry) -> None:
        """It works in its own folder, which `-m` puts first on the path. This does not wait."""
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        path = os.pathsep.join([entry.folder, str(ROOT), *map(os.path.abspath, inherited)])
        self._log = Path(entry.folder) / "side.log"
        with self._log.open("w") as log:
            self._process: Any = subprocess.Popen(
                [python, "-m", "experiments.race.contestant", json.dumps(asdict(entry))],
                cwd=entry.folder,
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def ask(self, order: Any) -> Any:
        """Send an order, and wait until it has been carried out."""
        with suppress(BrokenPipeError):  # then no reply comes either
            print(json.dumps(order), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        status = self._process.wait()
        log = self._log.read_text(errors="replace").strip()
        raise SideError(log if status == 1 else f"{log}\nIt ended with status {status}.")

    def stop(self) -> None:
        self._process.kill()  # it has nothing to save, and a tidy exit takes seconds
        self._process.communicate()


class Referee:
    def __init__(self, entries: dict[str, tuple[Path, Entry]]) -> None:
        self._entries = entries  # with the Python of each
        self._running: dict[str, SideProcess] = {}
        self.ours_failed = False

    def start(self, sides: Iterable[str]) -> list[str]:
        """Those that are not running load their models at the same time. Returns who is ready."""
        sides = list(sides)
        starting = [side for side in sides if side not in self._running]
        for side in starting:
            self._running[side] = SideProcess(*self._entries[side])
        self._ask_each(starting, "load")
        return [side for side in sides if side in self._running]

    def race(self, job: Job, sides: Iterable[str]) -> Results:
        """Each side sets up alone. Then they take turns, so that noise hits all alike."""
        sides = self.start(sides)
        self._ask_each(sides, asdict(job))
        rounds = [self._ask_each(sides, "round") for _ in range(job.rounds)]
        return {side: [x[side] for x in rounds] for side in self._ask_each(sides, "finish")}

    def stop(self) -> None:
        while self._running:
            self._running.popitem()[1].stop()

    def _ask_each(self, sides: list[str], order: Any) -> dict[str, Any]:
        """One after the other. A side that fails is out, until the next event starts it again."""
        replies = {}
        for side in [side for side in sides if side in self._running]:
            try:
                replies[side] = self._running[side].ask(order)
            except SideError as error:
                self._running.pop(side).stop()
                if side in OUR_SIDES:
                    self.ours_failed = True
                    print(str(error)[-3000:], file=sys.stderr)
                reason = str(error).rpartition("\n")[2]
                print(f"{side} failed, and is left out: {reason}", flush=True)
        return replies
