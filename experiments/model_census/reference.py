"""What a right answer is. This file uses nothing of kvcomp.

The stock model runs once, with eager attention and no cache, over the whole sequence. In each
layer a mask per head hides the evicted tokens from the rows that come after the context.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor


class Mismatch(Exception):
    """kvcomp gave a result, and it is not the right one."""


def stock_logits(model: Any, ids: list[int]) -> Tensor:
    """`[tokens, vocabulary]`."""
    row = torch.tensor([ids])
    # Some models build a causal mask only if they are given a padding mask.
    return model(row, attention_mask=torch.ones_like(row), use_cache=False).logits[0]


def masked_logits(model: Any, ids: list[int], kept: Mapping[int, Tensor]) -> Tensor:
    """`kept[layer]` is `[KV heads, context tokens]`. Latent attention has one such head."""
    earlier: list[tuple[Tensor, Tensor]] = []  # each layer's keys, and what it kept of them

    def kept_of(module: Any, keys: Tensor) -> Tensor:
        for other_keys, own in earlier:
            if torch.equal(keys, other_keys):  # shared KV: this layer reads that one's entries
                return own
        if module.layer_idx not in kept:
            raise Mismatch(f"layer {module.layer_idx} has its own keys, and no press saw them")
        earlier.append((keys, kept[module.layer_idx]))
        return kept[module.layer_idx]

    def attend(
        stock: Callable[..., Any],
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        own, heads = kept_of(module, key), query.shape[1]
        evicted, length = ~own.repeat_interleave(heads // len(own), 0), own.shape[1]
        mask = attention_mask.expand(1, heads, -1, -1).clone()
        mask[0, :, length:, :length].masked_fill_(evicted[:, None], torch.finfo(mask.dtype).min)
        return stock(module, query, key, value, mask, *args, **kwargs)

    with ExitStack() as undo:
        for source in {sys.modules[type(module).__module__] for module in model.modules()}:
            if stock := getattr(source, "eager_attention_forward", None):
                undo.enter_context(
                    mock.patch.object(source, "eager_attention_forward", partial(attend, stock))
                )
        return stock_logits(model, ids)
