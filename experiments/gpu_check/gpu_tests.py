"""Running the tests marked `gpu`: `python -m experiments.gpu_check.gpu_tests`.

kvcomp need not be installed, nor the tools that only the other tests import.
"""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from experiments.race.installs import ROOT, install

# A test's line under `pytest --verbose`, alone and with workers, and a line of the closing summary.
_OUTCOME = "(?P<outcome>PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)"
_TEST_LINE = re.compile(rf"(?P<name>\S+::.*?) {_OUTCOME}\b")
_WORKERS_LINE = re.compile(rf"\[gw\d+\] \[ *\d+%\] {_OUTCOME} (?P<name>.*\S)")
_REASON_LINE = re.compile(r"(?:FAILED|ERROR|SKIPPED) \S")
_MOST_REASONS = 12
_MOST_WORKERS = 6


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)  # by outcome, such as "passed"
    failed: list[str] = field(default_factory=list)  # the tests' names
    reasons: list[str] = field(default_factory=list)  # pytest's summary, if it got that far
    last_line: str = ""
    status: int = 0
    overran: bool = False

    def read(self, line: str) -> None:
        if found := _WORKERS_LINE.match(line) or _TEST_LINE.match(line):
            self.counts[found["outcome"].lower()] += 1
            if found["outcome"] in ("FAILED", "ERROR"):
                self.failed.append(f"{found['outcome']} {found['name']}")
        elif _REASON_LINE.match(line):
            self.reasons.append(line.strip())
        self.last_line = line.strip() or self.last_line

    def lines(self) -> list[str]:
        counts = {"passed": 0, **self.counts}
        lines = [", ".join(f"{count} {outcome}" for outcome, count in counts.items())]
        if self.overran:
            lines.append(f"They overran their time budget, and were stopped at: {self.last_line}")
        elif self.status and not (self.reasons or self.failed):
            lines.append(f"pytest ended with status {self.status}: {self.last_line}")
        reasons = sorted(self.reasons or self.failed, key=lambda line: line.startswith("SKIPPED"))
        if len(reasons) > _MOST_REASONS:
            reasons[_MOST_REASONS:] = [f"and {len(reasons) - _MOST_REASONS} more lines"]
        return lines + reasons


def files(root: Path = ROOT) -> list[Path]:
    """Those with such tests. Some take the marker from a list of devices in `tests/support`."""

    def names_marker(file: Path) -> bool:
        return "mark.gpu" in file.read_text(encoding="utf-8")

    helpers = [x.stem for x in root.glob("tests/support/*.py") if names_marker(x)]
    return [
        file
        for file in sorted(root.glob("tests/**/test_*.py"))
        if names_marker(file) or any(x in file.read_text(encoding="utf-8") for x in helpers)
    ]


def usable_workers() -> int:
    """Most of the tests' time is the host's, compiling kernels. 0 is pytest's own process."""
    workers = min(_MOST_WORKERS, (os.cpu_count() or 1) // 2)
    return workers if workers > 1 and importlib.util.find_spec("xdist") else 0


def run(test_files: list[Path], seconds: float | None = None, workers: int = 0) -> Report:
    """pytest's output is shown as it comes. What ends within `seconds` is in the report."""
    report = Report()
    with tempfile.TemporaryDirectory() as installed:
        install(ROOT, Path(installed))  # the command needs its configs and metadata
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        path = os.pathsep.join([installed, str(ROOT), *inherited])
        options = [
            "--verbose",
            "-ra",
            "--color=no",
            "--tb=short",
            "--continue-on-collection-errors",
        ]
        options += ["-m", "gpu", "-o", f"pythonpath={installed} ."]
        if workers:
            options += ["--numprocesses", str(workers)]
        with subprocess.Popen(
            [sys.executable, "-m", "pytest", *options, *test_files],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, "COLUMNS": "200"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # so that compilers which it starts can be ended with it
        ) as pytest:
            _follow(pytest, report, seconds)
    report.status = pytest.returncode
    return report


def _follow(pytest: "subprocess.Popen[str]", report: Report, seconds: float | None) -> None:
    def stop() -> None:
        with suppress(ProcessLookupError):
            os.killpg(pytest.pid, signal.SIGKILL)

    def time_is_up() -> None:
        report.overran = True
        stop()

    timer = threading.Timer(seconds or threading.TIMEOUT_MAX, time_is_up)
    timer.start()
    try:
        for line in pytest.stdout or ():
            print(line, end="", flush=True)
            report.read(line)
        pytest.wait()
    finally:
        timer.cancel()
        stop()


if __name__ == "__main__":
    sys.exit(run(files(), workers=usable_workers()).status)
