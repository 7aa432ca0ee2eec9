"""Reading a saved context of version 1 as one of version 2. No entry is rounded again.

Version 1 has one segment for each layer, under `kept.<layer>.`. With `bits`, a key or a value is a
line of bytes: its codes, and then a float32 scale and zero point for each group of channels. An
odd size is padded by one channel. At 4 bits, the first half of the channels is in the high nibbles.
"""

from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.codecs import Encoded, MinMaxCodec, codec_as_json, codec_for_bits, pack_bits
from kvcomp.cache.segment import SIDES, narrow_positions


class PaddedMinMaxCodec(MinMaxCodec):
    """For sizes such as 127, which version 1 padded and then cut into groups of 64 channels."""

    def decode(self, encoded: Encoded, positions: Tensor, size: int) -> Tensor:
        return super().decode(encoded, positions, size + 1)[..., :size]


def upgraded(
    tensors: dict[str, Tensor], header: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    new, codings = {}, dict[str, dict[str, Any]]()
    for key, tensor in tensors.items():
        if not key.startswith("kept."):
            new[key] = tensor
            continue
        _, layer, name = key.split(".", 2)
        own, place = codings.setdefault(layer, {}), f"kept.{layer}.0."
        if name in SIDES and layer in header["sizes"]:
            size, bits = header["sizes"][layer][SIDES.index(name)], header["bits"]
            codes, ends = _codes_and_ends(tensor, bits, size)
            codec = codec_for_bits(bits)
            if size % 2 and ends.shape[1] > 1:
                codec = PaddedMinMaxCodec(bits, exact_ends=True)
            else:
                codes = codes[:, :size]
            new[place + name], new[f"{place}{name}.scales"] = pack_bits(codes, bits), ends
            own[name] = {"size": size, "codec": codec_as_json(codec)}
        elif name == "channels":
            new[place + "keys.channels"] = tensor
            own.setdefault("keys", {"size": int(tensor[0].sum()), "codec": None})
        elif name == "positions":
            new[place + name] = narrow_positions(tensor, len(tensors["ids"]))
        else:
            new[place + name] = tensor
    segments = {layer: [own] for layer, own in codings.items()}
    return new, header | {"segments": segments, "aliases": {}}


def _codes_and_ends(lines: Tensor, bits: int, size: int) -> tuple[Tensor, Tensor]:
    code_bytes = (size + size % 2) * bits // 8
    codes, numbers = lines[:, :code_bytes], lines[:, code_bytes:]
    if bits == 4:
        codes = torch.cat([codes >> 4, codes & 15], dim=1)
    numbers = numbers.clone(memory_format=torch.contiguous_format).view(torch.float32)
    scale, zero = numbers[:, 0::2], numbers[:, 1::2]  # a vector is (code - zero) * scale
    ends = torch.stack([-zero * scale, (2**bits - 1 - zero) * scale], dim=2)
    return codes, ends
