"""What the Triton kernels are built from: loads, stores, products, and unpacking codes.

Codes are unpacked from *words*: two neighbouring bytes of a line, as a uint16. Its low byte belongs
to an even channel, and its high byte to the next. Triton would spend an instruction on each word or
code, so those functions are written in PTX, and take a 32-bit register of two words at once. Which
two is the compiler's choice, so neither word's result may depend on the other.

`prmt d, a, b, s` picks each byte of `d` from the eight of `a` and `b`, by one hex digit of `s`.
`lop3 d, a, b, c, table` is any bitwise function of three arguments.
"""

# mypy: disallow-untyped-defs=False
# Triton reads annotations as types of its own, so only its constants have one.

import torch
import triton
import triton.language as tl

from kvcomp.cache.codecs import levels


def constants(numbers, names):
    """A kernel can read no global but a `constexpr`."""
    return [tl.constexpr(int(numbers[name])) for name in names.split()]


@triton.jit
def dot(left, right, added, UPCAST: tl.constexpr):
    """`left @ right + added` in float32. `added` may be None."""
    if UPCAST:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, added, input_precision="ieee")  # that concerns only float32


@triton.jit
def load_lines(lines, present, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """`[lines, WIDTH]`, with zeros beyond `SIZE` and for lines that are not present."""
    channel = tl.arange(0, WIDTH)[None, :]
    return tl.load(lines[:, None] + channel, present[:, None] & (channel < SIZE), 0)


@triton.jit
def store_lines(lines, block, live, first, SIZE: tl.constexpr):
    channel = first + tl.arange(0, block.shape[1])[None, :]
    tl.store(lines[:, None] + channel, block, live[:, None] & (channel < SIZE))


@triton.jit
def pointer(field, TYPE: tl.constexpr, MULTIPLE_OF: tl.constexpr = 1):
    # The hint is lost unless it is given in the very function that makes the pointer.
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(TYPE)), MULTIPLE_OF)


@triton.jit
def float_pointer(field, TYPE: tl.constexpr, MULTIPLE_OF: tl.constexpr = 1):
    """`TYPE` is an index into `FLOAT_TYPES`."""
    if TYPE == 1:
        floats = pointer(field, tl.float16, MULTIPLE_OF)
    elif TYPE == 2:
        floats = pointer(field, tl.bfloat16, MULTIPLE_OF)
    else:
        floats = pointer(field, tl.float32, MULTIPLE_OF)
    return floats


def _level_registers(bits: int, dtype: torch.dtype) -> tuple[int, ...]:
    """The lowest eight levels in four registers: two of their low bytes, then two of their high."""
    stored = bytes(levels(bits, torch.device("cpu"))[:8].to(dtype).view(torch.uint8).tolist())
    ordered = stored[::2].ljust(8, b"\0") + stored[1::2].ljust(8, b"\0")
    return tuple(int.from_bytes(ordered[i : i + 4], "little") for i in range(0, 16, 4))


MOST_LEVEL_BITS = tl.constexpr(4)  # that `looked_up` takes
_LEVELS = tl.constexpr(
    {
        (bits, dtype == torch.bfloat16): _level_registers(bits, dtype)
        for bits in range(2, MOST_LEVEL_BITS.value + 1)
        for dtype in (torch.float16, torch.bfloat16)
    }
)


@triton.jit
def insert_bits(into, source, mask, SHIFT: tl.constexpr):
    """`into`, with the bits that `mask` marks taken from `source >> SHIFT`. All are words.

    A negative `SHIFT` goes left. The bits that are shifted into a word are arbitrary.
    """
    return tl.inline_asm_elementwise(
        _insert_ptx(SHIFT), "=r,r,r,r", [into, source, mask], tl.uint16, is_pure=True, pack=2
    )


@triton.constexpr_function
def _insert_ptx(shift):
    return f"""{{
        .reg .b32 moved;
        {"shr" if shift >= 0 else "shl"}.b32 moved, $2, {abs(shift)};
        lop3.b32 $0, $3, moved, $1, 0xca;  // a ? b : c
    }}"""


@triton.jit
def centred(words, BITS: tl.constexpr, SHIFT: tl.constexpr, TYPE: tl.constexpr):
    """`code - 2^(BITS - 1)` exactly, of the codes that begin at bit `SHIFT` of each word."""
    ptx: tl.constexpr = _centred_ptx(BITS, SHIFT, tl.bfloat16 == TYPE)
    floats = tl.inline_asm_elementwise(ptx, "=r,r", [words], tl.uint16, is_pure=True, pack=2)
    return floats.to(TYPE, bitcast=True)


@triton.constexpr_function
def _centred_ptx(bits, shift, is_bfloat16):
    """The last bit of 128 in bfloat16, or of 1024 in float16, is worth 1. A code is put there."""
    kind, base, one = ("bf16x2", 0x4300, 0x3F80) if is_bfloat16 else ("f16x2", 0x6400, 0x3C00)
    twice, minus_base = 0x10001, 0x8000 | base
    if is_bfloat16 and bits == 8:  # only seven fit, so the eighth chooses between -256 and -128
        mask = 0x7F
        offset = f"lop3.b32 offset, code, {0x80 * twice}, {(minus_base | 0x80) * twice}, 0x6a;"
    else:
        mask, offset = 2**bits - 1, f"mov.b32 offset, {(minus_base + 2 ** (bits - 1)) * twice};"
    return f"""{{
        .reg .b32 code, one, offset;
        shr.b32 code, $1, {shift};
        {offset}
        lop3.b32 code, code, {mask * twice}, {base * twice}, 0xea;  // a & b | c
        mov.b32 one, {one * twice};
        fma.rn.{kind} $0, code, one, offset;
    }}"""


@triton.jit
def looked_up(words, BITS: tl.constexpr, SHIFT: tl.constexpr, TYPE: tl.constexpr):
    """The levels of the codes that begin at bit `SHIFT`. Each four bits must be a code, or 0."""
    ptx: tl.constexpr = _look_up_ptx(BITS, SHIFT, tl.bfloat16 == TYPE, _LEVELS)
    floats = tl.inline_asm_elementwise(ptx, "=r,r", [words], tl.uint16, is_pure=True, pack=2)
    return floats.to(TYPE, bitcast=True)


@triton.constexpr_function
def _look_up_ptx(bits, shift, is_bfloat16, tables):
    """The codes are the digits by which `prmt` picks the levels' low bytes, and their high bytes.

    That serves two shifts at once, and the assembler keeps one copy of what they have in common.
    """
    low_0, low_1, high_0, high_1 = tables[bits, is_bfloat16]
    byte, half = shift // 8, shift // 4 % 2
    mirror, negate = "", ""
    if bits == 4:  # `prmt` has room for eight levels. Level c from 8 on is minus level 15 - c.
        mirror = """
            shr.b32 flip, $1, 3;
            and.b32 flip, flip, 0x11111111;
            mul.lo.u32 flip, flip, 7;
            lop3.b32 index, $1, flip, 0x77777777, 0x28;  // (a ^ b) & c
        """
        negate = f"""
            shl.b32 signs, $1, 4;
            prmt.b32 signs, signs, $1, {0x7351 if byte else 0x6240:#x};
            lop3.b32 high, signs, 0x80808080, high, 0x6a;  // a & b ^ c
        """
    return f"""{{
        .reg .b32 index, flip, signs, low, high;
        mov.b32 index, $1;
        {mirror}
        prmt.b32 index, index, 0, {0x31 if byte else 0x20:#x};
        prmt.b32 low, {low_0}, {low_1}, index;
        prmt.b32 high, {high_0}, {high_1}, index;
        {negate}
        prmt.b32 $0, low, high, {0x7351 if half else 0x6240:#x};
    }}"""
