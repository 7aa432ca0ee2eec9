"""What is timed. A suite's `contexts` replaces the number in its sweeps of many contexts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import yaml

from experiments.race.installs import ROOT
from experiments.race.job import NO_PRESS, OUR_SIDES, SIDES

RKV = yaml.safe_load((ROOT / "configs/press/rkv.yaml").read_text())
del RKV["_target_"]
QUESTION = "\nWhat is this text about?"
_TOPICS = [
    "the weather",
    "the harbour",
    "the road",
    "the market",
    "the garden",
    "the school",
    "the river",
    "the mill",
]
_SIXTEEN = [
    f"\n{verb} the text say about {x}?" for x in _TOPICS for verb in ("What does", "Why does")
]
_RATIOS = [0.25, 0.5, 0.75, 0.9]
_NO_STOCK = (*OUR_SIDES, "kvpress")
_NO_PEER = (*OUR_SIDES, "stock")
_TIME_AND_MEMORY = ("seconds", "megabytes")
_US_AND_PEER = ("kvcomp", "kvpress")
_US_AND_STOCK = ("kvcomp", "stock")
_FOUR_BITS = {"4-bit": {"bits": 4}}
_DECODING_CONTEXT_TOKENS, _DECODED_TOKENS = 230, 48


@dataclass(frozen=True)
class Target:
    """A bound on the ratio of two lanes' medians. A lane is a side, or a variant of one."""

    lane: str
    over: str | None  # with none, the bound is on the first lane's median itself
    bound: float
    at_least: bool = False  # or else at most


@dataclass(frozen=True)
class Workload:
    kind: str  # a key of `_KINDS`, in `worker`
    context_tokens: list[int]  # of each context, the chat template's included
    presses: list[str]
    ratios: list[float]  # none, for a press that has its size in its config or its options
    shown: tuple[str, ...] = ("seconds",)
    sides: tuple[str, ...] = SIDES
    extra_rounds: int = 0  # cheap rounds, for a figure that noise would hide
    press_options: dict[str, Any] = field(default_factory=dict)  # a sweep has the configs'
    layers: int | None = None  # of a model with random weights, in place of the suite's number
    questions: list[str] = field(default_factory=lambda: [QUESTION])  # on each context
    new_tokens: int = 32
    rows: int = 1  # for each context: in a prefill, and in the stock side's batch of a sweep
    options: dict[str, Any] = field(default_factory=dict)  # for our pipeline
    overrides: list[str] = field(default_factory=list)  # for the command
    # Further options, by name. In an answer workload our sides also run each, in every round.
    # In an attention workload they are options of the press.
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    stock_reads_context: bool = True  # in an answer workload; if not, it gets the question alone
    peer_runs_baseline: bool = False  # in a sweep; our command always does
    target: Target | None = None  # on the first measure that is shown


def _decode(
    tokens: int, press: str, ratio: float, sides: tuple[str, ...] = SIDES, **own: Any
) -> Workload:
    return Workload("answer", [tokens], [press], [ratio], ("step",), sides, extra_rounds=4, **own)


def _alone(kind: str, tokens: list[int], ratios: list[float], **own: Any) -> Workload:
    return Workload(kind, tokens, ["ada_snapkv"], ratios, _TIME_AND_MEMORY, OUR_SIDES, **own)


def _decoding_sweep(
    contexts: int, sides: tuple[str, ...], target: Target | None = None
) -> Workload:
    """R-KV and the baseline, so two rows for each context."""
    own: dict[str, Any] = {"new_tokens": _DECODED_TOKENS, "rows": 2, "peer_runs_baseline": True}
    lengths = _unequal(_DECODING_CONTEXT_TOKENS, contexts)
    return Workload("sweep", lengths, ["rkv"], [], sides=sides, target=target, **own)


def _beside_no_press(
    contexts: int, press: str, options: dict[str, Any], new_tokens: int, at_most: float
) -> Workload:
    """On the contexts of the decoding sweeps."""
    return Workload(
        "batch",
        _unequal(_DECODING_CONTEXT_TOKENS, contexts),
        [press],
        [],
        sides=OUR_SIDES,
        press_options=options,
        new_tokens=new_tokens,
        target=Target("kvcomp", f"kvcomp {NO_PRESS}", at_most),
    )


def _added_by(kind: str, shown: str, press: str, **options: Any) -> Workload:
    return Workload(kind, [40] * 8, [press], [], (shown,), OUR_SIDES, press_options=options)


def _faster_than_peer(times: float) -> Target:
    return Target("kvpress", "kvcomp", times, at_least=True)


def _unequal(tokens: int, count: int) -> list[int]:
    """Lengths within 16 of `tokens`, in a mixed order. No two of 32 in a row are the same."""
    return [tokens - 16 + 13 * index % 32 for index in range(count)]


def cpu_workloads(contexts: int | None = None, scale: float = 1) -> dict[str, Workload]:
    """Those with a target come first, and of them the quick ones."""
    short, long = int(4096 * scale), int(7900 * scale)
    four = ["knorm", "keydiff", "snapkv", "ada_snapkv"]
    near_stock = Target("kvcomp", "stock", 1.15)
    return {
        "operations": Workload(
            "operations",
            [128] * 8,
            ["ada_snapkv"],
            [0.5],
            ("operations",),
            _NO_PEER,
            target=near_stock,
        ),
        "decode_vs_empty": _decode(
            int(7800 * scale),
            "ada_snapkv",
            0.9,
            _US_AND_STOCK,
            stock_reads_context=False,
            target=near_stock,
        ),
        "decode_4bit": _decode(
            short,
            "ada_snapkv",
            0.5,
            ("kvcomp",),
            variants=_FOUR_BITS,
            target=Target("kvcomp 4-bit", "kvcomp", 1.1),
        ),
        "decoding_sweep": _decoding_sweep(
            contexts or 16, _NO_PEER, Target("kvcomp", "stock", 1.25)
        ),
        "h2o": _beside_no_press(
            contexts or 16, "h2o", {"budget": RKV["budget"]}, _DECODED_TOKENS, at_most=1.5
        ),
        "sweep": Workload(
            "sweep", [short], four, _RATIOS, _TIME_AND_MEMORY, target=_faster_than_peer(12)
        ),
        "decoding_sweep_64": _decoding_sweep(contexts or 64, _US_AND_PEER, _faster_than_peer(8)),
        "quest_operations": Workload(
            "selection_operations",
            _unequal(64, contexts or 64),
            ["quest"],
            [],
            ("added operations",),
            ("kvcomp",),
            press_options={"budget": 48, "dense_layers": 0},
            target=Target("kvcomp", "kvcomp 1 row", 1),
        ),
        "quest": Workload(
            "attention",
            [int(7800 * scale)] * (contexts or 8),
            ["quest"],
            [],
            ("attention", "step", "allocated"),
            ("kvcomp",),
            extra_rounds=4,
            press_options={"budget": max(48, int(512 * scale))},
            new_tokens=12,
            variants={"by group": {"by_group": True, "own_page": True, "dense_layers": 0}},
            target=Target(f"kvcomp {NO_PRESS}", "kvcomp", 3, at_least=True),
        ),
        "decode_ada_0.9": _decode(long, "ada_snapkv", 0.9),
        "decode_ada_0.5": _decode(long, "ada_snapkv", 0.5, _NO_STOCK),
        "decode_knorm_0.9": _decode(long, "knorm", 0.9, _NO_STOCK),
        "prefill": Workload("prefill", [short], ["snapkv"], [0.5], sides=_NO_PEER, extra_rounds=2),
        "questions": Workload(
            "answer", [short], ["snapkv"], [0.5], sides=_NO_STOCK, questions=_SIXTEEN
        ),
        "kvzip": Workload("sweep", [short // 2], ["kvzip"], _RATIOS, sides=_NO_STOCK),
    }


def host_workloads(contexts: int | None = None) -> dict[str, Workload]:
    """The host's own time, which no GPU shortens. `contexts` is the rows of the large step."""
    to_a_context = partial(_added_by, "added_to_context", "added to a context")
    to_a_step = partial(_added_by, "added_to_step", "added to a step")
    return {
        "step_256": Workload(
            "outside_model",
            [40] * (contexts or 256),
            [],
            [],
            ("outside the model",),
            OUR_SIDES,
            extra_rounds=4,
            layers=1,
        ),
        "snapkv": to_a_context("snapkv", compression_ratio=0.5, window_size=8),
        "ada_snapkv": to_a_context("ada_snapkv", compression_ratio=0.5, window_size=8),
        "kvzip": to_a_context("kvzip", compression_ratio=0.5),
        "condense": to_a_context("condense", byte_fraction=0.5),
        "rkv": replace(to_a_step("rkv", budget=16, compression_interval=1), new_tokens=6),
        "h2o": replace(to_a_step("h2o", budget=16), new_tokens=6),
    }


def scaling_workloads(contexts: int | None = None) -> dict[str, Workload]:
    """Pairs in which one thing grows tenfold."""
    chunked = {"press_options": {"budget": 256}, "options": {"prefill_chunk_size": 256}}
    few, capped = contexts or 8, {"new_tokens": 16, "overrides": ["batch_size=8"]}
    return {
        "context_x1": _alone("prefill", [800], [0.9]),
        "context_x10": _alone("prefill", [8000], [0.9]),
        "chunked_x1": _alone("prefill", [800], [], **chunked),
        "chunked_x10": _alone("prefill", [8000], [], **chunked),
        "rows_x1": _alone("prefill", [400], [0.9]),
        "rows_x10": _alone("prefill", [400], [0.9], rows=10),
        "cells_x1": _alone("sweep", [1024], [0.25, 0.5]),
        "cells_x10": _alone("sweep", [1024], [round(0.04 * step, 2) for step in range(1, 21)]),
        "contexts_x1": _alone("sweep", _unequal(128, few), [0.5], **capped),
        "contexts_x10": _alone("sweep", _unequal(128, 10 * few), [0.5], **capped),
    }


def gpu_workloads(contexts: int | None = None, scale: float = 1) -> dict[str, Workload]:
    """Those with a target come first. All leave the back end to the default."""
    swept = max(int(4096 * scale), 128)  # longer than SnapKV's window
    short, long = int(32_768 * scale), int(130_048 * scale)
    reasoning = max(int(512 * scale), RKV["compression_interval"] + 8)  # so that R-KV evicts
    three = ["knorm", "snapkv", "ada_snapkv"]
    no_graphs = {"no graphs": {"cuda_graphs": False}}
    chunked = {"prefill_chunk_size": int(4096 * scale)}
    return {
        "decode_128k": _decode(long, "ada_snapkv", 0.9, target=_faster_than_peer(3)),
        "sweep_4k": Workload(
            "sweep", [swept] * (contexts or 8), three, [0.5, 0.9], target=_faster_than_peer(15)
        ),
        "nine_cells_4k": Workload(  # at this pace, RULER's 6,500 contexts take 30 minutes
            "sweep",
            _unequal(swept, contexts or 32),
            ["snapkv", "ada_snapkv", "kvzip"],
            [0.5, 0.75, 0.9],
            ("for a context",),
            OUR_SIDES,
            target=Target("kvcomp", None, 0.28),
        ),
        "rkv_128_rows": _beside_no_press(contexts or 128, "rkv", RKV, reasoning, at_most=1),
        "decode_4bit_32k": _decode(short, "ada_snapkv", 0.5, ("kvcomp",), variants=_FOUR_BITS),
        "no_graphs_32k": _decode(short, "ada_snapkv", 0.9, ("kvcomp",), variants=no_graphs),
        "quest_32k": Workload(
            "answer",
            [short],
            ["quest"],
            [],
            ("step",),
            ("kvcomp",),
            press_options={"budget": max(48, short // 16)},
            variants={NO_PRESS: {"press": None}},
        ),
        "decode_32k": _decode(short, "ada_snapkv", 0.9),
        "decoding_sweep": _decoding_sweep(contexts or 64, _NO_PEER),
        "chunked_32k": _alone("prefill", [short], [0.9], options=chunked),
        "chunked_128k": _alone("prefill", [long], [0.9], options=chunked),
    }


def cpu_rehearsal_workloads(contexts: int | None = None) -> dict[str, Workload]:
    """The CPU's workloads, at a size that only shows that they run."""
    return cpu_workloads(contexts or 3, 1 / 16)


def gpu_rehearsal_workloads(contexts: int | None = None) -> dict[str, Workload]:
    """The GPU's workloads, at a size for a CPU."""
    return gpu_workloads(contexts or 3, 1 / 64)


@dataclass(frozen=True)
class Suite:
    workloads: Callable[[int | None], dict[str, Workload]]
    model: str
    device: str
    dtype: str
    # One process for all of a side's workloads, each with a warm-up. Otherwise each gets a fresh
    # one, as on a CPU the memory that earlier work freed would change its figures.
    one_process: bool = False


SUITES = {
    "cpu": Suite(cpu_workloads, "smollm", "cpu", "float32"),
    "scaling": Suite(scaling_workloads, "smollm", "cpu", "float32"),
    "host": Suite(host_workloads, "thin", "cpu", "float32", one_process=True),
    "gpu": Suite(gpu_workloads, "llama_8b", "cuda", "bfloat16", one_process=True),
    "cpu-rehearsal": Suite(cpu_rehearsal_workloads, "tiny", "cpu", "float32"),
    "gpu-rehearsal": Suite(gpu_rehearsal_workloads, "tiny", "cpu", "bfloat16", one_process=True),
}
