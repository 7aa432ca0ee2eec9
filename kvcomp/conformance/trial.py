"""One run of a press on a batch: a prefill, a question and some decode steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from kvcomp.cache.dense import DenseLayer
from kvcomp.conformance.stock import Held
from kvcomp.integrations.adapter.attachment import attached
from kvcomp.integrations.adapter.convert import ragged_layers
from kvcomp.integrations.adapter.inspection import kept_positions
from kvcomp.integrations.adapter.state import PADDING
from kvcomp.model.calls import CACHE_KEYWORD
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.press.base import Press

Require = Callable[[Any, str], None]  # what must hold, and the rule that says so
_TOLERANCE = 1e-4


def close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, atol=_TOLERANCE, rtol=0)


@dataclass
class Trial:
    parts: ModelParts
    press: Press
    tokenizer: Any
    cache: Any = None

    def prefill(self, contexts: Sequence[Tensor]) -> "Trial":
        self.cache = DynamicCache(config=self.parts.decoder.config)
        rows = [self.tokens(ids) for ids in contexts]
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

    def stored(self) -> dict[int, DenseLayer]:
        return {index: layer.row(0) for index, layer in ragged_layers(self.cache).items()}

    def tokens(self, ids: Tensor) -> Tokens:
        """A press that needs a question gets one, after something that passes for an image."""
        spans = torch.full(ids.shape, Span.TEXT, dtype=torch.uint8)
        if self.press.having("needs_question"):
            spans[len(ids) // 4 : -4], spans[-4:] = Span.IMAGE, Span.QUESTION
        return Tokens(ids.cpu(), spans)
