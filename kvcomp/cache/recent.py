"""The queries and attention inputs of a row's newest tokens, which a decoding press reads."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class TokenInputs(NamedTuple):
    """What some tokens brought to one layer."""

    queries: Tensor  # [tokens, H, G, D], after RoPE
    hidden_states: Tensor  # [tokens, width]


# By layer. One forward call fills one record for all its rows, which costs two copies a layer.
InputRecord = dict[int, TokenInputs]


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
        size = self.bytes_per_token or sum(x[0].nbytes for own in record.values() for x in own)
        return Lookback(tuple(ranges), tokens, size)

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

    def of_layer(self, layer: int) -> list[TokenInputs]:
        return [
            TokenInputs(*(tensor[places.start : places.stop] for tensor in record[layer]))
            for record, places in self.ranges
        ]

    def tensors(self) -> list[Tensor]:
        return [x for record, _ in self.ranges for inputs in record.values() for x in inputs]
