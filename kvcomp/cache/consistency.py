"""Whether segments that were read from a file are what the kernels take on trust.

A kernel reads a segment by its address. So a tensor of another dtype or shape gives no error
there, only wrong numbers.
"""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.codecs import CODECS_BY_HEAD, BalancedMinMaxCodec, RotatedCodec
from kvcomp.cache.coding import Coding
from kvcomp.cache.segment import SIDES, Segment, Segments

FLOATS = (torch.float16, torch.bfloat16, torch.float32)  # a kernel reads any of these
_COLUMNS = {*SIDES, *(f"{side}.scales" for side in SIDES), "positions", "bias"}
_TILE = 4096  # entries of each head that are decoded at a time


def require(holds: Any, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def form(tensor: Tensor | None) -> str:
    if tensor is None:
        return "missing"
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def check_layer(layer: Segments, tokens: int, dtype: torch.dtype) -> None:
    """Raise a ValueError that names the first fault. `dtype` is the model's."""
    require(layer, "it has no segment")
    for segment in layer:
        _check_columns(segment)
        _check_positions(segment, tokens)
        for side in SIDES:
            _check_side(segment, side, dtype)
    shapes = {(x.heads, *x.sizes) for x in layer}
    require(len(shapes) == 1, f"its segments differ in their heads or sizes: {sorted(shapes)}")


def _check_columns(segment: Segment) -> None:
    entries = sum(segment.lengths)
    require(min(segment.lengths) >= 0, "a head's length is negative")
    require(segment.codings.keys() <= set(SIDES), "only keys and values can have a coding")
    for name, column in segment.columns.items():
        is_note = name.startswith("notes.")
        require(name in _COLUMNS or is_note, f"`{name}` is no part of a segment")
        fault = f"`{name}` is {form(column)}, and its heads hold {entries} entries"
        is_flat = is_note or name in ("positions", "bias")
        require((column.shape if is_flat else column.shape[:1]) == (entries,), fault)
        require(not is_note or column.dtype == torch.float32, f"`{name}` is {form(column)}")
    if (bias := segment.bias) is not None:
        require(bias.dtype in FLOATS, f"`bias` is {form(bias)}")
        _check_finite("bias", bias)


def _check_positions(segment: Segment, tokens: int) -> None:
    """Entries that a press has added share a position, so they need not rise strictly."""
    positions = segment.positions
    require(positions.dtype in (torch.int16, torch.int32), f"`positions` is {form(positions)}")
    for head in filter(len, positions.int().split(list(segment.lengths))):
        require((head.diff() >= 0).all(), "a head's positions are not in order")
        first, last = int(head[0]), int(head[-1])
        fault = f"positions run from {first} to {last}, and the context has {tokens} tokens"
        require(first >= 0 and last < tokens, fault)


def _check_side(segment: Segment, side: str, dtype: torch.dtype) -> None:
    codes, coding = segment.columns[side], segment.codings.get(side)
    if coding is not None:
        require(type(coding.size) is int and coding.size >= 0, f"the size of `{side}` is no count")
        _check_channels(segment, side, coding)
    if coding is None or coding.codec is None:
        is_plain = codes.ndim == 2 and codes.dtype in (*FLOATS, dtype)
        fits = is_plain and (coding is None or codes.shape[1] == coding.size)
        require(fits, f"`{side}` is {form(codes)}, and has no codec")
        has_more = segment.scales(side) is not None or (coding is not None and coding.tables)
        require(not has_more, f"`{side}` has scales or tables, and no codec")
        _check_finite(side, codes)
    elif type(coding.codec) in CODECS_BY_HEAD:
        _check_as_if_encoded_now(segment, side, coding)
    else:
        _check_whole_numbers(segment, side, coding)
        _check_decodes(segment, side, coding)


def _check_channels(segment: Segment, side: str, coding: Coding) -> None:
    if (mask := coding.channels) is not None:
        fits = mask.dtype == torch.bool and mask.ndim == 2 and len(mask) == segment.heads
        require(
            side == "keys" and fits and (mask.sum(1) == coding.size).all(),
            f"`{side}.channels` is {form(mask)}, and must mark {coding.size} channels in each of "
            f"{segment.heads} heads",
        )


def _check_as_if_encoded_now(segment: Segment, side: str, coding: Coding) -> None:
    """For the codecs that kernels read in place: by comparison with one entry of each head."""
    assert coding.codec is not None
    vectors = torch.zeros(segment.heads, 1, coding.size, dtype=coding.dtype)
    sample = coding.codec.encode(vectors, vectors[..., 0].long())
    lines = {side: sample.codes, f"{side}.scales": sample.scales}
    for name, expected in lines.items():
        found, line = segment.columns.get(name), None if expected is None else expected[0, 0]
        fault = f"`{name}` is {form(found)}, and a line of it is {form(line)} under {coding.codec}"
        require((found is None) == (line is None), fault)
        if found is not None and line is not None:
            # A half-precision model's 16-bit entries are read as its own.
            is_own = name == side and coding.dtype.itemsize == 2
            kinds = FLOATS if line.dtype in FLOATS and not is_own else (line.dtype,)
            require(found.shape[1:] == line.shape and found.dtype in kinds, fault)
            _check_finite(name, found)
    tables = dict(sample.tables)
    by_channel = vectors[:, 0].bfloat16()  # `encode` makes no such table of its own accord
    if isinstance(coding.codec, BalancedMinMaxCodec):
        tables |= {"mean": by_channel, "balance": by_channel}
    elif isinstance(coding.codec, RotatedCodec) and "balance" in coding.tables:
        tables["balance"] = by_channel
    for name in sorted(tables.keys() | coding.tables.keys()):
        given, wanted = form(coding.tables.get(name)), form(tables.get(name))
        fault = f"`{side}.tables.{name}` is {given}, and is {wanted} under {coding.codec}"
        require(given == wanted, fault)
        _check_finite(f"{side}.tables.{name}", coding.tables[name])
    if "balance" in tables:
        require(coding.tables["balance"].all(), f"`{side}.tables.balance` holds a 0")


def _check_whole_numbers(segment: Segment, side: str, coding: Coding) -> None:
    """Indices that were made floats may still decode, to the wrong vectors."""
    assert coding.codec is not None
    if not all(x.compare for x in fields(coding.codec)):  # a file lacks what `encode` needs
        return
    vectors = torch.linspace(-1, 1, segment.heads * coding.size, dtype=coding.dtype)
    vectors = vectors.view(segment.heads, 1, coding.size)
    try:
        sample = coding.codec.encode(vectors, torch.zeros(segment.heads, 1, dtype=torch.long))
    except Exception:  # it may need more than one entry, and is then judged by what it decodes
        return
    pairs = {side: (segment.columns[side], sample.codes)}
    for name in coding.tables.keys() & sample.tables.keys():
        pairs[f"{side}.tables.{name}"] = coding.tables[name], sample.tables[name]
    for name, (found, made) in pairs.items():
        is_alike = found.is_floating_point() == made.is_floating_point()
        require(is_alike, f"`{name}` is {form(found)}, and {coding.codec} makes {made.dtype}")


def _check_decodes(segment: Segment, side: str, coding: Coding) -> None:
    """No kernel reads any other codec, and only the codec knows what its tensors must be."""
    for _, tile in segment.tiles(_TILE) if len(segment.keys) else ():
        fault = f"{coding.codec} cannot decode `{side}`"
        try:
            vectors = tile.padded()[SIDES.index(side)]
        except Exception as error:  # the codec's own code may raise anything
            raise ValueError(f"{fault}: {error!r}") from error
        fits = vectors.shape == (tile.heads, max(tile.lengths), coding.full_size)
        require(fits and vectors.isfinite().all(), f"{fault} to finite vectors of {coding.size}")


def _check_finite(name: str, tensor: Tensor) -> None:
    require(not tensor.is_floating_point() or tensor.isfinite().all(), f"`{name}` is not finite")
