"""Calls that would come out silently wrong, and are refused instead."""

from typing import Any

from torch import Tensor

from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter.no_effect import TWO_CALLS
from kvcomp.integrations.adapter.state import PADDING, CacheState
from kvcomp.model import calls
from kvcomp.model.config import position_limit
from kvcomp.model.limits import check_embeddings, check_rope_switch, check_scan_continues
from kvcomp.model.parts import ModelParts
from kvcomp.model.weights import embedding_format


def check_options(kwargs: dict[str, Any], press: Any) -> None:
    if kwargs.get("output_attentions"):
        raise UnsupportedError(
            "output_attentions is not available under kvcomp, as each head has its own keys. "
            "A press reads the weights from LayerView.attention_weights()."
        )
    if press is not None and kwargs.get("use_cache") is False:
        raise ValueError(
            f"{type(press).__name__} would not run: use_cache=False leaves no cache, so the result "
            f"would be the uncompressed model's. {TWO_CALLS}"
        )
    if (embeddings := kwargs.get("inputs_embeds")) is not None and embeddings.ndim != 3:
        raise ValueError(
            f"inputs_embeds must be [rows, tokens, width]; got {tuple(embeddings.shape)}."
        )
    if (ids := kwargs.get("input_ids")) is not None and (ids.ndim != 2 or ids.numel() == 0):
        raise ValueError(
            f"input_ids must be [rows, tokens], and not empty; got {tuple(ids.shape)}."
        )


def check_limit(
    parts: ModelParts, state: CacheState, ids: Tensor, position_ids: Tensor | None
) -> None:
    """It goes by position ids, which a press that re-rotates keeps small."""
    limit = position_limit(parts.decoder.config)
    if limit is None:
        return
    if position_ids is None:
        new = (ids != PADDING).sum(1).to(state.ids.device)
        ends = state.totals() + new + state.model_rope_offsets
    else:
        ends = position_ids.amax(-1).to(state.ids.device) + 1
    if (furthest := int((ends + state.press_rope_offsets).max())) > limit:
        raise ValueError(
            f"This call reaches {furthest} positions, but the model's limit is {limit}. Evicted "
            "tokens still count: a press lengthens the model's reach only if it re-rotates keys "
            "(docs/streams.md). To study the model beyond its limit, raise "
            "`max_position_embeddings` in its config."
        )


def check_continuation(
    parts: ModelParts, state: CacheState, ids: Tensor, kwargs: dict[str, Any]
) -> None:
    """Check new tokens `[B, Q]` against what the cache has seen."""
    real, before = (ids != PADDING).to(state.ids.device), state.totals()
    if (embeddings := kwargs.get("inputs_embeds")) is not None:
        width, _ = embedding_format(parts)
        for row, given in enumerate(embeddings):
            check_embeddings(given, width, f"inputs_embeds[{row}]", real[row])
    if parts.recurrent and (~real & (before[:, None] + real.cumsum(1) > 0)).any():
        raise UnsupportedError(
            "This model's recurrent layers cannot skip padding that follows a token. "
            "Pad on the left of the first call only."
        )
    if parts.rope_switch is not None:
        after = before + real.sum(1)
        check_rope_switch(parts, before.tolist(), after.tolist(), state.press_rope_offsets.tolist())
    if not before.any():
        return
    check_scan_continues(parts, ids.shape[1])

    typed = any(kwargs.get(name) is not None for name in calls.TOKEN_TYPE_KEYWORDS)
    if calls.carries_images(kwargs) and (parts.multi_axis_rope or typed):
        raise UnsupportedError(
            f"{type(parts.root).__name__} places an image by the whole sequence, so kvcomp takes "
            "its images in the first call only. Put them in the context."
        )
    if (given := kwargs.get("position_ids")) is not None:
        given = given[-3:].amax(0) if given.ndim == 3 else given
        expected = before + state.model_rope_offsets
        behind = (given.to(real.device) < expected[:, None]) & real
        if behind.any():
            row, column = behind.nonzero()[0].tolist()
            raise ValueError(
                f"position_ids go back to {int(given.expand_as(real)[row, column])} in row {row}, "
                f"but the cache goes on from {int(expected[row])} (evicted tokens count). "
                "Feed only new tokens, and leave position_ids out."
            )
