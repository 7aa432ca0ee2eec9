"""Calls that would come out silently wrong, and are refused instead."""

from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.ledger import PADDING, Ledger
from kvcomp.compat import caches, calls
from kvcomp.compat.model import ModelParts
from kvcomp.errors import UnsupportedError
from kvcomp.hooks.step import Step


def check_options(kwargs: dict[str, Any], press: Any) -> None:
    if kwargs.get("output_attentions"):
        raise UnsupportedError(
            "output_attentions is not available under kvcomp, as each head has its own keys. "
            "A press reads the weights from LayerView.attention_weights()."
        )
    if press is not None and kwargs.get("use_cache") is False:
        raise ValueError(f"{type(press).__name__} would not run: use_cache=False leaves no cache.")
    if (embeddings := kwargs.get("inputs_embeds")) is not None and embeddings.ndim != 3:
        raise ValueError(
            f"inputs_embeds must be [rows, tokens, width]; got {tuple(embeddings.shape)}."
        )
    if (ids := kwargs.get("input_ids")) is not None and (ids.ndim != 2 or ids.numel() == 0):
        raise ValueError(
            f"input_ids must be [rows, tokens], and not empty; got {tuple(ids.shape)}."
        )


def check_embeddings(embeddings: Tensor, width: int, name: str, real: Tensor | None = None) -> None:
    """Refuse `[tokens, width]` embeddings of which one row would spoil every later token."""
    if embeddings.shape[1] != width:
        raise ValueError(
            f"{name} has embeddings of width {embeddings.shape[1]}, but the model's is {width}."
        )
    bad = ~torch.isfinite(embeddings).all(1)
    if real is not None:
        bad &= real.to(bad.device)
    if bad.any():
        raise ValueError(
            f"{name} has a NaN or an infinity in row {int(bad.nonzero()[0])} of its embeddings "
            f"({int(bad.sum())} such rows, as {embeddings.dtype})."
        )


def check_continuation(
    parts: ModelParts, ledger: Ledger, ids: Tensor, kwargs: dict[str, Any]
) -> None:
    """Check new tokens `[B, Q]` against what the cache has seen."""
    real, before = (ids != PADDING).to(ledger.ids.device), ledger.totals()
    if (embeddings := kwargs.get("inputs_embeds")) is not None:
        width = parts.root.get_input_embeddings().weight.shape[1]
        for row, given in enumerate(embeddings):
            check_embeddings(given, width, f"inputs_embeds[{row}]", real[row])
    if parts.recurrent and (~real & (before[:, None] + real.cumsum(1) > 0)).any():
        raise UnsupportedError(
            "This model's recurrent layers cannot skip padding that follows a token. "
            "Pad on the left of the first call only."
        )
    _check_rope_switch(parts, before, before + real.sum(1))
    if not before.any():
        return

    typed = any(kwargs.get(name) is not None for name in calls.TOKEN_TYPE_KEYWORDS)
    if calls.carries_images(kwargs) and (parts.multi_axis_rope or typed):
        raise UnsupportedError(
            f"{type(parts.root).__name__} places an image by the whole sequence, so kvcomp takes "
            "its images in the first call only. Put them in the context."
        )
    if (given := kwargs.get("position_ids")) is not None:
        given = given[-3:].amax(0) if given.ndim == 3 else given
        expected = before + ledger.shifts
        behind = (given.to(real.device) < expected[:, None]) & real
        if behind.any():
            row, column = behind.nonzero()[0].tolist()
            raise ValueError(
                f"position_ids go back to {int(given.expand_as(real)[row, column])} in row {row}, "
                f"but the cache goes on from {int(expected[row])} (evicted tokens count). "
                "Feed only new tokens, and leave position_ids out."
            )


def _check_rope_switch(parts: ModelParts, before: Tensor, after: Tensor) -> None:
    """Cached keys must have the frequencies that one pass over their own row would give them."""
    if parts.rope_switch is None:
        return
    kind, length = parts.rope_switch
    if after.max() <= length:
        return
    if kind == "dynamic" or ((before > 0) & (before <= length)).any() or after.min() <= length:
        raise UnsupportedError(
            f"This model's {kind} RoPE changes its frequencies past {length} tokens, and this call "
            f"reaches {int(after.max())}; cached keys would not match. "
            + (
                "Stay within that length."
                if kind == "dynamic"
                else "Keep every row, from its first call on, on one side of that length."
            )
        )


def check_states_are_cached(parts: ModelParts, cache: Any) -> None:
    layers = filter(caches.is_recurrent, cache.layers)
    if parts.recurrent and not any(map(caches.recurrent_states, layers)):
        raise UnsupportedError(
            f"{type(parts.root).__name__} keeps its recurrent state outside the cache, "
            "so one context would leak into the next."
        )


def check_attended(step: Step, modules: dict[int, Any]) -> None:
    for index, module in modules.items():
        if index not in step.rules:
            raise UnsupportedError(
                f"Layer {index} ({type(module).__name__}) did not run kvcomp's attention on the "
                "cache. Gradient checkpointing, or a model that skips or replaces its layers, "
                "can cause this."
            )
