"""What a sweep is made of: jobs, each with one setting and many presses."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kvcomp.evaluation.results.names import fraction_text


@dataclass(frozen=True)
class PressSpec:
    """A press as configured, with its bit width. An empty config removes nothing."""

    name: str
    config: dict[str, Any]
    options: dict[str, Any]  # the flat config, but for the size and the seed
    ratio: float | None
    budget: int | None
    bits: int | None = None
    byte_fraction: float | None = None
    # The options that kvcomp sets for each context, to meet the byte fraction.
    size_paths: list[str] = field(default_factory=list)
    in_16_bits: bool = False  # a float32 model's context is stored as one in half precision is

    def __str__(self) -> str:
        share = self.byte_fraction and fraction_text(self.byte_fraction)
        sizes = {
            "ratio": self.ratio,
            "budget": self.budget,
            "byte_fraction": share,
            "bits": self.bits,
        }
        options = {key: value for key, value in self.options.items() if "_target_" not in key}
        named = {key: value for key, value in sizes.items() if value} | options
        return " ".join([self.name, *(f"{key}={value}" for key, value in named.items())])


@dataclass(frozen=True)
class Setting:
    """The root config, but for the press: what the cells of a job have in common."""

    model: dict[str, Any]
    benchmark: dict[str, Any]
    limit: int | None
    seed: int
    query_aware: bool
    prefill_chunk_size: int | None
    fidelity: bool | None
    cost: bool
    memory_limit_gb: float | None
    shards: int
    batch_size: int | None = None
    diagnostics: bool | None = None
    system_prompt: str | None = None
    tools: str | list[dict[str, Any]] | None = None  # a JSON file, or the schemas themselves
    metric: str | None = None  # the import path of a function

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit_gb is None else int(self.memory_limit_gb * 1e9)

    @property
    def cuda_graphs(self) -> bool:
        """A root config that was copied from an earlier release lacks the key."""
        return self.model.get("cuda_graphs", True)


@dataclass(frozen=True)
class Job:
    out: str
    setting: Setting
    presses: list[PressSpec]  # the baseline first
    overrides: list[str]  # of one of its cells, for Hydra to compose the launcher's config with
    import_paths: list[str]  # where the user's own modules may be
    shard: int = 0
    workers: int = 1  # the sweep's jobs that run at once on this machine
    timed_batch_sizes: list[int] = field(default_factory=list)  # for tokens per second
    own_keys: dict[str, str] = field(default_factory=dict)  # of the user's model and data
    sweep_id: str = ""  # in the keys of what cannot be compared, so that only its jobs share those
    stands_in_for_kvpress: bool = False  # as the process that planned the job does

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, path: str) -> "Job":
        saved = json.loads(Path(path).read_text())
        presses = [PressSpec(**press) for press in saved.pop("presses")]
        return cls(setting=Setting(**saved.pop("setting")), presses=presses, **saved)


@dataclass
class Outcome:
    """What a job reports back."""

    baseline: str | None = None  # that cell's id, which stands for the job's setting
    # A press or the job, and its first error.
    failures: dict[str, str] = field(default_factory=dict)
