"""KIVI (arXiv 2402.02750)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import AnswerRounding, Codec, Encoded, HalfCodec, LayerView, check_count
from presses._arguments import OtherwiseSized


@dataclass
class KIVIPress(OtherwiseSized):
    """Evict nothing, but round keys channel by channel, and values token by token.

    Args:
        bits: The bits for each number: 2, 4 or 8.
        group_size: How many numbers share a lowest and a highest value, which are stored in 16
            bits.
        residual_length: The number of newest tokens that stay as they are. So do older ones, until
            they fill a group.
    """

    bits: int = 2
    group_size: int = 32
    residual_length: int = 128
    edits = True
    differs_from_paper = "longer residual"
    skips_encoded = True
    _sized_by = "its bits"

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in (2, 4, 8):
            raise ValueError(f"bits must be 2, 4 or 8; got {self.bits!r}.")
        check_count("group_size", self.group_size, least=1)
        check_count("residual_length", self.residual_length)

    @property
    def answer_rounding(self) -> AnswerRounding:
        return AnswerRounding(
            KIVIKeyCodec(self.bits, self.group_size),
            KIVIValueCodec(self.bits, self.group_size),
            recent=self.residual_length,
            group_size=self.group_size,
        )

    def compress(self, layer: LayerView) -> LayerView:
        rounding = self.answer_rounding
        due = rounding.due(layer.positions, layer.reachable & ~layer.encoded, layer.seen)
        return layer.encode(rounding.keys, rounding.values, where=due)


# Saved contexts hold the names and fields of these two, and mean what their `decode` does.


@dataclass(frozen=True)
class KIVIKeyCodec(Codec):
    """A group is one channel of `group_size` entries that follow each other in a head.

    The groups of all heads are listed together, so that a shorter head pays only for its own.
    `starts` `[groups]` has the place of each one's first entry, and `ends` is `[groups, D, 2]`.
    """

    bits: int
    group_size: int

    def encode(self, vectors: Tensor, positions: Tensor) -> Encoded:
        present = positions >= 0
        starts = _places(positions)[present & ((present.cumsum(1) - 1) % self.group_size == 0)]
        groups = _group_numbers(starts, positions)
        size, spare = vectors.shape[2], len(starts)  # the empty slots go to a spare group
        index = groups.where(present, spare).view(-1, 1).expand(-1, size)
        blank, lines = vectors.new_zeros(spare + 1, size), vectors.flatten(0, 1)
        low = blank.scatter_reduce(0, index, lines, "amin", include_self=False)
        high = blank.scatter_reduce(0, index, lines, "amax", include_self=False)
        ends = _ends(low[:spare], high[:spare])
        codes = _rounded(vectors, ends[groups], self.bits)
        return Encoded(codes, tables={"starts": starts, "ends": ends})

    def decode(self, encoded: Encoded, positions: Tensor, size: int) -> Tensor:
        starts, ends = encoded.tables["starts"], encoded.tables["ends"]
        if ends.shape != (len(starts), size, 2):  # as in a file that was edited
            raise ValueError(
                f"KIVI has {len(starts)} groups, but ends of shape {list(ends.shape)}."
            )
        return _restored(encoded.codes, ends[_group_numbers(starts, positions)], self.bits)

    def joined_tables(
        self, parts: Sequence[tuple[Mapping[str, Tensor], Tensor]]
    ) -> Mapping[str, Tensor] | None:
        """All the groups in one list, unless an entry would then be taken for another group's."""
        if len({tables["ends"].dtype for tables, _ in parts}) > 1:
            return None
        starts, order = torch.cat([tables["starts"] for tables, _ in parts]).sort()
        misplaced, first = [], 0
        for tables, positions in parts:
            own = first + _group_numbers(tables["starts"], positions)
            misplaced.append(
                ((order[_group_numbers(starts, positions)] != own) & (positions >= 0)).any()
            )
            first += len(tables["starts"])
        if torch.stack(misplaced).any():
            return None
        return {"starts": starts, "ends": torch.cat([tables["ends"] for tables, _ in parts])[order]}


@dataclass(frozen=True)
class KIVIValueCodec(Codec):
    """A group is `group_size` channels of one entry. The last group may be smaller."""

    bits: int
    group_size: int

    def encode(self, vectors: Tensor, positions: Tensor) -> Encoded:
        groups = vectors.split(self.group_size, dim=2)
        ends = torch.stack([_ends(x.amin(2), x.amax(2)) for x in groups], dim=2)
        codes = _rounded(vectors, self._by_channel(ends, vectors.shape[2]), self.bits)
        return Encoded(codes, scales=ends)

    def decode(self, encoded: Encoded, positions: Tensor, size: int) -> Tensor:
        assert encoded.scales is not None
        return _restored(encoded.codes, self._by_channel(encoded.scales, size), self.bits)

    def _by_channel(self, ends: Tensor, size: int) -> Tensor:
        return ends[:, :, torch.arange(size, device=ends.device) // self.group_size]


def _places(positions: Tensor) -> Tensor:
    """`[H, T]` numbers that rise with the head, and then with the position."""
    return torch.arange(len(positions), device=positions.device)[:, None] * 2**32 + positions


def _group_numbers(starts: Tensor, positions: Tensor) -> Tensor:
    return (torch.searchsorted(starts, _places(positions).contiguous(), right=True) - 1).clamp(0)


def _ends(low: Tensor, high: Tensor) -> Tensor:
    """`[..., 2]` in 16 bits, which is exact for a model in half precision."""
    return HalfCodec().encode(torch.stack([low, high], dim=-1), torch.empty(0)).codes


def _grid(ends: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    low, high = ends.float().unbind(-1)
    return low, (high - low) / (2**bits - 1)


def _rounded(vectors: Tensor, ends: Tensor, bits: int) -> Tensor:
    """The nearest steps between `ends` `[H, T, D, 2]`, packed from a byte's low bits up."""
    low, step = _grid(ends, bits)
    steps = (vectors - low) / step.clamp(min=torch.finfo(step.dtype).tiny)  # 0 in a constant group
    codes, shifts = steps.round().clamp(0, 2**bits - 1).byte(), _shifts(bits, vectors.device)
    codes = F.pad(codes, (0, -codes.shape[2] % len(shifts))).unflatten(2, (-1, len(shifts)))
    return (codes << shifts).sum(3, dtype=torch.uint8)


def _restored(packed: Tensor, ends: Tensor, bits: int) -> Tensor:
    low, step = _grid(ends, bits)
    codes = (packed[..., None] >> _shifts(bits, packed.device)) & (2**bits - 1)
    return low + codes.flatten(2)[..., : low.shape[2]] * step


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)
