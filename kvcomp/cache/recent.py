"""The queries and attention inputs of a row's newest tokens, which a decoding press reads."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcomp.cache.transfer import upload


class TokenInputs(NamedTuple):
    """What some tokens brought to one layer."""

    queries: Tensor  # [tokens, H, G, D], after RoPE
    hidden_states: Tensor  # [tokens, width]


@dataclass(frozen=True, eq=False)
class InputRecord:
    """What some tokens brought to all layers. One forward call makes one record for all its rows.

    Layers of one shape and device lie side by side, so that one copy takes them all.
    """

    parts: dict[tuple[int, ...], TokenInputs]  # by their layers; each is [tokens, layers, ...]

    @classmethod
    def of(cls, by_layer: Mapping[int, TokenInputs]) -> "InputRecord":
        alike: dict[Hashable, list[int]] = {}
        for layer, inputs in by_layer.items():
            kind = tuple((x.shape, x.dtype, x.device) for x in inputs)
            alike.setdefault(kind, []).append(layer)
        parts = {}
        for layers in alike.values():
            tensors = zip(*(by_layer[layer] for layer in layers), strict=True)
            parts[tuple(layers)] = TokenInputs(*(torch.stack(own, dim=1) for own in tensors))
        return cls(parts)

    def select(self, tokens: Sequence[int] | np.ndarray) -> "InputRecord":
        """A copy with only these tokens."""
        parts = {}
        for layers, inputs in self.parts.items():
            index = upload(tokens, inputs.queries.device)
            parts[layers] = TokenInputs(*(x.index_select(0, index) for x in inputs))
        return InputRecord(parts)

    def by_layer(self) -> dict[int, TokenInputs]:
        """The inverse of `of`, without a copy."""
        return {
            layer: TokenInputs(*inputs)
            for layers, part in self.parts.items()
            for layer, *inputs in zip(layers, *(x.unbind(1) for x in part), strict=True)
        }

    def part_with(self, layers: Sequence[int]) -> tuple[TokenInputs, list[int]]:
        """The part that holds these layers, which are alike, and their places in it."""
        own = next(own for own in self.parts if layers[0] in own)
        return self.parts[own], [own.index(layer) for layer in layers]

    def tensors(self) -> list[Tensor]:
        return [tensor for inputs in self.parts.values() for tensor in inputs]

    @cached_property
    def bytes_per_token(self) -> int:
        return sum(x[0].nbytes for x in self.tensors())


@dataclass(frozen=True, eq=False)
class Lookback:
    """One row's newest tokens, as ranges of records. A record is freed once no row looks at it."""

    ranges: tuple[tuple[InputRecord, range], ...] = ()
    tokens: int = 0
    bytes_per_token: int = 0  # in all layers

    def plus(self, record: InputRecord, new: range, limit: int | None) -> "Lookback":
        """With more tokens at the end, and no more than `limit` in all."""
        ranges, tokens = [*self.ranges, (record, new)], self.tokens + len(new)
        while limit is not None and tokens > limit:
            oldest, places = ranges.pop(0)
            dropped = min(len(places), tokens - limit)
            if dropped < len(places):
                ranges.insert(0, (oldest, places[dropped:]))
            tokens -= dropped
        return Lookback(tuple(ranges), tokens, self.bytes_per_token or record.bytes_per_token)

    def without_newest(self, count: int) -> "Lookback":
        ranges, tokens = list(self.ranges), max(0, self.tokens - count)
        while count and ranges:
            newest, places = ranges.pop()
            if len(places) > count:
                ranges.append((newest, places[:-count]))
            count -= min(count, len(places))
        return Lookback(tuple(ranges), tokens, self.bytes_per_token)

    @property
    def nbytes(self) -> int:
        return self.tokens * self.bytes_per_token

    def tensors(self) -> list[Tensor]:
        return [tensor for record, _ in self.ranges for tensor in record.tensors()]
