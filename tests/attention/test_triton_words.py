"""The ragged kernel's bit operations on every possible word, against plain arithmetic."""

import pytest
import torch

from kvcomp.cache.codecs import levels
from tests.support.triton_kernels import DEVICES

triton = pytest.importorskip("triton", reason="needs Triton; run `make triton`")
tl = pytest.importorskip("triton.language")
primitives = pytest.importorskip("kvcomp.attention.gpu.primitives")
centred, looked_up = primitives.centred, primitives.looked_up

pytestmark = [
    pytest.mark.parametrize("device", DEVICES),
    pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16]),
]


@triton.jit
def _convert(words, output, BITS: tl.constexpr, SHIFT: tl.constexpr, LEVELS: tl.constexpr):
    place = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    if LEVELS:
        numbers = looked_up(tl.load(words + place), BITS, SHIFT, output.dtype.element_ty)
    else:
        numbers = centred(tl.load(words + place), BITS, SHIFT, output.dtype.element_ty)
    tl.store(output + place, numbers)


def converted(words, device, dtype, *constants):
    output = torch.empty(len(words), dtype=dtype, device=device)
    _convert[(len(words) // 4096,)](words.to(torch.uint16).to(device), output, *constants)
    return output.cpu()


def every_word():
    """Shuffled, as two words share a register."""
    return torch.randperm(2**16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_are_centred_exactly(device, dtype, bits):
    words = every_word()
    for shift in (0, 4, 8, 12) if bits <= 4 else (0, 8):
        expected = words // 2**shift % 2**bits - 2 ** (bits - 1)
        assert torch.equal(converted(words, device, dtype, bits, shift, False).long(), expected)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_codes_become_their_levels(device, dtype, bits):
    words, table = every_word() & (2**bits - 1) * 0x1111, levels(bits, torch.device("cpu"))
    for shift in (0, 4, 8, 12):
        expected = table[words // 2**shift % 16].to(dtype)
        assert torch.equal(converted(words, device, dtype, bits, shift, True), expected)
