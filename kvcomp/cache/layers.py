"""The segments of a row's layers, which are stored many layers to a buffer.

A press that runs in bulk packs all the layers that it saw at once, and most of the host's work goes
by those buffers. So it does not grow with the number of layers.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from kvcomp.cache.codecs import (
    CODECS_BY_HEAD,
)
from kvcomp.cache.gradients import gradients_on
from kvcomp.cache.segment import Segment, Segments, concatenated, joined, storage_key


class Slab(NamedTuple):
    """A segment whose heads are those of these `layers`. Its tables have a line for each head."""

    layers: tuple[int, ...]
    segment: Segment

    @property
    def heads(self) -> int:
        """Of one layer."""
        return self.segment.heads // len(self.layers)

    def widened(self, layers: tuple[int, ...]) -> Segment:
        """With empty heads for more layers. It must have no table, unless they are the same."""
        if layers == self.layers:
            return self.segment
        lengths = np.zeros((len(layers), self.heads), int)
        lengths[np.isin(layers, self.layers)] = np.reshape(self.segment.lengths, (-1, self.heads))
        columns, codings = self.segment.columns, self.segment.codings
        return Segment.of(columns, lengths.ravel().tolist(), codings, len(layers))


class StorageForm(NamedTuple):
    """How one layer is stored. Layers of equal form can be stacked as if they were more heads."""

    storage: tuple[Hashable, ...]  # of each segment
    longest: int  # the entries of its longest head
    is_even: bool

    @property
    def can_stack(self) -> bool:
        return None not in self.storage


class Layers(Mapping[int, Segments]):
    """Maps a layer's index to its segments: its share of each slab that has the layer."""

    def __init__(self, slabs: Iterable[Slab] = ()) -> None:
        self.slabs = tuple(slabs)
        self._table_parts: dict[tuple[int, int, int], Tensor] = {}
        self._by_layer: dict[int, Segments] = {}
        if all(len(slab.layers) == 1 for slab in self.slabs):  # nothing is left to cut out
            for [layer], segment in self.slabs:
                self._by_layer[layer] = (*self._by_layer.get(layer, ()), segment)

    @classmethod
    def of(cls, segments: Mapping[int, Segments]) -> "Layers":
        if isinstance(segments, Layers):
            return segments
        return cls(Slab((layer,), x) for layer, own in segments.items() for x in own)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Layers, (self.slabs,)  # without what is worked out from them

    def __getitem__(self, layer: int) -> Segments:
        if layer not in self._by_layer:
            places = self._places[layer]
            self._by_layer[layer] = tuple(self._part(number, at, at + 1) for number, at in places)
        return self._by_layer[layer]

    def __contains__(self, layer: object) -> bool:
        return layer in self._places

    def __iter__(self) -> Iterator[int]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def stacked(self, layers: tuple[int, ...]) -> Segments:
        """The heads of layers of one `StorageForm`. Those that lie side by side are not copied."""
        if len(layers) == 1:
            return self[layers[0]]
        runs: list[tuple[int, int]] = []  # each a first layer, and how many follow it in its slabs
        done = 0
        while done < len(layers):
            places, count = self._places[layers[done]], 1
            while done + count < len(layers) and self._places[layers[done + count]] == [
                (number, at + count) for number, at in places
            ]:
                count += 1
            runs.append((layers[done], count))
            done += count
        return concatenated(
            [
                tuple(self._part(number, at, at + count) for number, at in self._places[first])
                for first, count in runs
            ]
        )

    def run_key(self, layer: int, number: int) -> Hashable:
        """Equal for the layers of a list, each with its `number` there, that lie side by side."""
        return tuple((slab, at - number) for slab, at in self._places[layer])

    def joined(self) -> "Layers":
        """With the slabs that are stored alike, and have a layer in common, made into one."""
        groups: dict[Hashable, dict[frozenset[int], list[Slab]]] = {}
        for slab in self.slabs:
            alike = groups.setdefault(storage_key(slab.segment), {})
            layers, members = frozenset(slab.layers), [slab]
            for other in [x for x in alike if x & layers]:
                layers, members = layers | other, alike.pop(other) + members
            alike[layers] = members
        slabs = []
        for layers, members in (pair for alike in groups.values() for pair in alike.items()):
            own = tuple(sorted(layers))
            slabs += [Slab(own, segment) for segment in joined([x.widened(own) for x in members])]
        return Layers(slabs)

    def updated(self, new: "Layers") -> "Layers":
        """With the layers of `new` in place of its own."""
        return Layers(new.slabs + Layers.of({i: self[i] for i in self if i not in new}).slabs)

    def split_by(self, key: Callable[[int], Hashable]) -> list[Slab]:
        """Its slabs, cut wherever the key changes from one layer to the next. Nothing is copied."""
        slabs = []
        for number, slab in enumerate(self.slabs):
            done = 0
            for _, run in groupby(slab.layers, key):
                own = tuple(run)
                slabs.append(Slab(own, self._part(number, done, done := done + len(own))))
        return slabs

    @cached_property
    def placements(self) -> "WeakValueDictionary[Hashable, Layers]":
        """Its copies in other places, so that the cells of a sweep share those too."""
        return WeakValueDictionary()

    @cached_property
    def forms(self) -> dict[int, StorageForm]:
        if len(self.slabs) == 1 and (segment := self.slabs[0].segment).is_even:  # the usual case
            form = StorageForm((_storage(segment),), segment.lengths[0], True)
            return dict.fromkeys(self.slabs[0].layers, form)
        storages = [_storage(segment) for _, segment in self.slabs]
        lengths = [np.reshape(x.lengths, (len(layers), -1)) for layers, x in self.slabs]
        forms = {}
        for layer, places in self._places.items():
            heads = np.sum([lengths[number][at] for number, at in places], axis=0)
            storage = tuple(storages[number] for number, _ in places)
            forms[layer] = StorageForm(storage, int(heads.max()), bool(heads.min() == heads.max()))
        return forms

    @cached_property
    def _places(self) -> dict[int, list[tuple[int, int]]]:
        """By rising layer: the number of each slab that has it, and its place in that slab."""
        places: dict[int, list[tuple[int, int]]] = {}
        for number, slab in enumerate(self.slabs):
            for at, layer in enumerate(slab.layers):
                places.setdefault(layer, []).append((number, at))
        return dict(sorted(places.items()))

    @cached_property
    def _first_entries(self) -> list[list[int]]:
        """Of each layer of each slab, and then its end."""
        return [list(accumulate(x.segment.lengths, initial=0))[:: x.heads] for x in self.slabs]

    def _part(self, number: int, start: int, stop: int) -> Segment:
        """A view of a slab's layers, from its place `start` up to `stop`."""
        slab = self.slabs[number]
        segment, heads = slab.segment, slice(start * slab.heads, stop * slab.heads)
        if stop - start == len(slab.layers):
            return segment

        def part_of(table: Tensor) -> Tensor:  # tables that two segments share stay shared
            return self._table_parts.setdefault((id(table), start, stop), table[heads])

        entries = slice(self._first_entries[number][start], self._first_entries[number][stop])
        # It is remembered, so it must have the slab's graph even if who asks first needs none.
        with gradients_on(any(x.requires_grad for x in segment.tensors(links=True))):
            return Segment(
                {name: column[entries] for name, column in segment.columns.items()},
                segment.indptr[start] if stop - start == 1 else segment.indptr[start:stop],
                segment.lengths[heads],
                {side: coding.moved(part_of) for side, coding in segment.codings.items()},
            )


def _storage(segment: Segment) -> Hashable:
    """Equal for segments that can be concatenated. None if its tables may be of any shape."""
    codings = segment.codings.values()
    if any(type(x.codec) not in CODECS_BY_HEAD or x.channels is not None for x in codings):
        return None
    return (
        frozenset((name, x.dtype, x.shape[1:]) for name, x in segment.columns.items()),
        frozenset((side, x.codec, *x.tables) for side, x in segment.codings.items()),
    )
