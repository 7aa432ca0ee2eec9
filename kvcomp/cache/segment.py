"""A segment: entries of one layer, packed head after head, and never written again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from kvcomp.cache.quantization import Coding
from kvcomp.cache.transfer import marked, upload

_NOTE = "notes."


@dataclass(frozen=True, eq=False)
class Segment:
    """Head `h` owns the entries `indptr[h]:indptr[h + 1]`, in position order.

    `columns` is one table with a line for each entry. Selecting, moving, measuring and saving
    treat all columns alike, so there is room for another, such as a logit bias.

    - `keys`: `[N, D]`, or `[N, C]` with `channels`
    - `values`: `[N, D]`
    - `positions`: `[N]` int32, in the original text
    - `notes.<name>`: `[N]` float32, a number that a press noted for each entry
    """

    columns: dict[str, Tensor]
    indptr: Tensor  # [H + 1] int32
    lengths: tuple[int, ...]  # of the heads; on the host, so that no step waits for the device
    channels: Tensor | None = None  # [H, D] bool: the C channels that narrowed keys still have
    coding: Coding | None = None  # if set, keys and values are lines of bytes

    @classmethod
    def of(cls, columns: dict[str, Tensor], lengths: Sequence[int]) -> "Segment":
        indptr = upload([0, *accumulate(lengths)], columns["keys"].device, torch.int32)
        return cls(columns, indptr, tuple(lengths))

    @classmethod
    def pack(
        cls,
        keys: Tensor,
        values: Tensor,
        positions: Tensor,
        keep_mask: Tensor | None = None,
        notes: dict[str, Tensor] | None = None,
        lengths: Sequence[int] | None = None,
    ) -> "Segment":
        """Copy out the entries of `[H, T, ...]` tensors that `keep_mask` `[H, T]` marks, or all.

        `lengths`, what the mask marks in each head, saves a wait for the device.
        """
        columns = {"keys": keys, "values": values, "positions": positions.int()}
        columns |= {_NOTE + name: note.float() for name, note in (notes or {}).items()}
        # Detached, as an autograd graph would hold on to the evicted entries.
        columns = {name: column.detach() for name, column in columns.items()}
        if keep_mask is None:
            layout = torch.contiguous_format
            copies = {k: x.clone(memory_format=layout).flatten(0, 1) for k, x in columns.items()}
            return cls.of(copies, [keys.shape[1]] * len(keys))
        lengths = lengths or keep_mask.sum(1).tolist()
        kept = marked(keep_mask.flatten(), sum(lengths))
        copies = {k: x.flatten(0, 1).index_select(0, kept) for k, x in columns.items()}
        return cls.of(copies, lengths)

    @property
    def keys(self) -> Tensor:
        return self.columns["keys"]

    @property
    def values(self) -> Tensor:
        return self.columns["values"]

    @property
    def positions(self) -> Tensor:
        return self.columns["positions"]

    @property
    def heads(self) -> int:
        return len(self.lengths)

    @property
    def is_even(self) -> bool:
        """Whether all heads hold equally many entries."""
        return min(self.lengths) == max(self.lengths)

    @property
    def is_plain(self) -> bool:
        """Whether keys and values are stored as the model reads them."""
        return self.coding is None and self.channels is None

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

    def tensors(self) -> Iterator[Tensor]:
        yield from self.columns.values()
        yield self.indptr
        if self.channels is not None:
            yield self.channels

    def select(self, keep_mask: Tensor, lengths: Sequence[int] | None = None) -> "Segment":
        """A copy of the entries that `keep_mask` `[N]` marks: `lengths` in each head, if known."""
        kept = keep_mask.nonzero()[:, 0] if lengths is None else marked(keep_mask, sum(lengths))
        indptr = torch.searchsorted(kept, self.indptr.long()).int()
        columns = {name: column.index_select(0, kept) for name, column in self.columns.items()}
        lengths = tuple(lengths or indptr.diff().tolist())
        return replace(self, columns=columns, indptr=indptr, lengths=lengths)

    def with_notes(self, notes: dict[str, Tensor]) -> "Segment":
        return replace(self, columns=self.columns | {_NOTE + k: x for k, x in notes.items()})

    def to(self, device: torch.device) -> "Segment":
        if self.keys.device == device:
            return self
        return replace(
            self,
            columns={name: column.to(device) for name, column in self.columns.items()},
            indptr=self.indptr.to(device),
            channels=None if self.channels is None else self.channels.to(device),
        )

    def narrowed(self, channels: Tensor) -> "Segment":
        """With only the key channels that `[H, D]` marks, equally many in each head."""
        keys = self.keys[self._per_entry(channels)].view(len(self.keys), int(channels[0].sum()))
        return replace(self, columns={**self.columns, "keys": keys}, channels=channels)

    def quantized(self, bits: int | None) -> "Segment":
        if bits is None or self.coding is not None:
            return self
        coding = Coding(bits, self.dtype, self.keys.shape[1], self.values.shape[1])
        keys, values = coding.encode(self.keys, self.values)
        return replace(
            self, columns={**self.columns, "keys": keys, "values": values}, coding=coding
        )

    def plain(self) -> "Segment":
        """In the model's dtype, with zeros in any channels that were removed."""
        if self.is_plain:
            return self
        keys, values = self.keys, self.values
        if self.coding is not None:
            keys, values = self.coding.decode(keys, values)
        if self.channels is not None:
            channels = (~self.channels).argsort(dim=1, stable=True)[:, : keys.shape[1]]
            wide = keys.new_zeros(len(keys), self.sizes[0])
            keys = wide.scatter_(1, self._per_entry(channels), keys)
        columns = {**self.columns, "keys": keys, "values": values}
        return replace(self, columns=columns, channels=None, coding=None)

    def padded(self) -> tuple[Tensor, Tensor, Tensor]:
        """Keys and values `[H, T, D]`, and positions, which are -1 where a head starts late."""
        plain = self.plain()
        keys, values, positions = self.pad([plain.keys, plain.values, self.positions])
        if not self.is_even:
            positions = positions.masked_fill(self._slots()[1], -1)
        return keys, values, positions.long()

    def padded_notes(self) -> dict[str, Tensor]:
        notes = {k.removeprefix(_NOTE): x for k, x in self.columns.items() if k.startswith(_NOTE)}
        return dict(zip(notes, self.pad(list(notes.values())), strict=True))

    def pad(self, columns: list[Tensor]) -> list[Tensor]:
        """Columns `[N, ...]` as `[H, T, ...]`. An empty slot repeats some other entry."""
        if columns and not self.is_even:
            slots = self._slots()[0]
            columns = [column.index_select(0, slots) for column in columns]
        return [x.view(self.heads, max(self.lengths), *x.shape[1:]) for x in columns]

    def _slots(self) -> tuple[Tensor, Tensor]:
        """The entry to read for each slot of the padded view, and whether the slot is empty."""
        back = torch.arange(-max(self.lengths), 0, device=self.keys.device)
        slots = self.indptr[1:, None] + back
        return slots.flatten().clamp(min=0), slots < self.indptr[:-1, None]

    def _per_entry(self, by_head: Tensor) -> Tensor:
        return by_head.repeat_interleave(self.indptr.diff(), dim=0, output_size=len(self.keys))
