"""Attention over selected entries on a GPU: two launches for a whole batch, and no wait.

`selected_kernel.py` loads only the chosen entries, from where they are stored. The launches depend
on nothing but shapes and storages, so a CUDA graph can replay them on other rows and pages.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from kvcomp.attention import selected
from kvcomp.attention.gpu import samples, triton_launch
from kvcomp.attention.gpu.ragged import rotated_tables
from kvcomp.attention.gpu.tables import PROGRAMS, SMALL_TILE, variant_for
from kvcomp.attention.gpu.triton_launch import block_width
from kvcomp.attention.plan import ceil_div
from kvcomp.attention.selected import SelectedInput
from kvcomp.cache.addresses import Format, format_of, key_coding, value_coding

_LARGEST_SIZE = 512
_BLOCK = 64  # a query's slots are dealt to its splits in blocks of this many
_LIKELY_RECENT = 1024  # only the device knows how many there are; more make each split longer


def handles(inputs: SelectedInput) -> bool:
    """Whether the kernel can read these entries. A new variant is compiled and checked first."""
    if (
        torch.compiler.is_compiling()
        or inputs.stored.lines is None
        or inputs.needs_derivative
        or _widest(inputs) > _LARGEST_SIZE
    ):
        return False
    constants, device = _constants(inputs), inputs.queries.device
    variant = inputs.queries.dtype, inputs.tail_keys.dtype, *constants.values()
    absent = inputs.rule.sinks is None, inputs.added is None, inputs.products is None
    compare = partial(samples.selected_ours_and_expected, inputs, constants["STORAGES"])
    checks = (
        ("Triton selected read", (*variant, *absent), partial(compare, attend, selected.attend)),
        ("Triton selected logits", variant, partial(compare, logits, selected.logits)),
    )
    return all(triton_launch.passes_first_use(name, x, device, way) for name, x, way in checks)


def attend(inputs: SelectedInput) -> Tensor:
    """As `selected.attend`."""
    queries, sinks = inputs.queries, inputs.rule.sinks
    (rows, heads, group, count, _), size = queries.shape, inputs.tail_values.shape[3]
    splits = _splits(inputs, min(inputs.stored.places.shape[2], _LIKELY_RECENT))
    lses = queries.new_empty(rows, splits, count, heads * group, dtype=torch.float32)
    partials = queries.new_empty(*lses.shape, size, dtype=torch.float32)
    output = queries.new_empty(rows, count, heads, group, size)
    _read(inputs, splits, partials=partials, lses=lses)
    triton_launch.launch(
        "kvcomp.attention.gpu.kernel.merge_parts", (rows * count * heads * group,),
        output, partials, lses, None, None if sinks is None else sinks.contiguous(),
        rows, count, splits,
        QUERY_HEADS=heads * group, SIZE=size, WIDTH=block_width(size), PARTS=32,
    )  # fmt: skip
    return output.movedim(1, 3)


def logits(inputs: SelectedInput) -> Tensor:
    """As `selected.logits`."""
    shape = *inputs.queries.shape[:4], _listed(inputs)
    found = inputs.queries.new_full(shape, -torch.inf, dtype=torch.float32)
    _read(replace(inputs, added=None, products=None), _splits(inputs, 0), found=found)
    return found


def _read(
    inputs: SelectedInput,
    splits: int,
    partials: Tensor | None = None,
    lses: Tensor | None = None,
    found: Tensor | None = None,
) -> None:
    queries, stored, rule = inputs.queries, inputs.stored, inputs.rule
    keys, values, (rows, heads, _, count, _) = inputs.tail_keys, inputs.tail_values, queries.shape
    assert stored.lines is not None and keys.stride(3) == values.stride(3) == 1
    # The kernel trusts every shape, so `expand` is also what refuses a wrong one.
    seen, recent = (x.expand(rows, heads, count) for x in (inputs.seen, inputs.recent))
    pages = inputs.pages.expand(rows, heads, -1, count, -1)
    triton_launch.launch(
        "kvcomp.attention.gpu.selected_kernel.read_selected", (_readers(inputs), splits),
        queries.movedim(3, 1).contiguous(), partials, lses, found,
        stored.counts, stored.places, stored.lines,
        *rotated_tables(keys.shape[3], values.shape[3], queries.dtype, queries.device),
        keys, *keys.stride()[:3], values, *values.stride()[:3],
        inputs.tail_rows, inputs.tail_columns,
        seen, *seen.stride(), recent, *recent.stride(), pages, *pages.stride(),
        *_with_strides(inputs.added, pages.shape),
        *_with_strides(inputs.products, (*queries.shape[:4], _listed(inputs))),
        count, stored.places.shape[2], stored.lines.shape[1], inputs.tail_columns.shape[1],
        _listed(inputs), inputs.page_size, float(rule.scale), float(rule.softcap or 0),
        **_constants(inputs),
    )  # fmt: skip


def _with_strides(tensor: Tensor | None, shape: tuple[int, ...]) -> tuple[Any, ...]:
    return (None, *[0] * len(shape)) if tensor is None else (tensor, *tensor.expand(shape).stride())


def _listed(inputs: SelectedInput) -> int:
    return inputs.pages.shape[4] * inputs.page_size


def _members(inputs: SelectedInput) -> int:
    """The query heads that one program reads for."""
    return SMALL_TILE if inputs.pages.shape[2] == 1 else 1


def _readers(inputs: SelectedInput) -> int:
    rows, heads, group, count, _ = inputs.queries.shape
    return rows * heads * count * ceil_div(group, _members(inputs))


def _splits(inputs: SelectedInput, recent: int) -> int:
    """Enough to fill the GPU. Many queries do that alone, and then each has one part."""
    return max(1, min(ceil_div(_listed(inputs) + recent, _BLOCK), PROGRAMS // _readers(inputs)))


def _constants(inputs: SelectedInput) -> dict[str, Any]:
    """What `read_selected` is compiled for."""
    _, heads, group, _, key_size = inputs.queries.shape
    value_size, dtype = inputs.tail_values.shape[3], inputs.queries.dtype
    storages = _storages(inputs.stored.storages, dtype)
    return {
        "HEADS": heads,
        "GROUP": group,
        "MEMBERS": _members(inputs),
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "KEY_WIDTH": block_width(key_size),
        "VALUE_WIDTH": block_width(value_size),
        "CAPPED": inputs.rule.softcap is not None,
        "UPCAST": triton_launch.needs_upcast(dtype),
        "BLOCK": _BLOCK,
        "STORAGES": storages,
        **_tuning(inputs, storages),
    }


def _tuning(inputs: SelectedInput, storages: tuple[int, ...]) -> dict[str, Any]:
    """Sizes at which no registers spill, as `make triton` checks. None has been timed on a GPU."""
    step, warps = (16, 8) if _widest(inputs) > 128 else (32, 4)
    sizes = inputs.tail_keys.shape[3], inputs.tail_values.shape[3]
    # Codes are small, so a step can take more of them, and spread its fixed costs.
    has_room = inputs.products is None and all(size in (64, 128, 256) for size in sizes)
    steps = tuple(2 * step if has_room and _is_coded(x) else step for x in storages)
    return {
        "STEP": step,
        "SEGMENT_STEPS": steps,
        "num_warps": warps,
        "num_stages": 3,
        "maxnreg": 255,  # left to itself, the assembler would spill a little to fit more programs
    }


@cache
def _storages(needed: frozenset[int], dtype: torch.dtype) -> tuple[int, ...]:
    """The answer is kept, so that a graph is recorded with the variant that has been checked."""
    return variant_for(set(needed), dtype)


def _is_coded(storage: int) -> bool:
    return Format.FLOAT not in (format_of(key_coding(storage)), format_of(value_coding(storage)))


def _widest(inputs: SelectedInput) -> int:
    return block_width(max(inputs.tail_keys.shape[3], inputs.tail_values.shape[3]))
