"""Loads, stores and products that all parts of the Triton read kernel share."""

# mypy: disallow-untyped-defs=False
# Triton reads annotations as types of its own, so only its constants have one.

import triton
import triton.language as tl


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
