"""Calibrate each learned press on prose, and compare it with RandomPress on held-out needles.

    python experiments/calibrated_needles.py book.txt --out results/calibrated

Weights that are already in the folder are reused. The needles lie in generated filler, which
shares no text with the calibration.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

import kvcomp
import presses

RATIO = 0.5
SINK, RECENT = 16, 64  # DuoAttention's usual 128 and 256 would cover most of a short context


def learned_presses(length: int, gate_steps: int) -> dict[str, tuple[Any, Any, int | None]]:
    """By name: the class, its settings, and its training steps."""
    streaming = RATIO / (1 - (SINK + RECENT) / length)  # the share of heads that removes RATIO
    window = {"head_compression_ratio": streaming, "sink_size": SINK, "recent_size": RECENT}
    sized = {"compression_ratio": RATIO}
    return {
        "qfilter": (presses.QFilterPress, sized, None),
        "expected_attention_stats": (presses.ExpectedAttentionStatsPress, sized, None),
        "duo_attention": (presses.DuoAttentionPress, window, None),
        "lukv": (presses.LUKVPress, sized, None),
        "kvzap": (presses.KVzapPress, sized, None),
        "fast_kvzip": (presses.FastKVzipPress, sized, gate_steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="+", type=Path, help="UTF-8 prose to calibrate on")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--length", type=int, default=500)
    parser.add_argument("--needles", type=int, default=20)
    parser.add_argument("--gate-steps", type=int, default=100)
    parser.add_argument("--only", nargs="+", help="the presses to measure")
    options = parser.parse_args()
    texts = [path.read_text(encoding="utf-8") for path in options.texts]
    pipe = transformers.pipeline(  # type: ignore[call-overload]
        "kv-press-text-generation", model=options.model, dtype=torch.float32
    )
    cells: dict[str, Any] = {"random": presses.RandomPress(RATIO, seed=0)}
    for name, (kind, settings, steps) in learned_presses(
        options.length, options.gate_steps
    ).items():
        path = options.out / f"{name}.safetensors"
        if not path.exists():
            start = time.process_time()
            sizes = {"samples": options.samples, "length": options.length, "steps": steps}
            presses.calibrate(kind(**settings), pipe, texts, path, **sizes)
            print(f"{name}: calibrated in {time.process_time() - start:.0f} core-s", flush=True)
        cells[name] = kind(**settings, weights=path)
    cells["expected_attention"] = presses.ExpectedAttentionPress(RATIO)
    cells["ada_expected_attention_stats"] = presses.AdaKVPress(cells["expected_attention_stats"])
    cells["expected_attention_stats_epsilon"] = replace(
        cells["expected_attention_stats"], epsilon=0.02
    )
    cells = {name: cells[name] for name in options.only or cells}

    # kvcomp's own configs have the plain names.
    named = {f"calibrated_{name}": press for name, press in cells.items()}
    kvcomp.run_sweep(
        f"press={','.join(named)}",
        f"model.name={options.model}",
        "model.dtype=float32",
        "benchmark=needle",
        f"benchmark.lengths={options.length + 40}",
        f"benchmark.repeats={-(-options.needles // 5)}",
        f"limit={options.needles}",
        out=options.out,
        presses=named,
    )


if __name__ == "__main__":
    main()
