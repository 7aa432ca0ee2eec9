"""Ragged attention on a GPU: two launches for a whole batch, however its segments are stored.

FlashAttention-2 reads one buffer of plain entries in a call. The Triton kernels in `kernel.py` take
the plan's table of addresses instead, and decode entries as they read them.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvcomp.attention.gpu import samples, triton_launch
from kvcomp.attention.gpu.tables import PROGRAMS, SMALL_TILE, DeviceTables, GraphPlan, prepare
from kvcomp.attention.gpu.triton_launch import block_width
from kvcomp.attention.inputs import AttentionInput
from kvcomp.attention.plan import SHORTEST_SPLIT, ceil_div
from kvcomp.cache.addresses import Format, bits_of, format_of, is_masked, key_coding, value_coding
from kvcomp.cache.codecs import GROUP_SIZE, levels, rotation

_KERNELS = "kvcomp.attention.gpu.kernel"
_LARGEST_SIZE = 512
_LARGEST_PREFILL_SIZE = 256  # beyond it, tiles are so small that SDPA suits a prefill better
_MOST_QUERIES = 1024  # of each row in one pair of launches, as every part is held in float32


def handles(inputs: AttentionInput) -> bool:
    """Whether the kernel can read these entries. A new variant is compiled and checked first."""
    is_prefill = not inputs.has_segments and inputs.queries.shape[3] > 1
    if (
        torch.compiler.is_compiling()
        or inputs.future_mask is not None
        or inputs.needs_derivative
        or _widest(inputs) > (_LARGEST_PREFILL_SIZE if is_prefill else _LARGEST_SIZE)
    ):
        return False
    # Only a `GraphPlan` keeps its tables for as long as a graph may be replayed.
    if not isinstance(inputs.plan, GraphPlan) and triton_launch.is_capturing(inputs.queries.device):
        return False
    by_run = (_tables(inputs, tokens) for tokens in _runs(inputs))
    return all(tables is not None and _passes_first_use(inputs, tables) for tables in by_run)


def attend(inputs: AttentionInput) -> Tensor:
    outputs = [_launch(inputs, tokens) for tokens in _runs(inputs)]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)).movedim(1, 3)


def _runs(inputs: AttentionInput) -> list[slice]:
    count = inputs.queries.shape[3]
    return [slice(x, min(x + _MOST_QUERIES, count)) for x in range(0, count, _MOST_QUERIES)]


def _tables(inputs: AttentionInput, tokens: slice) -> DeviceTables | None:
    return inputs.plan.prepared(prepare, inputs.shape._replace(tokens=tokens.stop - tokens.start))


def _launch(inputs: AttentionInput, tokens: slice) -> Tensor:
    """The output `[B, Q, H, G, D]` of these queries of each row."""
    tables = _tables(inputs, tokens)
    assert tables is not None
    layout, rule = inputs.layout, inputs.rule
    queries, positions = inputs.queries.movedim(3, 1), layout.query_positions
    if tokens.stop - tokens.start < queries.shape[1]:
        queries, positions = queries[:, tokens], positions[:, tokens]
    keys, values = (
        x if x.stride(3) == 1 else x.contiguous() for x in (inputs.tail_keys, inputs.tail_values)
    )
    (rows, count, heads, group, _), (length, size) = queries.shape, values.shape[2:]
    assert layout.tail_positions.shape == (rows, length), "The kernel checks no bounds."
    # Without padding the queries are the last keys, so the kernel can skip what they cannot see.
    lead = -1 if layout.padded else length - inputs.queries.shape[3] + tokens.start
    tail_tiles = rows * ceil_div(count * group, tables.tile_size)
    tail_splits = max(1, min(ceil_div(length, SHORTEST_SPLIT), PROGRAMS // (tail_tiles * heads)))

    parts = (rows * tail_splits + tables.parts, count, heads * group)
    partials = queries.new_empty(*parts, size, dtype=torch.float32)
    lses = queries.new_empty(parts, dtype=torch.float32)
    output = queries.new_empty(rows, count, heads, group, size)
    triton_launch.launch(
        f"{_KERNELS}.read_pieces", (tail_tiles * tail_splits + tables.piece_count, heads),
        queries.contiguous(), positions.contiguous(),
        keys, values, layout.tail_positions.contiguous(), partials, lses,
        tables.pieces, tables.sharers, tables.segments, tables.keep_masks,
        *rotated_tables(keys.shape[3], size, queries.dtype, queries.device),
        *keys.stride()[:3], *values.stride()[:3],
        tables.layers.get(inputs.layer, 0), len(tables.layers), rows, count, length, lead,
        tail_splits, float(rule.scale), float(rule.softcap or 0), rule.window or 0,
        **_constants(inputs, tables),
    )  # fmt: skip
    triton_launch.launch(
        f"{_KERNELS}.merge_parts", (rows * count * heads * group,),
        output, partials, lses, tables.part_indptr,
        None if rule.sinks is None else rule.sinks.contiguous(), rows, count, tail_splits,
        QUERY_HEADS=heads * group, SIZE=size, WIDTH=block_width(size), PARTS=32,
    )  # fmt: skip
    return output


def _constants(inputs: AttentionInput, tables: DeviceTables) -> dict[str, Any]:
    """What `read_pieces` is compiled for."""
    heads, group = inputs.queries.shape[1:3]
    key_size, value_size = inputs.tail_keys.shape[3], inputs.tail_values.shape[3]
    tuning = _tuning(inputs, tables)
    steps = tuple(tuning["STEP"] * _step_factor(inputs, tables, x) for x in tables.storages)
    if max(steps) >= 128:  # left to itself, the assembler would spill a little to fit more programs
        tuning["maxnreg"] = 255
    return {
        "HEADS": heads,
        "GROUP": group,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "KEY_WIDTH": block_width(key_size),
        "VALUE_WIDTH": block_width(value_size),
        "QUERIES": tables.tile_size,
        "WINDOWED": inputs.windowed,
        "CHUNKED": inputs.windowed and inputs.rule.chunked,
        "ABSORBED": inputs.absorbed,
        "CAPPED": inputs.rule.softcap is not None,
        "UPCAST": triton_launch.needs_upcast(inputs.queries.dtype),
        "STORAGES": tables.storages,
        "SEGMENT_STEPS": steps,
        **tuning,
    }


# These are the largest sizes at which no variant spills registers, which `make triton` checks.
# They have not been timed on a GPU.


def _tuning(inputs: AttentionInput, tables: DeviceTables) -> dict[str, int]:
    if _widest(inputs) > 128:
        stages = 1 if inputs.absorbed and len(tables.storages) > 1 else 2
        return {"STEP": 16, "num_warps": 8, "num_stages": stages}
    crowded = tables.tile_size > SMALL_TILE and len(tables.storages) > 1
    return {"STEP": 16 if crowded else 32, "num_warps": 4, "num_stages": 3}


def _step_factor(inputs: AttentionInput, tables: DeviceTables, storage: int) -> int:
    """Codes are small, so a step can take more of them, and spread its fixed costs."""
    codings = key_coding(storage), value_coding(storage)
    formats, bits = set(map(format_of, codings)), set(map(bits_of, codings))
    if Format.FLOAT in formats or inputs.queries.dtype == torch.float32:
        return 1
    if tables.tile_size > SMALL_TILE:
        return 2 if formats == {Format.MIN_MAX} and bits <= {4, 8} and not is_masked(storage) else 1
    if inputs.absorbed:
        return 2
    if _widest(inputs) > 256:
        return 2 if triton_launch.is_hopper(inputs.queries.device) else 1
    factor = 4 if bits == {4} and not is_masked(storage) else 2
    # A size that is no multiple of a group is padded, which takes shared memory.
    is_padded = inputs.tail_keys.shape[3] % GROUP_SIZE or inputs.tail_values.shape[3] % GROUP_SIZE
    return factor // 2 if is_padded else factor


def _widest(inputs: AttentionInput) -> int:
    return block_width(max(inputs.tail_keys.shape[3], inputs.tail_values.shape[3]))


@cache
def rotated_tables(
    key_size: int, value_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The levels of all widths, those of b bits from index 2^b on, and the two rotations."""
    by_width = [levels(bits, device) for bits in range(2, 9)]
    every = torch.cat([torch.zeros_like(by_width[0]), *by_width])
    return (
        every.to(dtype),
        rotation(key_size, device).to(dtype),
        rotation(value_size, device).to(dtype),
    )


def _passes_first_use(inputs: AttentionInput, tables: DeviceTables) -> bool:
    """The sample has every storage of the variant, and enough queries to get the same tiles."""
    count, sharers = 1, 1
    if tables.tile_size > SMALL_TILE:
        count, sharers = SMALL_TILE // inputs.queries.shape[2] + 1, 2
    return triton_launch.passes_first_use(
        "Triton read",
        (inputs.queries.dtype, inputs.rule.sinks is None, *_constants(inputs, tables).values()),
        inputs.queries.device,
        lambda: samples.ours_and_expected(attend, inputs, tables.storages, count, sharers=sharers),
    )
