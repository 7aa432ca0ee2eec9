"""A stack: the segments of each attention layer. It is the unit that rows refer to."""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor

from kvcomp.cache.codecs.half import HalfCodec
from kvcomp.cache.codecs.min_max import MinMaxCodec, codec_for_bits
from kvcomp.cache.measure import held_bytes
from kvcomp.cache.segment import Segment, Segments, joined


@dataclass(frozen=True, eq=False)
class SegmentStack:
    """Stacks that differ only in `keep_masks` share one `layers`, which is then read once for all.

    That is how the cells of a sweep that only evict refer to the uncompressed context.
    """

    layers: dict[int, Segments]
    # Each [N]: the entries that belong to this stack, of a layer that is one plain segment.
    keep_masks: dict[int, Tensor] | None = None
    kept_lengths: dict[int, tuple[int, ...]] | None = None  # what they mark in each head, if known

    def segments(self, layer: int) -> Segments:
        """The layer's entries. Under a mask, this makes a copy."""
        if self.keep_masks is None:
            return self.layers[layer]
        [whole] = self.layers[layer]
        return (whole.select(self.keep_masks[layer], (self.kept_lengths or {}).get(layer)),)

    def all_segments(self) -> Iterator[Segment]:
        """Of all layers, without the masks."""
        for segments in self.layers.values():
            yield from segments

    def copied_out(self, bits: int | None = None) -> "SegmentStack":
        """With no mask, so that it keeps no other entries alive, and in `bits` if given."""
        if bits is not None:
            return self._encoded(codec_for_bits(bits))
        if self.keep_masks is None:
            return self
        return SegmentStack({layer: self.segments(layer) for layer in self.layers})

    def in_16_bits(self, bits: int | None = None) -> "SegmentStack":
        """As `copied_out`, but a float32 model's vectors, ends and bias take 2 bytes each."""
        stack = self._encoded(HalfCodec() if bits is None else MinMaxCodec(bits))
        return SegmentStack(
            {i: tuple(x.with_16_bit_bias() for x in own) for i, own in stack.layers.items()}
        )

    def _encoded(self, codec: HalfCodec | MinMaxCodec) -> "SegmentStack":
        if isinstance(codec, MinMaxCodec):
            self._warn_of_other_codecs(codec)
        return SegmentStack(
            {i: joined([x.encoded(codec) for x in self.segments(i)]) for i in self.layers}
        )

    def _warn_of_other_codecs(self, own: MinMaxCodec) -> None:
        codecs = (x.codec for segment in self.all_segments() for x in segment.codings.values())
        if other := next((x for x in codecs if x not in (None, own)), None):
            warnings.warn(
                f"bits={own.bits} applies only to the entries that the press left as they were. "
                f"Those that it encoded by {other} stay so, as no entry is rounded twice.",
                stacklevel=1,
            )

    @property
    def heads(self) -> int:
        """Of all layers together."""
        return sum(segments[0].heads for segments in self.layers.values())

    @cached_property
    def is_plain(self) -> bool:
        return all(segment.is_plain for segment in self.all_segments())

    @cached_property
    def is_biased(self) -> bool:
        return any(segment.bias is not None for segment in self.all_segments())

    @cached_property
    def entries(self) -> int:
        return sum(self._entries_by_layer.values())

    @cached_property
    def bytes_per_token(self) -> int:
        """What one more token takes in all layers, in the model's dtype."""
        return sum(x.heads * sum(x.sizes) * x.dtype.itemsize for x, *_ in self.layers.values())

    @cached_property
    def layer_bytes(self) -> int:
        """The storage behind `layers`, which other stacks may share."""
        return held_bytes(tensor for x in self.all_segments() for tensor in x.tensors())

    @cached_property
    def own_bytes(self) -> int:
        """The storage of `copied_out()`: what this stack holds when it is alone."""
        evicted = 0
        for layer in self.keep_masks or ():
            [whole] = self.layers[layer]
            per_entry = sum(x.stride(0) * x.element_size() for x in whole.columns.values())
            evicted += per_entry * (len(whole.keys) - self._entries_by_layer[layer])
        return self.layer_bytes - evicted

    @cached_property
    def _entries_by_layer(self) -> dict[int, int]:
        if self.keep_masks is None:
            return {i: sum(len(x.keys) for x in segments) for i, segments in self.layers.items()}
        if self.kept_lengths is not None:
            return {layer: sum(lengths) for layer, lengths in self.kept_lengths.items()}
        return {layer: int(mask.sum()) for layer, mask in self.keep_masks.items()}


def _sent_as_copy(stack: SegmentStack) -> tuple[type, tuple[Any, ...]]:
    """Sending a tensor to another process moves it into shared memory, and frees what it had.
    The kernels hold the addresses of a stack's tensors, so those must stay where they are.
    """
    return SegmentStack, copy.deepcopy((stack.layers, stack.keep_masks, stack.kept_lengths))


ForkingPickler.register(SegmentStack, _sent_as_copy)
