"""Rounding the entries of questions and answers as they age, as a press rounded the context's."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.codecs import (
    CODECS_BY_HEAD,
    Codec,
    HalfCodec,
    MinMaxCodec,
    RotatedCodec,
    codec_as_json,
    codec_from_json,
)
from kvcomp.cache.coding import Codes
from kvcomp.cache.dense import KeptEntries, unpack
from kvcomp.cache.layers import Layers, Slab
from kvcomp.cache.segment import SIDES, TAIL_LIMIT, Segment
from kvcomp.cache.stack import SegmentStack
from kvcomp.errors import UnsupportedError

_SHORTEST_INTERVAL = 32


@dataclass(frozen=True)
class AnswerRounding:
    """How the entries that follow a context are rounded, as a question and its answer grow.

    A press returns one from [`answer_rounding`][kvcomp.Press.answer_rounding]. Entries are rounded
    every 256 tokens, or every `recent` tokens if that is fewer. With no codec, nothing is rounded.

    Args:
        keys: The codec for keys.
        values: The codec for values.
        recent: The number of newest tokens that stay as they are.
        group_size: A head's entries wait until they make a multiple of this many.
        start: Entries before this position stay as they are.
    """

    keys: Codec | None = None
    values: Codec | None = None
    _: KW_ONLY
    recent: int = 0
    group_size: int = 1
    start: int = 0

    def __post_init__(self) -> None:
        for name, least in (("recent", 0), ("group_size", 1), ("start", 0)):
            if type(count := getattr(self, name)) is not int or count < least:
                raise ValueError(f"{name} must be a whole number from {least} up; got {count!r}.")

    def __bool__(self) -> bool:
        return self.keys is not None or self.values is not None

    def due(self, positions: Tensor, waiting: Tensor, seen: int) -> Tensor:
        """Return a mask `[H, T]` of the `waiting` entries to round after `seen` tokens."""
        old = waiting & (positions >= self.start) & (positions < seen - self.recent)
        if self.group_size == 1:
            return old
        return old & (
            old.cumsum(1) <= old.sum(1, keepdim=True) // self.group_size * self.group_size
        )


NO_ROUNDING = AnswerRounding()


def rounding_like(stack: SegmentStack, seen: int, bits: int | None) -> AnswerRounding:
    """For a press that declares none: each side as most of the context's entries are stored."""
    found: dict[str, Any] = {}
    for side in SIDES:
        counts: Counter[Codec | None] = Counter()
        for segment in stack.all_segments():
            coding = segment.codings.get(side)
            counts[None if coding is None else coding.codec] += len(segment.keys)
        [(codec, _)] = counts.most_common(1)
        is_of_bits = isinstance(codec, MinMaxCodec) and codec.bits == bits
        found[side] = None if is_of_bits or type(codec) is HalfCodec else codec
    return AnswerRounding(**found, start=seen)


def interval_of(rounding: AnswerRounding, bits: int | None) -> int | None:
    """The tokens between two roundings of a row's entries. None if nothing rounds them."""
    if rounding and rounding.recent:
        return min(max(rounding.recent, _SHORTEST_INTERVAL), TAIL_LIMIT)
    return TAIL_LIMIT if rounding or bits else None


def reaches_into(rounding: AnswerRounding, stack: SegmentStack, seen: int) -> bool:
    """Whether a context of `seen` tokens may hold entries that are still to be rounded."""
    return bool(rounding) and rounding.start < seen and _waiting(stack.all_segments()) > 0


def aged(
    stack: SegmentStack, rounding: AnswerRounding, seen: int, earlier: Sequence[SegmentStack] = ()
) -> SegmentStack | None:
    """With the entries rounded that are due after `seen` tokens, or None if none are.

    `earlier` has the other stacks that the same row reads.
    """
    if not rounding:
        return None
    codecs = [x for x in (rounding.keys, rounding.values) if x is not None]
    _check_whole(codecs)
    balanced, slabs = _balanced_codecs(rounding, [*earlier, stack]), list[Slab]()
    by_head = not balanced and all(type(x) in CODECS_BY_HEAD for x in codecs)
    for slab in (stack := stack.copied_out()).layers.slabs:
        if not _waiting([slab.segment]):
            slabs.append(slab)
        elif by_head:
            slabs += _aged_slab(slab, rounding, seen)
        else:  # the codec's tables are for one layer
            for layer, [segment] in Layers([slab]).items():
                own = replace(rounding, **balanced.get(layer, {}))
                slabs += _aged_slab(Slab((layer,), segment), own, seen)
    if _waiting(x.segment for x in slabs) == _waiting(stack.all_segments()):
        return None
    return SegmentStack(Layers(slabs).joined())


def _waiting(segments: Iterable[Segment]) -> int:
    """The number of entries that no codec has rounded."""
    return sum(len(x.keys) for x in segments if not any(map(x.is_encoded, SIDES)))


def _balanced_codecs(
    rounding: AnswerRounding, stacks: Sequence[SegmentStack]
) -> dict[int, dict[str, Any]]:
    """By layer and side: a rotated codec with its own balance, or else that of the row's entries.

    The balance of narrowed keys does not fit new ones, which have all channels.
    """
    found: dict[int, dict[str, Any]] = {}
    for side in SIDES:
        if type(codec := getattr(rounding, side)) is not RotatedCodec:
            continue
        for slab in (slab for stack in stacks for slab in stack.layers.slabs):
            coding = slab.segment.codings.get(side)
            if codec.balance is not None:
                balances = [codec.balance] * len(slab.layers)
            elif coding and coding.codec == codec and coding.channels is None:
                table = coding.tables.get("balance")
                balances = [] if table is None else list(table.split(slab.heads))
            else:
                continue
            for layer, balance in zip(slab.layers, balances, strict=False):
                found.setdefault(layer, {})[side] = replace(codec, balance=balance)
    return found


def _check_whole(codecs: list[Codec]) -> None:
    """A codec that comes from a stored context has lost the fields that only `encode` sees."""
    for codec in (x for x in codecs if type(x) is not RotatedCodec):
        for lost in (x.name for x in fields(codec) if not x.compare):
            raise UnsupportedError(
                f"The entries of a long answer cannot be rounded by {type(codec).__name__}, as its "
                f"`{lost}` is not stored. Give the press an `answer_rounding` with another codec, "
                "or kvcomp.AnswerRounding() to leave answers as they are."
            )


def _aged_slab(slab: Slab, rounding: AnswerRounding, seen: int) -> list[Slab]:
    layer = unpack([slab.segment])
    present = layer.positions >= 0
    due = rounding.due(layer.positions, present, seen)
    if rounding.keys is not None:
        codes, keys = Codes().extended(
            rounding.keys, layer.keys, layer.positions, due, "keys", _raise_if_any, layer.channels
        )
        layer = replace(layer, keys=keys, key_codes=codes)
    if rounding.values is not None:
        codes, values = Codes().extended(
            rounding.values, layer.values, layer.positions, due, "values", _raise_if_any
        )
        layer = replace(layer, values=values, value_codes=codes)
    [slabs] = KeptEntries(layer, present, slab.segment.lengths, slab.layers, 1, seen).packed()
    return slabs


def _raise_if_any(faults: Tensor, message: str) -> None:
    if torch.any(faults):
        raise ValueError(message)


def as_json(rounding: AnswerRounding) -> dict[str, Any]:
    return {k: codec_as_json(x) if isinstance(x, Codec) else x for k, x in vars(rounding).items()}


def from_json(saved: dict[str, Any]) -> AnswerRounding:
    own: dict[str, Any] = {
        k: codec_from_json(x) if isinstance(x, dict) else x for k, x in saved.items()
    }
    return AnswerRounding(**own)
