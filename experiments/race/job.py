"""What the runner tells a side. Both travel as JSON."""

from dataclasses import dataclass, field
from typing import Any

SIDES = ("kvcomp", "earlier", "kvpress", "stock")
OUR_SIDES = SIDES[:2]  # kvcomp as it is, and as it was
NO_PRESS = "no press"  # the variant of a side that a batch workload compares it with

Measures = dict[str, float]  # of one round, such as {"seconds": 1.5}

# Of a context, for a first call that imports and compiles what a workload needs: about 200 tokens.
FIRST_CALL_CHARACTERS = 1200


@dataclass(frozen=True)
class Entry:
    """What a side's process is started with."""

    side: str
    folder: str  # its own, where our sides have their kvcomp installed
    model: str
    random_weights: bool
    device: str
    dtype: str


@dataclass(frozen=True)
class Job:
    """One workload, with its texts written out. `Workload` explains the fields that it shares."""

    kind: str
    contexts: list[str]
    context_tokens: list[int]
    presses: list[str]
    ratios: list[float]
    press_options: dict[str, Any]
    layers: int | None
    questions: list[str]
    new_tokens: int
    rows: int
    options: dict[str, Any]
    variants: dict[str, dict[str, Any]]
    stock_reads_context: bool
    peer_runs_baseline: bool
    overrides: list[str]
    rounds: int
    warm_up: bool  # whether untimed work of the workload's own kind comes first
    split_peer: bool  # whether kvpress's calls in a sweep are dealt out over the rounds


@dataclass
class Outcome:
    """Of one workload. A lane is a side, or a variant of one, such as "kvcomp 4-bit"."""

    lanes: dict[str, list[Measures]] = field(default_factory=dict)  # round by round
    problems: list[str] = field(default_factory=list)
