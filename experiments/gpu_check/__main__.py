"""Run the GPU tests and the race at Llama-3.1-8B's shape, and print a table to paste to us.

It takes under 10 minutes, downloads nothing, and uses the Python that starts it.
"""

import argparse
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import torch

from experiments.gpu_check import gpu_tests
from experiments.race import figures, installs, setup
from experiments.race.runner import Runner
from experiments.race.workloads import SUITES, Suite, Workload

# The seconds that a part may take. Together they allow more than the whole has, so that one slow
# part can use what the others leave. Those with a target run first, so they are the last to be cut.
_SECONDS_IN_ALL = 540
_SECONDS_FOR_TESTS = 170
_SECONDS_FOR_A_WORKLOAD = 130
_ROUNDS = 3
_PACKAGES = ("torch", "triton", "transformers", "flash-attn", "numba")

Row = tuple[str, list[str]]  # a part's name, and its lines


class Check:
    def __init__(self, suite: Suite, peer: Path | None, scale: float = 1) -> None:
        """`peer` is kvpress's Python. Every time budget is multiplied by `scale`."""
        self._suite, self._peer, self._scale = suite, peer, scale
        self._deadline = time.monotonic() + _SECONDS_IN_ALL * scale
        self.went_wrong = False  # a missed target is a finding, and no failure

    def rows(self) -> Iterator[Row]:
        seconds = _SECONDS_FOR_TESTS * self._scale
        report = gpu_tests.run(gpu_tests.files(), seconds, gpu_tests.usable_workers())
        self.went_wrong |= report.status != 0
        yield "gpu tests", report.lines()
        pythons = {
            "kvcomp": Path(sys.executable),
            "kvpress": self._peer,
            "stock": Path(sys.executable),
        }
        taking_part = {side: python for side, python in pythons.items() if python}
        with (
            tempfile.TemporaryDirectory() as scratch,
            Runner(self._suite, taking_part, Path(scratch), split_peer=True) as runner,
        ):
            for title, workload in self._suite.workloads(None).items():
                yield title, self._race(runner, title, workload)

    def _race(self, runner: Runner, title: str, workload: Workload) -> list[str]:
        seconds = min(_SECONDS_FOR_A_WORKLOAD * self._scale, self._deadline - time.monotonic())
        if seconds <= 0:
            self.went_wrong = True
            return ["NOT RUN: the parts before it used up the time."]
        workload = replace(workload, extra_rounds=0)
        if workload.target and self._peer:  # 80 GB do not hold three models and two 128k caches
            workload = replace(
                workload, sides=tuple(side for side in workload.sides if side != "stock")
            )
        outcome = runner.run(title, workload, _ROUNDS, seconds)
        self.went_wrong |= bool(outcome.problems)
        return figures.lines(workload, outcome)


def machine_rows(suite: Suite, peer: Path | None, peer_folder: Path) -> list[Row]:
    device = "none: this is a rehearsal with a tiny model, and its figures mean nothing"
    if suite.device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        device = (
            f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}, "
            f"CUDA {torch.version.cuda}, the first of {torch.cuda.device_count()}"
        )
    versions = [f"Python {platform.python_version()}", *map(_version, _PACKAGES)]
    absent = [
        f"left out, as it is not installed in {peer_folder}.",
        f"To install it, which needs the network: {sys.executable} -m experiments.race.setup",
    ]
    return [
        ("GPU", [device]),
        ("host", [f"{platform.machine()}, {os.cpu_count()} cores"]),
        ("versions", [", ".join(versions)]),
        ("kvcomp", [_revision()]),
        ("kvpress", [f"{setup.PEER}, in an environment of its own"] if peer else absent),
        ("model", [f"{suite.model}, random weights, {suite.dtype}"]),
    ]


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _revision() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(
            command, cwd=installs.ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "not a git checkout"


def table(rows: list[Row]) -> str:
    width = max(len(name) for name, _ in rows)
    lines = [
        f"{name if number == 0 else '':{width}} | {line}"
        for name, own in rows
        for number, line in enumerate(own)
    ]
    return "\n".join(["```text", *lines, "```"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", type=Path, default=setup.PEER_FOLDER, help="kvpress's environment"
    )
    parser.add_argument("--rehearse", action="store_true", help="run a tiny model on the CPU")
    parser.add_argument(
        "--time-scale",
        type=float,
        default=1,
        metavar="X",
        help="multiply every time budget by this, for a GPU that is slower than an H100",
    )
    args = parser.parse_args()
    if not 0 < args.time_scale <= 1000:
        parser.error(f"--time-scale must be above 0 and at most 1000, not {args.time_scale}")
    if missing := [x for x in ("pytest", "hypothesis") if not importlib.util.find_spec(x)]:
        parser.error(
            f"the tests need {' and '.join(missing)}: "
            f"{sys.executable} -m pip install pytest pytest-xdist hypothesis"
        )
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error(
            f"torch {torch.__version__}, under {sys.executable}, finds no CUDA GPU. "
            "Name another Python with `make gpu-check PYTHON=...`"
        )
    return args


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    # The sides share the GPU, and with expandable segments each can give back all that it frees.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    args, start = parse_arguments(), time.monotonic()
    suite = SUITES["gpu-rehearsal" if args.rehearse else "gpu"]
    peer = setup.peer_python(args.peer.resolve(), install=False)
    check, rows = Check(suite, peer, args.time_scale), machine_rows(suite, peer, args.peer)
    try:
        for row in check.rows():
            rows.append(row)
    except BaseException as error:  # also Ctrl-C: what has been measured is still printed
        rows.append(("stopped", [repr(error)]))
        raise
    finally:
        rows.append(("took", [f"{time.monotonic() - start:.0f} s"]))
        print(f"\n{table(rows)}", flush=True)
    sys.exit(check.went_wrong)


if __name__ == "__main__":
    main()
