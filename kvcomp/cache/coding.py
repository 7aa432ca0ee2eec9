"""How the keys, or the values, of one segment are stored where that is not as the model does."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kvcomp.cache.codecs.base import Codec, Encoded, settings_of
from kvcomp.cache.gradients import differentiable


@dataclass(frozen=True, eq=False)
class Coding:
    """Vectors lose all but their `channels`, if those are given, and then go through the codec."""

    size: int  # of a vector that has been narrowed, and not yet encoded
    dtype: torch.dtype  # the model's
    codec: Codec | None = None
    tables: Mapping[str, Tensor] = field(default_factory=dict)  # see `Encoded`
    channels: Tensor | None = None  # [H, D] bool, with `size` marked in each head

    @property
    def full_size(self) -> int:
        return self.size if self.channels is None else self.channels.shape[1]

    def tensors(self) -> Iterator[Tensor]:
        yield from self.tables.values()
        if self.channels is not None:
            yield self.channels

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Coding":
        tables = {name: move(table) for name, table in self.tables.items()}
        channels = None if self.channels is None else move(self.channels)
        return replace(self, tables=tables, channels=channels)

    def decode(self, codes: Tensor, scales: Tensor | None, positions: Tensor) -> Tensor:
        """`[H, T, D]` in the model's dtype, with zeros in any channels that were removed."""
        vectors = codes
        if self.codec is not None:
            with torch.autocast(codes.device.type, enabled=False):
                encoded = Encoded(codes, scales, self.tables)
                vectors = self.codec.decode(encoded, positions, self.size).to(self.dtype)
        if self.channels is None:
            return vectors
        wide = vectors.new_zeros(*vectors.shape[:2], self.full_size)
        return wide.scatter_(2, _marked(self.channels, self.size).expand_as(vectors), vectors)


def encode(
    codec: Codec, vectors: Tensor, positions: Tensor, channels: Tensor | None = None
) -> tuple[Coding, Encoded]:
    """Encode `[H, T, D]`. The coding keeps nothing alive whose bytes are not counted."""
    if channels is not None:
        vectors = vectors.take_along_dim(_marked(channels, int(channels[0].sum())), dim=2)
    with torch.autocast(vectors.device.type, enabled=False):
        encoded = codec.encode(vectors.detach(), positions)
    if not isinstance(encoded, Encoded):
        raise TypeError(
            f"{type(codec).__name__}.encode must give a kvcomp.Encoded; "
            f"got {type(encoded).__name__}."
        )
    for name, lines in (("codes", encoded.codes), ("scales", encoded.scales)):
        if lines is not None and lines.shape[:2] != positions.shape:
            raise ValueError(
                f"{type(codec).__name__}'s {name} must begin with [kv_heads, tokens] = "
                f"{list(positions.shape)}; got {list(lines.shape)}."
            )
    encoded = differentiable(codec, encoded, vectors, positions)
    layout = torch.contiguous_format
    tables = {name: x.clone(memory_format=layout) for name, x in encoded.tables.items()}
    decoder = type(codec)(**settings_of(codec))
    return Coding(vectors.shape[2], vectors.dtype, decoder, tables, channels), encoded


def likeness(coding: Coding | None) -> Hashable:
    """Entries can lie in one segment if this is equal for their codings."""
    if coding is None:
        return None
    joins = coding.codec is not None and coding.codec._joins_tables
    return coding.codec, id(coding.channels), *(() if joins else map(id, coding.tables.values()))


def _marked(channels: Tensor, count: int) -> Tensor:
    """`[H, 1, count]`: the indices of each head's channels."""
    return (~channels).argsort(dim=1, stable=True)[:, None, :count]
