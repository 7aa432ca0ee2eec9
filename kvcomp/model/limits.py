"""Input that a model would compute wrongly, and that is refused instead."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from kvcomp.errors import UnsupportedError
from kvcomp.model import caches
from kvcomp.model.config import position_limit
from kvcomp.model.parts import ModelParts


def check_length(
    parts: ModelParts, name: str, context: int, question: int, answer: int, positions: int
) -> None:
    """Refuse a context that, with its question and its answer, takes too many `positions`."""
    limit = position_limit(parts.decoder.config)
    if limit is None or positions <= limit:
        return
    rest = f", its question {question} and its answer up to {answer}" if question else ""
    if positions == context + question + answer:
        raise ValueError(
            f"{name} has {context} tokens{rest}, but the model's limit is {limit}. "
            "Shorten it, or pass max_context_length to keep only its start. To read it all, "
            "give prefill_chunk_size and a press that re-rotates keys: see docs/streams.md."
        )
    raise ValueError(
        f"{name} has {context} tokens{rest}. Although the press re-rotates keys, that takes "
        f"{positions} positions, and the model's limit is {limit}. What the press keeps must fit "
        "beside all that is fed before it next runs: see docs/streams.md."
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


def check_takes_embeddings(parts: ModelParts) -> None:
    if parts.embeds_ids_per_layer:
        raise UnsupportedError(
            f"{type(parts.root).__name__} looks up each token's id in every layer, and embeddings "
            "have no ids. Give it text, and no adapter that adds virtual tokens."
        )


def check_rope_switch(
    parts: ModelParts, before: list[int], after: list[int], moved_by: list[int]
) -> None:
    """Cached keys must have the frequencies that one pass over their own row would give them.

    `before` and `after` are each row's length around one forward call, and `moved_by` is what a
    press has added to its position ids, which are what the model goes by.
    """
    if parts.rope_switch is None:
        return
    kind, length = parts.rope_switch
    if kind == "dynamic":  # no call may pass its length, so all cached keys are from within it
        after = [end + moved for end, moved in zip(after, moved_by, strict=True)]
    elif any(
        (end > length) != (end + moved > length) for end, moved in zip(after, moved_by, strict=True)
    ):
        raise UnsupportedError(
            f"This model's {kind} RoPE changes its frequencies past {length} tokens, and a press "
            "has moved the positions across that length. Use one that does not re-rotate keys."
        )
    if max(after) <= length:
        return
    if kind == "dynamic" or any(0 < seen <= length for seen in before) or min(after) <= length:
        raise UnsupportedError(
            f"This model's {kind} RoPE changes its frequencies past {length} tokens, and this call "
            f"reaches {max(after)}; cached keys would not match. "
            + (
                "Stay within that length."
                if kind == "dynamic"
                else "Keep every row, from its first call on, on one side of that length."
            )
        )


def check_scan_continues(parts: ModelParts, tokens: int) -> None:
    """For a call that feeds each row up to `tokens`, after tokens that the cache has seen."""
    if parts.scan_restarts and tokens > 1:
        raise UnsupportedError(
            f"The Mamba layers of {type(parts.root).__name__} forget the cached context when a "
            "call feeds several tokens, as a question does. Under `with press(model)`, feed the "
            "whole prompt in the first call, and then one token at a time."
        )


def check_states_are_cached(parts: ModelParts, cache: Any) -> None:
    layers = filter(caches.is_recurrent, cache.layers)
    if parts.recurrent and not any(map(caches.recurrent_states, layers)):
        raise UnsupportedError(
            f"{type(parts.root).__name__} keeps its recurrent state outside the cache, "
            "so one context would leak into the next."
        )


def check_attended(parts: ModelParts, expected: Collection[int], attended: Collection[int]) -> None:
    for index in expected:
        if index not in attended:
            raise UnsupportedError(
                f"Layer {index} ({type(parts.layers[index].module).__name__}) did not run kvcomp's "
                "attention on the cache. A `forward` that attends by itself, gradient "
                "checkpointing, or a model that skips its layers can cause this."
            )
