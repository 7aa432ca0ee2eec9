"""How long each press takes to compress: `python -m experiments.equal_bytes.timing QUESTIONS`.

The time is that of `pipe.compress` on the file's first context, prefill included. Each round runs
every press once, so that a change in the machine's speed meets them all alike.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
import torch
import transformers

import presses as p
from kvcomp import Press

_RATIO = 0.9  # in 4 bits, this is about 1/32 of the bytes
_PRESSES: dict[str, Press | None] = {
    "none": None,
    "condense": p.CondensePress(1 / 32),
    "kvzip": p.KVzipPress(_RATIO),
    "kvzip_plus": p.KVzipPress(_RATIO, kvzip_plus_normalization=True),
    "kvgrad": p.KVgradPress(_RATIO),
    "kvcompose": p.KVComposePress(compression_ratio=_RATIO),
    "attention_matching": p.AttentionMatchingPress(_RATIO),
    "ada_expected_attention": p.AdaKVPress(p.ExpectedAttentionPress(_RATIO)),
    "ada_keydiff": p.AdaKVPress(p.KeyDiffPress(_RATIO)),
    "dropkv": p.DropKVPress(_RATIO),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    context = pd.read_json(options.questions, lines=True)["context"][0]
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    pipe = transformers.pipeline("kv-press-text-generation", model=options.model, dtype=dtype)  # type: ignore[call-overload]

    def seconds(name: str, text: str) -> float:
        start, bits = time.perf_counter(), None if name in ("none", "condense") else 4
        pipe.compress(text, press=_PRESSES[name], bits=bits)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for name in _PRESSES:  # kernels are compiled on first use
        seconds(name, context[:600])
    rounds = pd.DataFrame({x: seconds(x, context) for x in _PRESSES} for _ in range(options.rounds))
    table = rounds.agg(["median", "min", "max"]).T
    table["against kvzip"] = rounds.div(rounds["kvzip"], axis=0).median()
    print(f"Seconds to compress {pipe.compress(context).num_tokens} tokens:\n{table.round(2)}")


if __name__ == "__main__":
    main()
