"""A stack: the segments of each attention layer. It is the unit that rows refer to."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcomp.cache.addresses import AddressTable, address_of, address_table
from kvcomp.cache.bits import in_bits
from kvcomp.cache.codecs import HalfCodec, MinMaxCodec, codec_for_bits
from kvcomp.cache.layers import Layers, Slab, StorageForm
from kvcomp.cache.segment import SIDES, Segment, Segments, held_bytes


class SegmentStack:
    """Stacks that differ only in `keep_masks` share one `layers`, which is then read once for all.

    That is how the cells of a sweep that only evict refer to the uncompressed context.
    """

    def __init__(
        self,
        layers: Mapping[int, Segments],
        keep_masks: dict[int, Tensor] | None = None,
        kept_lengths: dict[int, tuple[int, ...]] | None = None,
    ) -> None:
        """A mask `[N]` marks the entries that belong to this stack, of a layer that is one plain
        segment. `kept_lengths` is what the masks mark in each head, if the host knows.
        """
        self.layers, self.keep_masks = Layers.of(layers), keep_masks
        self._given_lengths = kept_lengths

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Without what is worked out from these, as a copy must not inherit the addresses."""
        return SegmentStack, (self.layers, self.keep_masks, self._given_lengths)

    def segments(self, layer: int) -> Segments:
        """The layer's entries. Under a mask, this makes a copy."""
        return self.stacked((layer,))

    def stacked(self, layers: tuple[int, ...]) -> Segments:
        """As `segments`, with the heads of several layers whose `forms` are equal."""
        if self.keep_masks is None:
            return self.layers.stacked(layers)
        [whole], masks = self.layers.stacked(layers), [self.keep_masks[i] for i in layers]
        lengths = [length for layer in layers for length in self._kept_lengths[layer]]
        return (whole.select(masks[0] if len(masks) == 1 else torch.cat(masks), lengths),)

    @cached_property
    def forms(self) -> dict[int, StorageForm]:
        if self.keep_masks is None:
            return self.layers.forms
        return {
            layer: StorageForm(self.layers.forms[layer].storage, max(own), min(own) == max(own))
            for layer, own in self._kept_lengths.items()
        }

    def all_segments(self) -> Iterator[Segment]:
        """As they are stored, so that one may have the heads of many layers. No mask is applied."""
        return (slab.segment for slab in self.layers.slabs)

    def copied_out(
        self, bits: int | None = None, earlier: Sequence["SegmentStack"] = ()
    ) -> "SegmentStack":
        """With no mask, so that it keeps no other entries alive, and in `bits` if given.

        `earlier` has the other stacks that the same row reads.
        """
        if bits is not None:
            before = [slab for stack in earlier for slab in stack.layers.slabs]
            return SegmentStack(in_bits(list(self._kept_slabs()), codec_for_bits(bits), before))
        return self if self.keep_masks is None else SegmentStack(Layers(self._kept_slabs()))

    def in_16_bits(
        self, bits: int | None = None, earlier: Sequence["SegmentStack"] = ()
    ) -> "SegmentStack":
        """As `copied_out`, but a float32 model's vectors, ends and bias take 2 bytes each."""
        if bits is None:
            layers = Layers(Slab(x.layers, _halved(x.segment)) for x in self._kept_slabs()).joined()
        else:
            before = [slab for stack in earlier for slab in stack.layers.slabs]
            layers = in_bits(list(self._kept_slabs()), MinMaxCodec(bits), before)
        return SegmentStack(Layers(Slab(own, x.with_16_bit_bias()) for own, x in layers.slabs))

    def _kept_slabs(self) -> Iterator[Slab]:
        for slab in self.layers.slabs:
            yield slab if self.keep_masks is None else Slab(slab.layers, *self.stacked(slab.layers))

    @cached_property
    def slab_of(self) -> dict[int, Slab]:
        """By layer, a slab that has it. That tells its heads, sizes, dtype and device."""
        return {layer: slab for slab in self.layers.slabs for layer in slab.layers}

    @cached_property
    def addresses(self) -> AddressTable | None:
        """Of its `layers`, for the kernels that read them in place. None if those cannot."""
        return address_table(self.layers.slabs)

    @cached_property
    def mask_addresses(self) -> np.ndarray:
        """Of its keep masks, by rising layer."""
        assert self.keep_masks is not None
        return np.array([address_of(self.keep_masks[layer]) for layer in self.layers])

    @property
    def heads(self) -> int:
        """Of all layers together."""
        return sum(slab.heads for slab in self.slab_of.values())

    @cached_property
    def is_plain(self) -> bool:
        return all(segment.is_plain for segment in self.all_segments())

    @cached_property
    def is_biased(self) -> bool:
        return any(segment.bias is not None for segment in self.all_segments())

    @cached_property
    def entries(self) -> int:
        return sum(int(self.entries_by_layer(slab).sum()) for slab in self.layers.slabs)

    @cached_property
    def bytes_per_token(self) -> int:
        """What one more token takes in all layers, in the model's dtype."""
        slabs = self.slab_of.values()
        return sum(x.heads * sum(x.segment.sizes) * x.segment.dtype.itemsize for x in slabs)

    @cached_property
    def layer_bytes(self) -> int:
        """The storage behind `layers`, which other stacks may share."""
        return held_bytes(tensor for x in self.all_segments() for tensor in x.tensors())

    @cached_property
    def own_bytes(self) -> int:
        """The storage of `copied_out()`: what this stack holds when it is alone."""
        evicted = 0
        for slab in () if self.keep_masks is None else self.layers.slabs:
            per_entry = sum(x.stride(0) * x.element_size() for x in slab.segment.columns.values())
            evicted += per_entry * (len(slab.segment.keys) - int(self.entries_by_layer(slab).sum()))
        return self.layer_bytes - evicted

    def entries_by_layer(self, slab: Slab) -> np.ndarray:
        """Those that belong to this stack, in each layer of one of its slabs."""
        if self.keep_masks is None:
            return np.reshape(slab.segment.lengths, (len(slab.layers), -1)).sum(1)
        return np.array([sum(self._kept_lengths[layer]) for layer in slab.layers])

    @cached_property
    def _kept_lengths(self) -> dict[int, tuple[int, ...]]:
        return self._given_lengths or {
            layer: self.layers[layer][0].select(mask).lengths
            for layer, mask in (self.keep_masks or {}).items()
        }


def _halved(segment: Segment) -> Segment:
    for side in SIDES:
        segment = segment if segment.is_encoded(side) else segment.encoded(side, HalfCodec())
    return segment


def _sent_as_copy(stack: SegmentStack) -> tuple[type, tuple[Any, ...]]:
    """Sending a tensor to another process moves it into shared memory, and frees what it had.
    The kernels hold the addresses of a stack's tensors, so those must stay where they are.
    """
    return copy.deepcopy(stack).__reduce__()


ForkingPickler.register(SegmentStack, _sent_as_copy)
