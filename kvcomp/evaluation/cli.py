"""The `kvcomp` command."""

import ctypes
import os
import platform
import sys
from collections.abc import Sequence

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.utils import env_override
from omegaconf import DictConfig

from kvcomp.evaluation.launch import overrides
from kvcomp.evaluation.sweep.benchmark_paths import benchmarks_by_import_path
from kvcomp.evaluation.sweep.errors import explain
from kvcomp.evaluation.sweep.spec import Job, Outcome

_MODE_FLAGS = {"-m", "--multirun", "-r", "--run"}
_QUERIES = ("help", "hydra_help", "cfg", "info", "shell_completion")
_TRACEBACK = "HYDRA_FULL_ERROR"
# By the variable with which a user sets each: its number for glibc's `mallopt`, and our bytes.
_MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": (-3, 2**25), "MALLOC_TRIM_THRESHOLD_": (-1, 2**28)}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line as a sweep, be it of one cell, and return the exit code."""
    _reuse_freed_memory()
    try:
        run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to go on from here.", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get(_TRACEBACK) == "1":
            raise
        print(f"kvcomp: {explain(error)}", file=sys.stderr)
        return 1
    return 0


def run(argv: Sequence[str]) -> None:
    original = sys.argv
    try:
        sys.argv = ["kvcomp", *_for_hydra(argv)]
        # With that variable, Hydra leaves errors to us.
        with env_override({_TRACEBACK: "1"}), benchmarks_by_import_path(sys.argv[1:]):
            hydra.main("pkg://kvcomp.configs", "config", version_base="1.3")(_task)()
    finally:
        sys.argv = original


def _reuse_freed_memory() -> None:
    """Or glibc gives a layer's large temporaries back, and the next layer faults them in again.

    It holds for the whole process, so only the command does it, and `run_sweep` does not.
    """
    if platform.libc_ver()[0] == "glibc" and not _MALLOC_SETTINGS.keys() & os.environ.keys():
        for number, size in _MALLOC_SETTINGS.values():
            ctypes.CDLL(None).mallopt(number, size)


def _for_hydra(argv: Sequence[str]) -> list[str]:
    parsed = get_args_parser().parse_intermixed_args(argv)
    flags = [word for word in argv if word not in parsed.overrides and word not in _MODE_FLAGS]
    given = [overrides.quoted(word) for word in parsed.overrides]
    if any(getattr(parsed, query) for query in _QUERIES):
        return [*given, *flags]
    return [*overrides.deferred(given), *flags, "--multirun"]


def _task(config: DictConfig) -> Outcome:
    """What a launcher runs, here or on a worker."""
    from kvcomp.evaluation.sweep.job import run_job

    return run_job(Job.load(config.job))
