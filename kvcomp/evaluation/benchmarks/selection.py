"""Which samples a `limit` keeps."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from itertools import chain, zip_longest
from typing import TypeVar

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.options import check_positive

T = TypeVar("T")


def evenly(items: Sequence[T], limit: int | None, group: Callable[[T], Hashable]) -> list[T]:
    """One item from each group in turn, so that a higher limit only adds items."""
    if limit is None:
        return list(items)
    check_positive("limit", limit)
    groups: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(group(item), []).append(index)
    turns = [i for i in chain.from_iterable(zip_longest(*groups.values())) if i is not None]
    return [items[index] for index in turns[:limit]]


def drawn(samples: Sequence[Sample], limit: int | None, seed: int) -> list[Sample]:
    """A seeded draw from each task, in the data's order: files are often sorted by difficulty."""
    ranks = {task: rank for rank, task in enumerate(dict.fromkeys(x.task for x in samples))}

    def lot(sample: Sample) -> tuple[int, bytes]:
        return ranks[sample.task], hashlib.sha256(f"{seed}/{sample.id}".encode()).digest()

    kept = {x.id for x in evenly(sorted(samples, key=lot), limit, lambda sample: sample.task)}
    return [sample for sample in samples if sample.id in kept]
