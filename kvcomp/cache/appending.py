"""Adding a conversation's turn to a stack, without copying the entries that the stack has.

Each turn lies in slabs of its own. Some kernels take a call for each segment, so the slabs of
earlier turns are joined now and then. Which are joined depends only on their sizes.
"""

from collections.abc import Hashable, Sequence, Set
from typing import NamedTuple

import numpy as np

from kvcomp.cache.bits import joined_within_runs, without_tables
from kvcomp.cache.layers import Layers, Slab
from kvcomp.cache.segment import SIDES, storage_key
from kvcomp.cache.stack import SegmentStack

# Of a layer's segments that are stored alike, not counting the first, which is the context's own.
MOST_TURN_SEGMENTS = 6


class DividedPast(NamedTuple):
    """The slabs that a turn finds, in two parts."""

    lasting: list[Slab]  # the turn's stack refers to these as they are
    changing: list[Slab]  # these are packed again, with the turn's own entries

    @classmethod
    def of(cls, stack: SegmentStack, windowed: Set[int], rounds: bool) -> "DividedPast":
        """The `windowed` layers drop old entries. Plain ones may come due if the turn `rounds`."""
        past = cls([], [])
        for slab in stack.copied_out().layers.slabs:
            waits = rounds and not any(map(slab.segment.is_encoded, SIDES))
            changes = waits or not windowed.isdisjoint(slab.layers)
            (past.changing if changes else past.lasting).append(slab)
        return past


def appended(earlier: Sequence[Slab], new: SegmentStack) -> SegmentStack:
    """All these slabs as one stack, with the newest joined where a layer has too many."""
    slabs = [*earlier, *new.layers.slabs]
    alike: dict[tuple[int, Hashable], dict[int, int]] = {}  # the entries of each slab, by number
    for number, (layers, segment) in enumerate(slabs):
        kind = storage_key(without_tables(segment))
        entries = np.reshape(segment.lengths, (len(layers), -1)).sum(1).tolist()
        for layer, count in zip(layers, entries, strict=True):
            alike.setdefault((layer, kind), {})[number] = count
    chosen = {number for sizes in alike.values() for number in _to_join(sizes)}
    joined = joined_within_runs([slabs[number] for number in sorted(chosen)])
    others = (slab for number, slab in enumerate(slabs) if number not in chosen)
    return SegmentStack(Layers([*others, *joined.slabs]))


def _to_join(sizes: dict[int, int]) -> list[int]:
    """The newest two, and each older one that is no larger than those after it together.

    So an entry is copied about once each time that the conversation doubles its length.
    """
    turns = list(sizes)[1:]
    if len(turns) <= MOST_TURN_SEGMENTS:
        return []
    chosen = [turns.pop(), turns.pop()]
    while turns and sizes[turns[-1]] <= sum(sizes[number] for number in chosen):
        chosen.append(turns.pop())
    return chosen
