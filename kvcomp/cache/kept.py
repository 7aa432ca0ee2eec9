"""The entries that survived compression, packed end to end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain

import torch
from torch import Tensor

from kvcomp.cache.quantization import Coding, decode, encode


@dataclass(frozen=True, eq=False)
class Kept:
    """One layer's kept entries. Never written, so rows, forks and beams share one copy.

    Head `h` of context `s` owns `offsets[i]:offsets[i + 1]`, with `i = s * heads + h`,
    in position order.
    """

    keys: Tensor  # [N, D], or [N, C] with `channels`
    values: Tensor  # [N, D]
    positions: Tensor  # [N] int32
    offsets: Tensor  # [S * H + 1] int32
    lengths: tuple[int, ...]  # S * H; on the host, so that no step waits for the device
    heads: int
    notes: dict[str, Tensor] = field(default_factory=dict)  # each [N]: what a press noted
    channels: Tensor | None = None  # [S * H, D] bool: the C that narrowed keys still have
    coding: Coding | None = None  # if set, keys and values are rows of bytes

    @classmethod
    def build(
        cls, keys: Tensor, values: Tensor, positions: Tensor, lengths: Sequence[int], heads: int
    ) -> "Kept":
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=keys.device)
        return cls(keys, values, positions.int(), offsets, tuple(lengths), heads)

    @classmethod
    def pack(
        cls,
        keys: Tensor,
        values: Tensor,
        positions: Tensor,
        keep: Tensor,
        notes: dict[str, Tensor] | None = None,
    ) -> "Kept":
        """Copy out the entries of `[..., H, T, D]` tensors that `keep` `[..., H, T]` marks."""
        where, lengths = keep.flatten().nonzero()[:, 0], keep.sum(-1).flatten().tolist()

        def copied(tensor: Tensor) -> Tensor:
            # Detached, as an autograd graph would hold on to the evicted entries.
            return tensor.detach().flatten(0, keep.ndim - 1).index_select(0, where)

        kept = cls.build(copied(keys), copied(values), copied(positions), lengths, keep.shape[-2])
        return replace(kept, notes={name: copied(x).float() for name, x in (notes or {}).items()})

    @classmethod
    def join(cls, parts: Sequence["Kept"]) -> "Kept":
        """The contexts of all parts, in one buffer."""
        if len(parts) == 1:
            return parts[0]
        channels = [part.channels for part in parts if part.channels is not None]
        if len({(x.channels is None, x.keys.shape[1], x.coding) for x in parts}) > 1:
            parts, channels = [part.dense() for part in parts], []
        joined = cls.build(
            torch.cat([part.keys for part in parts]),
            torch.cat([part.values for part in parts]),
            torch.cat([part.positions for part in parts]),
            list(chain.from_iterable(part.lengths for part in parts)),
            parts[0].heads,
        )
        names = sorted({name for part in parts for name in part.notes})
        notes = {name: torch.cat([part._note(name) for part in parts]) for name in names}
        joined = replace(joined, notes=notes, coding=parts[0].coding)
        return replace(joined, channels=torch.cat(channels)) if channels else joined

    @property
    def contexts(self) -> int:
        return len(self.lengths) // self.heads

    @property
    def is_even(self) -> bool:
        return min(self.lengths) == max(self.lengths)

    @property
    def dtype(self) -> torch.dtype:
        return self.keys.dtype if self.coding is None else self.coding.dtype

    @property
    def sizes(self) -> tuple[int, int]:
        """Of a key and of a value, as the model sees them."""
        key, value = self.keys.shape[1], self.values.shape[1]
        if self.coding is not None:
            key, value = self.coding.key_size, self.coding.value_size
        return key if self.channels is None else self.channels.shape[1], value

    def context(self, index: int) -> "Kept":
        """One context, as a view of this buffer."""
        if self.contexts == 1:
            return self
        heads = slice(index * self.heads, (index + 1) * self.heads)
        start = sum(self.lengths[: heads.start])
        own = slice(start, start + sum(self.lengths[heads]))
        return replace(
            self._each_entry(lambda x: x[own]),
            offsets=self.offsets[heads.start : heads.stop + 1] - start,
            lengths=self.lengths[heads],
            channels=None if self.channels is None else self.channels[heads],
        )

    def select(self, indices: Sequence[int]) -> "Kept":
        """The given contexts, holding no memory for the others."""
        if list(indices) == list(range(self.contexts)):
            return self
        chosen = self.join([self.context(index) for index in indices])
        return chosen.to(self.keys.device, copy=len(indices) == 1)

    def to(self, device: torch.device, copy: bool = False) -> "Kept":
        return replace(
            self._each_entry(lambda x: x.to(device, copy=copy)),
            offsets=self.offsets.to(device),
            channels=None if self.channels is None else self.channels.to(device, copy=copy),
        )

    def narrowed(self, channels: Tensor) -> "Kept":
        """With only the key channels that `[S * H, D]` marks, equally many in each head."""
        keys = self.keys[self._per_entry(channels)].view(len(self.keys), int(channels[0].sum()))
        return replace(self, keys=keys, channels=channels)

    def quantized(self, bits: int | None) -> "Kept":
        if bits is None or self.coding is not None:
            return self
        coding = Coding(bits, self.dtype, self.keys.shape[1], self.values.shape[1])
        return replace(
            self, keys=encode(self.keys, bits), values=encode(self.values, bits), coding=coding
        )

    def dense(self) -> "Kept":
        """In the model's dtype, with zeros in any channels that were removed."""
        if self.coding is None and self.channels is None:
            return self
        keys, values = self.keys, self.values
        if (coding := self.coding) is not None:
            keys = decode(keys, coding.bits, coding.key_size, coding.dtype)
            values = decode(values, coding.bits, coding.value_size, coding.dtype)
        if self.channels is not None:
            columns = (~self.channels).argsort(dim=1, stable=True)[:, : keys.shape[1]]
            keys = keys.new_zeros(len(keys), self.sizes[0]).scatter_(
                1, self._per_entry(columns), keys
            )
        return replace(self, keys=keys, values=values, channels=None, coding=None)

    def padded(self) -> tuple[Tensor, Tensor, Tensor]:
        """Keys and values `[S, H, T, D]`, and positions, with -1 where a head starts late."""
        dense = self.dense()
        keys, values, positions = self._pad([dense.keys, dense.values, self.positions])
        if not self.is_even:
            positions = positions.masked_fill(self._slots()[1].view_as(positions), -1)
        return keys, values, positions.long()

    def padded_notes(self) -> dict[str, Tensor]:
        return dict(zip(self.notes, self._pad(list(self.notes.values())), strict=True))

    def _pad(self, tensors: list[Tensor]) -> list[Tensor]:
        if tensors and not self.is_even:
            slots = self._slots()[0]
            tensors = [tensor.index_select(0, slots) for tensor in tensors]
        shape = (self.contexts, self.heads, max(self.lengths))
        return [tensor.view(*shape, *tensor.shape[1:]) for tensor in tensors]

    def _slots(self) -> tuple[Tensor, Tensor]:
        """The entry to read for each slot of the padded view, and whether the slot is empty."""
        back = torch.arange(-max(self.lengths), 0, device=self.keys.device)
        slots = self.offsets[1:, None] + back
        return slots.flatten().clamp(min=0), slots < self.offsets[:-1, None]

    def _per_entry(self, by_head: Tensor) -> Tensor:
        return by_head.repeat_interleave(self.offsets.diff(), dim=0, output_size=len(self.keys))

    def _note(self, name: str) -> Tensor:
        missing = torch.full(self.positions.shape, torch.nan, device=self.keys.device)
        return self.notes.get(name, missing)

    def _each_entry(self, change: Callable[[Tensor], Tensor]) -> "Kept":
        return replace(
            self,
            keys=change(self.keys),
            values=change(self.values),
            positions=change(self.positions),
            notes={name: change(note) for name, note in self.notes.items()},
        )
