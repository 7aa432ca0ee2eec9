"""Feeding contexts to the model under a press."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from transformers import DynamicCache

from kvcomp.compat.calls import CACHE_KEYWORD
from kvcomp.hooks.attachment import attached
from kvcomp.pipeline import batch, images
from kvcomp.pipeline.contents import Contents, cache_of, take_out
from kvcomp.pipeline.identity import identify
from kvcomp.pipeline.options import Options
from kvcomp.pipeline.prompt import Prompt, PromptBuilder
from kvcomp.press.base import Press
from kvcomp.press.view import LayerView
from kvcomp.tokens import Span, Tokens


class NoPress(Press):
    def compress(self, layer: LayerView) -> LayerView:
        return layer


def prefill(builder: PromptBuilder, prompts: Sequence[Prompt], options: Options) -> list[Contents]:
    """Compress the prompts as one batch, or chunk by chunk."""
    if not prompts:
        return []
    if options.prefill_chunk_size is None:
        cache = DynamicCache(config=builder.parts.decoder.config)
        rows = [prompt.tokens for prompt in prompts]
        feed(builder, cache, rows, rows, options.press, options)
        return _taken_out(builder, cache, prompts, options.press)
    # Row by row: in a padded batch, a row's chunks would not start where they do alone.
    return [_in_chunks(builder, prompt, options, options.prefill_chunk_size) for prompt in prompts]


def _in_chunks(builder: PromptBuilder, prompt: Prompt, options: Options, size: int) -> Contents:
    cache, tokens = DynamicCache(config=builder.parts.decoder.config), prompt.tokens
    visual = (tokens.spans == Span.IMAGE).nonzero()
    first = max(size, int(visual.max()) + 1 if len(visual) else 0)  # images go in the first call
    for start, stop in pairwise([0, *range(first, len(tokens), size), len(tokens)]):
        chunk = replace(tokens.cut(start, stop), images=() if start else tokens.images)
        feed(builder, cache, [chunk], [tokens], options.press, options)
    return _taken_out(builder, cache, [prompt], options.press)[0]


def extend(
    builder: PromptBuilder,
    past: Contents,
    turn: Prompt,
    press: Press | None,
    again: bool,
    options: Options,
) -> Contents:
    """The context with a turn after it. With `again`, the press compresses the whole."""
    cache = cache_of(past, builder.parts)
    whole = replace(past.prompt, tokens=past.prompt.tokens + turn.tokens, pending=turn.pending)
    feed(builder, cache, [turn.tokens], [whole.tokens], press, options, again, turn=True)
    return _taken_out(builder, cache, [whole], press)[0]


@torch.no_grad()
def feed(
    builder: PromptBuilder,
    cache: Any,
    new: Sequence[Tokens],
    whole: Sequence[Tokens],
    press: Press | None,
    options: Options,
    again: bool = True,
    turn: bool = False,
) -> None:
    """One forward call on the `new` part of each `whole` row, leaving the cache compressed."""
    parts = builder.parts
    ids = batch.input_ids(new).to(parts.input_device)
    inputs = {
        "input_ids": ids,
        "attention_mask": batch.padding_mask(new).to(ids.device),
        CACHE_KEYWORD: cache,
        **images.model_inputs(parts, builder.template.processor, new, ids),
    }
    mode = {
        "template": builder.template,
        "rows": whole,
        "again": again,
        "ends_turn": turn,
        "bits": options.bits,
    }
    with (
        attached(parts.root, press or NoPress(), options.backend, **mode),
        batch.embeddings_fed(parts, new),
    ):
        parts.root.base_model(**inputs)  # the base has no head, so no logits are built


def _taken_out(
    builder: PromptBuilder, cache: Any, prompts: Sequence[Prompt], press: Press | None
) -> list[Contents]:
    bare = [replace(x, tokens=Tokens(x.tokens.ids, x.tokens.spans)) for x in prompts]
    rows = take_out(cache, bare, identify(builder.parts))
    if press is None or not press.decodes:
        return rows
    return [replace(row, decoder=press, decoder_name=type(press).__name__) for row in rows]
