"""One run of a press on a batch: a prefill, a question and some decode steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from kvcomp.conformance.stock import Held
from kvcomp.integrations.adapter.attachment import attached
from kvcomp.integrations.adapter.inspection import kept_positions
from kvcomp.integrations.adapter.state import PADDING
from kvcomp.model.calls import CACHE_KEYWORD
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.press.base import Press


@dataclass
class Trial:
    parts: ModelParts
    press: Press
    tokenizer: Any
    cache: Any = None

    def prefill(self, contexts: Sequence[Tensor]) -> "Trial":
        self.cache = DynamicCache(config=self.parts.decoder.config)
        rows = [self._tokens(ids) for ids in contexts]
        ids = pad_sequence(list(contexts), True, PADDING, padding_side="left")
        with attached(self.parts.root, self.press, tokenizer=self.tokenizer, prompts=rows):
            inputs = {"attention_mask": ids != PADDING, CACHE_KEYWORD: self.cache}
            self.parts.root(ids.clamp(min=0), **inputs)
        return self

    def feed(self, ids: Tensor, rows: int = 1) -> Tensor:
        with self.press(self.parts.root):
            return self.parts.root(ids.expand(rows, -1), **{CACHE_KEYWORD: self.cache}).logits

    def held(self) -> Held:
        return {index: kept_positions(self.cache, index)[0] for index in self.parts.layers}

    def _tokens(self, ids: Tensor) -> Tokens:
        """A press that needs a question gets one, after something that passes for an image."""
        spans = torch.full(ids.shape, Span.TEXT, dtype=torch.uint8)
        if self.press.having("needs_question"):
            spans[len(ids) // 4 : -4], spans[-4:] = Span.IMAGE, Span.QUESTION
        return Tokens(ids.cpu(), spans)
