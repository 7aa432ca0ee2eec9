"""What a job is given, and what it gives back: the border between `launch` and `sweep`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kvcomp.evaluation.benchmarks.base import Benchmark
from kvcomp.evaluation.results.names import fraction_text
from kvcomp.evaluation.sweep.options import Setting

if TYPE_CHECKING:
    from kvcomp.evaluation.sweep.model import LoadedModel


@dataclass(frozen=True)
class PressSpec:
    """A cell's press, with its size and bit width. An empty config removes nothing."""

    name: str
    config: dict[str, Any]
    options: dict[str, Any]  # the flat config, but for the size and the seed
    ratio: float | None
    budget: int | None
    bits: int | None = None
    byte_fraction: float | None = None
    # Where a job sets the size for each context, to meet the byte fraction: `presses.0.budget`.
    size_paths: list[str] = field(default_factory=list)
    in_16_bits: bool = False  # a float32 model's context is stored as one in half precision is
    read_fraction: float | None = None
    # Where a selector's budget is set for each sample. With none, `size_paths` meet that fraction.
    read_paths: list[str] = field(default_factory=list)
    # The names of the codecs that are in the config.
    key_codec: str | None = None
    value_codec: str | None = None

    def inside(self, wrapper: str, **arguments: Any) -> "PressSpec":
        """With its press as the `press` of the class at this import path."""
        return replace(
            self,
            config={"_target_": wrapper, "press": self.config or None, **arguments},
            size_paths=[f"press.{path}" for path in self.size_paths],
            read_paths=[f"press.{path}" for path in self.read_paths],
        )

    def __str__(self) -> str:
        sizes = {
            "ratio": self.ratio,
            "budget": self.budget,
            "byte_fraction": self.byte_fraction and fraction_text(self.byte_fraction),
            "read_fraction": self.read_fraction and fraction_text(self.read_fraction),
            "bits": self.bits,
        }
        options = {key: value for key, value in self.options.items() if "_target_" not in key}
        named = {key: value for key, value in sizes.items() if value} | options
        return " ".join([self.name, *(f"{key}={value}" for key, value in named.items())])


@dataclass(frozen=True)
class Job:
    """All the cells of one setting, on one shard of its contexts. Any process can run it."""

    out: str
    setting: Setting
    presses: list[PressSpec]  # the baseline first
    timed_batch_sizes: list[int]  # for tokens per second
    shard: int
    log_file: str
    import_paths: list[str]  # where the user's own modules may be
    stands_in_for_kvpress: bool  # as the process that planned the job does
    # These are set when the jobs start.
    workers: int = 1  # the sweep's jobs that run at once on this machine
    own_keys: dict[str, str] = field(default_factory=dict)  # of the user's model and data
    sweep_id: str = ""  # in the keys of what cannot be compared, so that only its jobs share those


@dataclass(frozen=True, eq=False)
class SweepObjects:
    """What the caller of `run_sweep` hands over, and no config can hold."""

    model: "LoadedModel | None" = None
    data: Any = None
    benchmark: Benchmark | None = None
    metric: Callable[..., Any] | None = None

    @property
    def names(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]


NO_OBJECTS = SweepObjects()


@dataclass
class Outcome:
    """What a job reports back."""

    baseline: str | None = None  # that cell's id, which stands for the job's setting
    # A press or the job, and its first error.
    failures: dict[str, str] = field(default_factory=dict)
