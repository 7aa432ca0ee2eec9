"""One side of the comparison, in a process of its own. It runs in kvpress's environment too."""

import importlib
import inspect
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

PRESSES = ("OutlierKeysPress", "RecentQueriesPress", "UnevenHeadsPress")
RATIOS = (0.5, 0.9)
_IS_NEW = "cache" in inspect.signature(transformers.LlamaModel.forward).parameters
_CACHE = "cache" if _IS_NEW else "past_key_values"


@torch.no_grad()
def run(is_real: bool, name: str, context: Tensor, question: Tensor) -> dict[str, Tensor]:
    """For each press and ratio: the mask `[layers, kv_heads, T]`, and the question's logits."""
    if not is_real:
        import kvcomp

        kvcomp.stand_in_for_kvpress()
    presses = importlib.import_module("experiments.kvpress_stand_in.three_presses")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens, whole = context.shape[1], _prefilled(model, context)
    found: dict[str, Tensor] = {}
    for press in PRESSES:
        for ratio in RATIOS:
            with getattr(presses, press)(compression_ratio=ratio)(model):
                cache = _prefilled(model, context)
            kept = _kept_by_kvpress(model, cache, whole) if is_real else _kept(cache, whole)
            position_ids = torch.arange(tokens, tokens + question.shape[1])[None]
            with nullcontext() if is_real else kvcomp.attach(model):
                logits = model(question, position_ids=position_ids, **{_CACHE: cache}).logits
            found |= {f"{press} {ratio} kept": kept, f"{press} {ratio} logits": logits[0]}
    return found


def _prefilled(model: Any, context: Tensor) -> Any:
    cache = transformers.DynamicCache()
    model(context, logits_to_keep=1, **{_CACHE: cache})
    return cache


def _empty_mask(whole: Any) -> Tensor:
    return torch.zeros(len(whole.layers), *whole.layers[0].keys.shape[1:3], dtype=torch.bool)


def _kept(cache: Any, whole: Any) -> Tensor:
    import kvcomp

    mask = _empty_mask(whole)
    for index, heads in enumerate(mask):
        for head, positions in zip(heads, kvcomp.kept_positions(cache, index)[0], strict=True):
            head[positions] = True
    return mask


def _kept_by_kvpress(model: Any, cache: Any, whole: Any) -> Tensor:
    """kvpress stores no positions, so each key is taken for the nearest uncompressed one."""
    mask = _empty_mask(whole)
    for index, block in enumerate(model.model.layers):
        keys, all_keys = cache.layers[index].keys[0], whole.layers[index].keys[0]
        positions = torch.cdist(keys.double(), all_keys.double()).argmin(-1)
        mask[index].scatter_(1, positions, True)
        if (masked := getattr(block.self_attn, "masked_key_indices", None)) is not None:
            _, heads, rows = masked
            mask[index, heads, positions[heads, rows]] = False
    return mask


if __name__ == "__main__":
    side, model_name, folder = sys.argv[1:]
    sys.tracebacklimit = 0  # kvpress is compared as a black box, so its source is not shown
    transformers.logging.disable_progress_bar()
    ids = load_file(Path(folder, "ids.safetensors"))
    results = run(side == "kvpress", model_name, ids["context"], ids["question"])
    save_file(results, Path(folder, f"{side}.safetensors"))
