"""What is raced."""

from dataclasses import dataclass, field
from typing import Any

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
_ALL = ("kvcomp", "kvpress", "stock")


@dataclass(frozen=True)
class Event:
    kind: str  # a method of Contestant
    tokens: int  # of the context, the chat template's included
    presses: list[str]
    ratios: list[float]
    shown: tuple[str, ...] = ("seconds",)
    sides: tuple[str, ...] = _ALL
    extra_rounds: int = 0  # cheap rounds, for a figure that noise would hide
    settings: dict[str, Any] = field(default_factory=dict)


def _decode(
    tokens: int, press: str, ratio: float, sides: tuple[str, ...] = _ALL, **own: Any
) -> Event:
    return Event(
        "answer", tokens, [press], [ratio], ("step",), sides, 4, {"questions": [QUESTION], **own}
    )


def _alone(kind: str, tokens: int, ratios: list[float], **settings: Any) -> Event:
    return Event(
        kind, tokens, ["ada_snapkv"], ratios, ("seconds", "megabytes"), ("kvcomp",), 0, settings
    )


def cpu_events() -> dict[str, Event]:
    short, long = 4096, 7900
    four = ["knorm", "keydiff", "snapkv", "ada_snapkv"]
    return {
        "sweep": Event("sweep", short, four, _RATIOS, ("seconds", "megabytes")),
        "decode_ada_0.9": _decode(long, "ada_snapkv", 0.9),
        "decode_ada_0.5": _decode(long, "ada_snapkv", 0.5, _ALL[:2]),
        "decode_knorm_0.9": _decode(long, "knorm", 0.9, _ALL[:2]),
        "prefill": Event(
            "prefill", short, ["snapkv"], [0.5], sides=("kvcomp", "stock"), extra_rounds=2
        ),
        "questions": Event(
            "answer", short, ["snapkv"], [0.5], sides=_ALL[:2], settings={"questions": _SIXTEEN}
        ),
        "kvzip": Event("sweep", short // 2, ["kvzip"], _RATIOS, sides=_ALL[:2]),
    }


def scaling_events() -> dict[str, Event]:
    """Pairs in which one thing grows tenfold."""
    chunked = {"budget": 256, "options": {"prefill_chunk_size": 256}}
    return {
        "context_x1": _alone("prefill", 800, [0.9]),
        "context_x10": _alone("prefill", 8000, [0.9]),
        "chunked_x1": _alone("prefill", 800, [0.9], **chunked),
        "chunked_x10": _alone("prefill", 8000, [0.9], **chunked),
        "rows_x1": _alone("prefill", 400, [0.9]),
        "rows_x10": _alone("prefill", 400, [0.9], rows=10),
        "cells_x1": _alone("sweep", 1024, [0.25, 0.5]),
        "cells_x10": _alone("sweep", 1024, [round(0.04 * step, 2) for step in range(1, 21)]),
    }


def gpu_events(scale: float = 1, backend: str = "flash_attention_2") -> dict[str, Event]:
    options, events = {"backend": backend}, {}
    for name, tokens in (("32k", int(32_768 * scale)), ("128k", int(130_048 * scale))):
        events[f"decode_{name}"] = _decode(tokens, "ada_snapkv", 0.9, options=options)
        chunked = {**options, "prefill_chunk_size": int(4096 * scale)}
        events[f"chunked_{name}"] = _alone("prefill", tokens, [0.9], options=chunked)
    return events
