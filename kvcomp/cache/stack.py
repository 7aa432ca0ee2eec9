"""A stack: one segment for each attention layer. It is the unit that rows refer to."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from kvcomp.cache.measure import held_bytes
from kvcomp.cache.segment import Segment


@dataclass(frozen=True, eq=False)
class SegmentStack:
    """Stacks that differ only in `keep_masks` share one `layers`, which is then read once for all.

    That is how the cells of a sweep that only evict refer to the uncompressed context.
    """

    layers: dict[int, Segment]
    keep_masks: dict[int, Tensor] | None = None  # each [N]: the entries that belong to this stack
    kept_lengths: dict[int, tuple[int, ...]] | None = None  # what they mark in each head, if known

    def segment(self, layer: int) -> Segment:
        """The layer's entries. Under a mask, this makes a copy."""
        whole = self.layers[layer]
        if self.keep_masks is None:
            return whole
        return whole.select(self.keep_masks[layer], (self.kept_lengths or {}).get(layer))

    def copied_out(self, bits: int | None = None) -> "SegmentStack":
        """With no mask, so that it keeps no other entries alive, and in `bits` if given."""
        if self.keep_masks is None and bits is None:
            return self
        return SegmentStack({layer: self.segment(layer).quantized(bits) for layer in self.layers})

    @property
    def heads(self) -> int:
        """Of all layers together."""
        return sum(segment.heads for segment in self.layers.values())

    @cached_property
    def entries(self) -> int:
        return sum(self._entries_by_layer.values())

    @cached_property
    def bytes_per_token(self) -> int:
        """What one more token takes in all layers, in the model's dtype."""
        return sum(x.heads * sum(x.sizes) * x.dtype.itemsize for x in self.layers.values())

    @cached_property
    def layer_bytes(self) -> int:
        """The storage behind `layers`, which other stacks may share."""
        return held_bytes(tensor for x in self.layers.values() for tensor in x.tensors())

    @cached_property
    def own_bytes(self) -> int:
        """The storage of `copied_out()`: what this stack holds when it is alone."""
        evicted = 0
        for layer, segment in self.layers.items():
            per_entry = sum(x.stride(0) * x.element_size() for x in segment.columns.values())
            evicted += per_entry * (len(segment.keys) - self._entries_by_layer[layer])
        return self.layer_bytes - evicted

    @cached_property
    def _entries_by_layer(self) -> dict[int, int]:
        if self.keep_masks is None:
            return {layer: len(segment.keys) for layer, segment in self.layers.items()}
        if self.kept_lengths is not None:
            return {layer: sum(lengths) for layer, lengths in self.kept_lengths.items()}
        return {layer: int(mask.sum()) for layer, mask in self.keep_masks.items()}
