"""The logits that the stock model gives, under eager attention and masks made here."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicLayer

from kvcomp.conformance.trial import Held, Outputs
from kvcomp.integrations.adapter.cache import ragged_layers, state_of
from kvcomp.model import caches
from kvcomp.model.calls import CACHE_KEYWORD
from kvcomp.model.parts import ModelParts


class _AfterEviction(DynamicLayer):
    """It reports the next position as its length, which some layers go by."""

    def __init__(self, seen: int) -> None:
        super().__init__()
        self._seen = seen

    def get_seq_length(self) -> int:
        return self._seen


def masked_outputs(
    parts: ModelParts, ids: Tensor, evictions: Sequence[tuple[int, Held]]
) -> Outputs:
    """One pass over `ids`, with no cache. After each `length`, only what was `held` is seen."""

    def mask(index: int, stock: Tensor) -> Tensor:
        heads = stock[0].repeat(len(evictions[0][1][index]), 1, 1)
        for length, held in evictions:
            for head, positions in zip(heads, held[index], strict=True):
                head[length:, sorted(set(range(length)) - set(positions))] = -torch.inf
        return heads

    return _run(parts, mask, input_ids=ids[None], use_cache=False)


def outputs_over_stored(parts: ModelParts, cache: Any, ids: Tensor) -> Outputs:
    """One call on a stock cache that holds a copy of what a one-row ragged cache holds."""
    state, stock, held = state_of(cache), copy.copy(cache), {}
    assert state is not None
    stock.layers = [caches.copy_of(layer) for layer in cache.layers]
    for index, layer in ragged_layers(cache).items():
        held[index] = layer.row(0)
        stock.layers[index] = _AfterEviction(state.seen + int(state.press_rope_offsets))
        sides = held[index].keys[None], held[index].values[None]
        stock.layers[index].update(*layer.converted(*sides))
    new = state.totals() + torch.arange(len(ids), device=ids.device)
    types = getattr(parts.decoder.config, "layer_types", None)

    def mask(index: int, _: Tensor) -> Tensor:
        positions, bias = held[index].positions, held[index].bias
        keys = torch.cat([positions, new.expand(len(positions), -1)], dim=1)[:, None]
        slides = types is None or types[index] == "sliding_attention"
        window = parts.window if slides else None
        age = new[:, None] - keys
        visible = (keys >= 0) & (age >= 0) & (age < (window or 2**62))
        if (chunk_size := parts.layers[index].chunk_size) is not None:
            visible &= keys // chunk_size == new[:, None] // chunk_size
        added = 0.0 if bias is None else F.pad(bias.float(), (0, len(new)))[:, None]
        return torch.where(visible, added, -torch.inf)

    position_ids = (new + state.model_rope_offsets + state.press_rope_offsets)[None]
    return _run(
        parts, mask, input_ids=ids[None], position_ids=position_ids, **{CACHE_KEYWORD: stock}
    )


def _run(parts: ModelParts, mask: Callable[[int, Tensor], Tensor], **inputs: Any) -> Outputs:
    heads = parts.decoder.config.num_attention_heads

    def replace_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        slot = parts.slot_read_by.get(module.layer_idx, module.layer_idx)
        own = mask(slot, kwargs["attention_mask"])
        return args, {**kwargs, "attention_mask": own.repeat_interleave(heads // len(own), 0)[None]}

    with ExitStack() as undo:
        undo.enter_context(parts.attention_named("eager"))
        for module in parts.attention_modules:
            undo.enter_context(module.register_forward_pre_hook(replace_mask, with_kwargs=True))
        return Outputs.of_call(parts, **inputs)
