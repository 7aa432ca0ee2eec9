"""Whether segments that were read from a file have the shapes that the kernels take on trust."""

import torch
from torch import Tensor

from kvcomp.cache.codecs.half import HalfCodec
from kvcomp.cache.codecs.min_max import MinMaxCodec
from kvcomp.cache.codecs.rotated import RotatedCodec
from kvcomp.cache.segment import SIDES, Segment, Segments


def is_consistent(layer: Segments) -> bool:
    return all(map(_is_whole, layer)) and len({(x.heads, x.sizes) for x in layer}) == 1


def _is_whole(segment: Segment) -> bool:
    entries = (sum(segment.lengths),)
    return (
        min(segment.lengths) >= 0
        and all(column.shape[:1] == entries for column in segment.columns.values())
        and segment.positions.dtype in (torch.int16, torch.int32)
        and all(x is None or x.shape == entries for x in (segment.positions, segment.bias))
        and all(_suits_its_codec(segment, side) for side in SIDES)
    )


def _suits_its_codec(segment: Segment, side: str) -> bool:
    """By comparison with one entry that the codec encodes now. No kernel reads another codec."""
    codes, coding = segment.columns[side], segment.codings.get(side)
    if coding is None or coding.codec is None:
        return codes.ndim == 2
    if type(coding.codec) not in (HalfCodec, MinMaxCodec, RotatedCodec):
        return True
    vectors = torch.zeros(segment.heads, 1, coding.size, dtype=coding.dtype)
    sample = coding.codec.encode(vectors, vectors[..., 0].long())
    tables = {
        "balance": vectors[:, 0].bfloat16(),
        "mean": vectors[:, 0].bfloat16(),
        **sample.tables,
    }
    return (
        _line(codes, 1) == _line(sample.codes, 2)
        and _line(segment.scales(side), 1) == _line(sample.scales, 2)
        and sample.tables.keys() <= coding.tables.keys() <= tables.keys()
        and all(
            (x.shape, x.dtype) == (tables[k].shape, tables[k].dtype)
            for k, x in coding.tables.items()
        )
    )


def _line(lines: Tensor | None, first_axis: int) -> tuple[torch.Size, bool] | None:
    """The shape of one entry's line, and whether it is floats, of which a kernel reads any kind."""
    return None if lines is None else (lines.shape[first_axis:], lines.is_floating_point())
