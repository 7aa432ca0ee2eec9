"""One run of a press on a batch: a prefill, a question and some decode steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvcomp.cache.ledger import PADDING
from kvcomp.cache.measure import kept_positions
from kvcomp.compat.calls import CACHE_KEYWORD
from kvcomp.compat.model import ModelParts
from kvcomp.conformance.stock import Held
from kvcomp.hooks.attachment import attached
from kvcomp.pipeline.batch import left_padded
from kvcomp.press.base import Press
from kvcomp.template import ChatTemplate
from kvcomp.tokens import Span, Tokens


@dataclass
class Trial:
    parts: ModelParts
    press: Press
    tokenizer: Any
    cache: Any = None

    def prefill(self, contexts: Sequence[Tensor]) -> "Trial":
        self.cache = DynamicCache(config=self.parts.decoder.config)
        rows = [self._tokens(ids) for ids in contexts]
        template = None if self.tokenizer is None else ChatTemplate(self.tokenizer)
        ids = left_padded(contexts, PADDING)
        with attached(self.parts.root, self.press, rows=rows, template=template):
            inputs = {"attention_mask": ids != PADDING, CACHE_KEYWORD: self.cache}
            self.parts.root(ids.clamp(min=0), **inputs)
        return self

    def feed(self, ids: Tensor, rows: int = 1) -> Tensor:
        with self.press(self.parts.root):
            return self.parts.root(ids.expand(rows, -1), **{CACHE_KEYWORD: self.cache}).logits

    def held(self) -> Held:
        return {index: kept_positions(self.cache, index)[0] for index in self.parts.attention}

    def _tokens(self, ids: Tensor) -> Tokens:
        """A press that needs a question gets one, after something that passes for an image."""
        spans = torch.full(ids.shape, Span.TEXT, dtype=torch.uint8)
        if self.press.having("needs_question"):
            spans[len(ids) // 4 : -4], spans[-4:] = Span.IMAGE, Span.QUESTION
        return Tokens(ids.cpu(), spans)
