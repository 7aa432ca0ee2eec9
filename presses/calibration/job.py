"""One calibration: the user's data, checked and cut into samples, and the model that reads them."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from kvcomp import ContextView, LayerView, Press
from presses._weights import Shape

SHORTEST = 16  # tokens


@dataclass(frozen=True, eq=False)
class Sample:
    content: str | Tensor  # text, or embeddings [tokens, width]
    tokens: int


@dataclass(frozen=True, eq=False)
class Job:
    pipe: Any
    samples: list[Sample]
    steps: int | None
    generator: torch.Generator  # on the CPU, so that no device changes the draws

    @property
    def shape(self) -> Shape:
        return Shape.of(self.pipe.model)

    def each_sample(self) -> Iterator[Sample]:
        return iter(tqdm(self.samples, "Reading", unit="sample", disable=None, leave=False))

    def watch(
        self,
        content: Any,
        on_layer: Callable[[LayerView], None] | None = None,
        on_context: Callable[[ContextView], None] | None = None,
        chat: bool = True,
        scorer: Press | None = None,
    ) -> None:
        """Prefill one context, whatever the pipeline's defaults. A `scorer` is prepared too."""
        whole = {"prefill_chunk_size": None, "max_context_length": None}
        watcher = _Watcher(on_layer, on_context, scorer)
        self.pipe.compress(content, press=watcher, use_chat_template=chat, **whole)

    def choose(self, count: int, among: int) -> Tensor:
        return torch.randperm(among, generator=self.generator)[:count]

    def stacked(self, rows: Mapping[int, Tensor]) -> Tensor:
        """`[layers, ...]` in float32, with zeros for the layers that do not attend."""
        blank = torch.zeros(next(iter(rows.values())).shape)
        return torch.stack([rows.get(i, blank).float().cpu() for i in range(self.shape.layers)])

    def tables(self, layers: Mapping[int, Mapping[str, Tensor]]) -> dict[str, Tensor]:
        names = next(iter(layers.values()))
        return {name: self.stacked({i: x[name] for i, x in layers.items()}) for name in names}


@dataclass
class _Watcher(Press):
    on_layer: Callable[[LayerView], None] | None
    on_context: Callable[[ContextView], None] | None
    scorer: Press | None

    def compress(self, layer: LayerView) -> LayerView:
        if self.on_layer is not None:
            self.on_layer(layer)
        return layer

    def finish(self, context: ContextView) -> None:
        if self.on_context is not None:
            self.on_context(context)


def checked_items(data: Any) -> list[str | Tensor]:
    if isinstance(data, os.PathLike | bytes | dict) or not hasattr(data, "__iter__"):
        raise TypeError(f"data must be texts or embeddings; got {type(data).__name__}.")
    one = isinstance(data, str) or getattr(data, "ndim", None) == 2
    items = [checked(x, f"Item {i} of data") for i, x in enumerate([data] if one else data)]
    if not items:
        raise ValueError("data is empty. Give texts or embeddings to calibrate on.")
    return items


def checked(item: Any, name: str) -> str | Tensor:
    if isinstance(item, str):
        try:
            item.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} has half a surrogate pair at {error.start}.") from None
        return str(item)
    if isinstance(item, np.ndarray) and item.dtype.kind == "f":
        item = torch.from_numpy(item.astype(np.float32))
    if isinstance(item, Tensor) and item.ndim == 3 and len(item) == 1:
        item = item[0]
    if not isinstance(item, Tensor) or item.ndim != 2 or not item.is_floating_point():
        is_array = isinstance(item, Tensor | np.ndarray)
        got = f"{item.dtype} of shape {list(item.shape)}" if is_array else type(item).__name__
        raise ValueError(
            f"{name} must be text, or floating-point embeddings [tokens, width]; got {got}."
        )
    if len(rows := (~item.isfinite()).any(1).nonzero()):
        raise ValueError(f"{name} has a NaN or infinite value in row {int(rows[0])}.")
    return item.detach()


def cut(
    items: list[str | Tensor], tokenizer: Any, width: int, length: int, count: int, least: int
) -> list[Sample]:
    """Up to `count` pieces of `least` to `length` tokens, spread evenly over all the items."""
    for number, item in enumerate(items):
        if isinstance(item, Tensor) and item.shape[1] != width:
            raise ValueError(
                f"Item {number} of data is {item.shape[1]} wide; the model takes {width}."
            )
    pieces = [piece for item in items for piece in _pieces(item, tokenizer, length)]
    usable = [piece for piece in pieces if piece.tokens >= least]
    if not usable:
        raise ValueError(
            f"This calibration needs a text of at least {least} tokens, and the longest has "
            f"{max((piece.tokens for piece in pieces), default=0)}."
        )
    count = min(count, len(usable))
    return [usable[(2 * index + 1) * len(usable) // (2 * count)] for index in range(count)]


def _pieces(item: str | Tensor, tokenizer: Any, length: int) -> Iterator[Sample]:
    if isinstance(item, Tensor):
        yield from (Sample(piece, len(piece)) for piece in item.split(length))
        return
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    spans = tokenizer(item, return_offsets_mapping=True, **options)["offset_mapping"]
    starts = [*(start for start, _ in spans), len(item)]
    for first, stop in pairwise([*range(0, len(spans), length), len(spans)]):
        if (text := item[starts[first] : starts[stop]]).strip():
            yield Sample(text, stop - first)
