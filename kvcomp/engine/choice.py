"""What a press kept of a layer that it shares with other presses, if it only evicted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvcomp.cache.segment import Segments
from kvcomp.press.layer_view import LayerView


@dataclass(eq=False)
class Choice:
    """The entries of the whole layer that a press kept unchanged."""

    keep_mask: Tensor  # [H, T]
    notes: dict[str, Tensor]  # each [kept]
    known_lengths: tuple[int, ...] | None = None  # what the mask marks in each head

    @classmethod
    def of_view(cls, kept: LayerView, whole: LayerView, stored: Segments) -> "Choice":
        """`kept` is a part of `whole`, which is `stored` without what its window has left."""
        selection = kept._selection_of(whole)
        keep_mask = whole.mask_of(kept) if selection is None else selection.mask
        left_behind = keep_mask.shape[1] - stored[0].lengths[0]
        lengths = None if selection is None or left_behind else selection.lengths
        notes = {}
        if kept._source.notes:
            reachable = slice(None) if kept._all_reachable else kept.reachable
            notes = {k: x[reachable].flatten().float().clone() for k, x in kept.notes.items()}
        return cls(keep_mask[:, left_behind:].contiguous(), notes, lengths)

    @property
    def lengths(self) -> tuple[int, ...]:
        read_lengths([self])
        assert self.known_lengths is not None
        return self.known_lengths

    @property
    def keeps_all(self) -> bool:
        return sum(self.lengths) == self.keep_mask.numel()

    def of(self, layer: Segments) -> Segments:
        [whole] = layer
        kept = whole if self.keeps_all else whole.select(self.keep_mask.flatten(), self.lengths)
        return (kept.with_notes(self.notes),)

    def as_view(self, whole: LayerView) -> LayerView:
        kept = whole if self.keeps_all else whole._selected(self.keep_mask, self.lengths)
        notes = {}
        for name, note in self.notes.items():
            notes[name] = (kept.positions * torch.nan).masked_scatter(kept.positions >= 0, note)
        return replace(kept, notes=notes)


def read_lengths(choices: Sequence[Choice]) -> None:
    """Have the host learn the lengths that it does not know, in one wait for the device."""
    unknown = [choice for choice in choices if choice.known_lengths is None]
    if not unknown:
        return
    device = unknown[0].keep_mask.device
    counts = iter(torch.cat([x.keep_mask.sum(1).to(device) for x in unknown]).tolist())
    for choice in unknown:
        choice.known_lengths = tuple(next(counts) for _ in range(len(choice.keep_mask)))
