"""What the cells of a sweep have already worked out, for one layer or one context."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvcomp.press.checks import Check


class Memo:
    def __init__(self) -> None:
        # Of `shared` methods: the key, the result, and the checks on it that were put off.
        self.results: list[tuple[list[Any], Any, list[Check]]] = []
        self._sorts: dict[Any, tuple[list[Tensor], Tensor]] = {}

    def sorted(self, sort: Callable[..., Tensor], *keys: Tensor) -> Tensor:
        """`sort(*keys)`. A press's ratios follow each other, so the last sort is all that is held.

        Keys are compared by value, and copies are held, as a press may write to its own tensors.
        """
        if not keys[0].is_cpu:  # comparing would wait for a GPU, which sorts quickly
            return sort(*keys)
        kind = sort, *((key.shape, key.dtype, key.device) for key in keys)
        if kind not in self._sorts or not all(map(torch.equal, self._sorts[kind][0], keys)):
            self._sorts[kind] = [key.clone() for key in keys], sort(*keys)
        return self._sorts[kind][1].clone()
