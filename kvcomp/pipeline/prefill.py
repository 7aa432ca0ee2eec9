"""Feeding contexts to the model under a press."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicCache

from kvcomp.compat.calls import CACHE_KEYWORD
from kvcomp.compat.model import ModelParts
from kvcomp.hooks.attachment import attached
from kvcomp.pipeline import batch, images
from kvcomp.pipeline.contents import Contents, put_in, take_out
from kvcomp.pipeline.identity import identify
from kvcomp.pipeline.prompt import Prompt
from kvcomp.press.base import Press
from kvcomp.press.view import LayerView
from kvcomp.tokens import Tokens


class NoPress(Press):
    def compress(self, layer: LayerView) -> LayerView:
        return layer


@torch.no_grad()
def prefill(
    parts: ModelParts,
    processor: Any,
    prompts: Sequence[Prompt],
    press: Press | None,
    backend: str | None,
    onto: Sequence[Contents] = (),
) -> list[Contents]:
    """Compress the prompts as one batch; with `onto`, each after a context that it extends."""
    new = [prompt.tokens for prompt in prompts]
    whole = [Tokens(row.ids, row.spans) for row in new]
    cache = DynamicCache(config=parts.decoder.config)
    if onto:
        put_in(cache, onto, parts)
        whole = [past.prompt.tokens + row for past, row in zip(onto, whole, strict=True)]
    ids = batch.input_ids(new).to(parts.input_device)
    inputs = {
        "input_ids": ids,
        "attention_mask": batch.padding_mask(new).to(ids.device),
        CACHE_KEYWORD: cache,
        **images.model_inputs(parts, processor, new, ids),
    }
    with attached(parts.root, press or NoPress(), backend, whole), batch.embeddings_fed(parts, new):
        parts.root.base_model(**inputs)  # the base has no head, so no logits are built
    done = [replace(prompt, tokens=row) for prompt, row in zip(prompts, whole, strict=True)]
    return take_out(cache, done, identify(parts))
