"""What every model is given: two contexts, two questions on each, and a press."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast

import kvcomp
from experiments.model_census.configs import END, PAD, START, VOCABULARY


@dataclass(frozen=True)
class Text:
    context: str
    question: str
    answer: str

    @property
    def ids(self) -> list[int]:
        return ids_of(self.context + self.question + self.answer)


# The contexts and the questions differ in length, and cross the edges of windows and chunks.
LONG, SHORT = "My dog, Biscuit, swam by the old pier at noon.", "Fog hid the quay; we waited."
TEXTS = (
    Text(LONG, " Who?", " He."),
    Text(SHORT, " Why not?", " Fog"),
    Text(LONG, " And when?", " 12."),
    Text(SHORT, " So?", " Yes"),
)


def ids_of(text: str) -> list[int]:
    return list(text.encode("ascii"))


@cache
def tokenizer() -> Any:
    """One token for each character, and a chat template that adds nothing."""
    backend = Tokenizer(models.BPE({chr(code): code for code in range(VOCABULARY)}, []))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=chr(PAD),
        bos_token=chr(START),
        eos_token=chr(END),
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    )


class HeadwisePress(kvcomp.Press):
    """Each head of each layer keeps its own random tokens, and its own number of them."""

    def __init__(self) -> None:
        self._heads: dict[int, int] = {}  # of the layers that it has been shown

    def compress(self, layer: kvcomp.LayerView) -> kvcomp.LayerView:
        self._heads[layer.index] = len(layer.keys)
        return layer.keep(self.kept(layer.seen)[layer.index].gather(1, layer.positions))

    def kept(self, length: int) -> dict[int, Tensor]:
        """By layer, `[KV heads, length]`: what the press keeps of a context of that length."""
        masks = {}
        for layer, heads in self._heads.items():
            generator = torch.Generator().manual_seed(1000 * layer + length)
            shares = torch.linspace(0.3, 0.7, heads)[:, None]
            masks[layer] = torch.rand(heads, length, generator=generator) < shares
        return masks
