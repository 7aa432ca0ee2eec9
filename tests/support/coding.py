"""Presses that encode entries and give them a bias, and a codec that kvcomp does not have."""

from dataclasses import dataclass, field

import torch

import kvcomp
from kvcomp import HalfCodec, MinMaxCodec, RotatedCodec
from tests.support.runs import headwise


@dataclass(frozen=True)
class ByChannelCodec(kvcomp.Codec):
    """Whole steps, with a step for each channel of each run of `run` positions."""

    run: int = 16

    def encode(self, vectors, positions):
        runs = positions.clamp(min=0)[..., None].expand_as(vectors) // self.run
        steps = vectors.new_zeros(len(vectors), int(runs.max()) + 1, vectors.shape[2])
        steps = steps.scatter_reduce(1, runs, vectors.abs(), "amax").clamp(min=1e-3) / 100
        codes = (vectors / steps.gather(1, runs)).round().to(torch.int8)
        return kvcomp.Encoded(codes, tables={"steps": steps})

    def decode(self, encoded, positions, size):
        runs = positions.clamp(min=0)[..., None].expand(-1, -1, size) // self.run
        return encoded.codes * encoded.tables["steps"].gather(1, runs)


def balanced(layer, bits):
    heads, _, size = layer.keys.shape
    balance = torch.linspace(0.5, 2, heads * size, device=layer.keys.device).view(heads, size)
    return RotatedCodec(bits, balance=balance)


def with_bias(layer, dtype=torch.float32):
    return layer.edit(bias=(layer.positions * 0.7 + layer.index).sin().to(dtype) * 2)


def mixed(layer):
    """Four segments: plain, 16-bit, min-max keys alone, and rotated."""
    kind = torch.where(layer.encoded, 0, layer.positions % 5)
    layer = layer.encode(HalfCodec(), HalfCodec(), where=kind == 1)
    layer = layer.encode(keys=MinMaxCodec(3), where=kind == 2)
    return layer.encode(balanced(layer, 5), RotatedCodec(2, center=False), where=kind >= 3)


STEPS = {
    "bias": with_bias,
    "half": lambda x: x.encode(HalfCodec(), HalfCodec()),
    "rotated": lambda x: x.encode(balanced(x, 4), RotatedCodec(3)),
    "mixed": lambda x: with_bias(mixed(x), torch.float16),
    "own": lambda x: with_bias(x.encode(ByChannelCodec(), MinMaxCodec(8))),
    "narrow": lambda x: x.keep_channels(
        x.keys.new_ones(x.keys.shape[::2]).cumsum(1) % 4 > 0
    ).encode(RotatedCodec(6), where=x.positions % 2 == 0),
}


@dataclass
class Encoding(kvcomp.Press):
    """Evicts by head, and then takes one of the `STEPS`. `left` has the views that it gave last."""

    step: str
    ratio: float = 0.4
    left: dict = field(default_factory=dict)
    edits = True

    def compress(self, layer):
        self.left[layer.index] = STEPS[self.step](headwise(self.ratio).compress(layer))
        return self.left[layer.index]
