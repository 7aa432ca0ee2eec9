"""The objects that a caller hands to `run_sweep`, which no config can hold.

The sweep's jobs run in the caller's process, and find them here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvcomp.evaluation.benchmarks.base import Benchmark

if TYPE_CHECKING:
    from kvcomp.evaluation.sweep.model import LoadedModel

# Stands in the config for the caller's table, which takes its place when the benchmark is built.
DATA_PATH = "in-memory"


@dataclass(frozen=True, eq=False)
class SweepObjects:
    model: "LoadedModel | None" = None
    data: Any = None
    benchmark: Benchmark | None = None
    metric: Callable[..., Any] | None = None

    @property
    def names(self) -> list[str]:
        objects = ("model", "data", "benchmark", "metric")
        return [name for name in objects if getattr(self, name) is not None]


_NOTHING = SweepObjects()
_current = ContextVar("kvcomp_given", default=_NOTHING)


def given() -> SweepObjects:
    return _current.get()


@contextmanager
def giving(objects: SweepObjects) -> Iterator[None]:
    before = _current.set(objects)
    try:
        yield
    finally:
        _current.reset(before)
