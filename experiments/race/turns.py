"""A side's end of the talk with the runner: a line of JSON each way.

The orders are "load", and then for each workload its job, a "round" for each round, and "finish".
"""

import gc
import json
import os
import sys
from typing import Any

import torch

from experiments.race.job import Measures

# Replies get the real output to themselves. Whatever else is printed goes to the log.
_RUNNER = os.fdopen(os.dup(sys.stdout.fileno()), "w")
os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


class WorkloadOver(BaseException):
    """Unwinds a workload from wherever it waits for a turn, even inside a library's call."""


def next_order() -> Any:
    if not (line := sys.stdin.readline()):
        sys.exit()
    return json.loads(line)


def reply(result: dict[str, Measures] | None = None) -> None:
    """The sides share the GPU, so each first gives back the memory that it does not hold."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
    print(json.dumps(result), file=_RUNNER, flush=True)


def take_turn(result: Measures | None = None, variants: dict[str, Measures] | None = None) -> None:
    """Report a round, or readiness, and wait until the others have had theirs."""
    reply(None if result is None else {"": result, **(variants or {})})
    if next_order() == "finish":
        raise WorkloadOver
