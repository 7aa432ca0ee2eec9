"""One calibration's inputs, and how a method watches the model read them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from kvcomp import ContextView, LayerView, Press
from presses._weights import Shape
from presses.calibration.samples import Sample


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
