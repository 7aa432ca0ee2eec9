"""Attention for a whole batch in two GPU launches, however many segments its rows read.

Segments lie wherever they were allocated, and FlashAttention-2 reads only one buffer in a call.
The Triton kernels in `gather_kernels.py` take a table of addresses instead. This file builds
that table, once for all layers and steps in which no row changes.
"""

import importlib
import logging
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kvcomp.attention import masked
from kvcomp.attention.interface import AttentionInput
from kvcomp.cache.reads import Reads
from kvcomp.cache.stack import SegmentStack
from kvcomp.cache.transfer import upload

log = logging.getLogger(__name__)

BEST_UP_TO_QUERIES = 256  # in each row; with more, FlashAttention-2 is faster
_PROGRAMS = 1024  # segments are split until there are about this many pieces of work
_SHORTEST_SPLIT, _MOST_SPLITS = 256, 64
_MOST_PARTIAL_ELEMENTS = 2**26
_AGREEMENT = 0.02  # with the reference, as a share of its norm; half precision gives about 0.003

# Addresses are kept outside the objects, so that a deep copy of a cache does not inherit them.
_addresses: WeakKeyDictionary[SegmentStack, Tensor | None] = WeakKeyDictionary()
_plans: "WeakKeyDictionary[Reads, dict[Any, _Plan | None]]" = WeakKeyDictionary()
_usable: dict[Any, bool] = {}  # by variant of the kernels, once it has been tried


@dataclass(frozen=True)
class _Plan:
    """A reader is one row in one of its reads. The readers of a read are neighbours."""

    addresses: Tensor  # [readers, layers, 5]: keys, values, positions, indptr, keep mask or 0
    reader_rows: Tensor  # [readers]
    tiles: Tensor  # [tiles, 4]: a read's first reader and count, the first query, the read's depth
    tile_size: int
    layers: dict[int, int]  # the place of each layer in `addresses`
    longest: list[int]  # by that place: the longest head
    work: list[int]  # likewise: the entries that all tiles read together


def is_ampere_or_newer(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8


def handles(inputs: AttentionInput) -> bool:
    queries, size = inputs.queries, inputs.queries.shape[4]
    suitable = (
        inputs.has_segments
        and queries.is_cuda
        and queries.dtype in (torch.float16, torch.bfloat16)
        and not (inputs.layout.static or torch.compiler.is_compiling())
        and not (queries.requires_grad or inputs.tail_keys.requires_grad)
        and size == inputs.tail_values.shape[3] <= 256
        and size % 8 == 0
    )
    if not suitable or _plan(inputs) is None:
        return False
    rule = inputs.rule
    variant = (queries.device, queries.dtype, *queries.shape[1:3], size, inputs.windowed)
    variant += (inputs.reads.masked, rule.softcap is None, rule.sinks is None)
    if variant not in _usable:
        _usable[variant] = _first_use(inputs)
    return _usable[variant]


def attend(inputs: AttentionInput) -> Tensor:
    plan, kernels, rule = _plan(inputs), _kernels(), inputs.rule
    assert plan is not None
    rows, heads, group, count, size = inputs.queries.shape
    queries = inputs.queries.movedim(3, 1).contiguous()  # [B, Q, H, G, D]
    keys, values = (
        x if x.stride(3) == 1 else x.contiguous() for x in (inputs.tail_keys, inputs.tail_values)
    )
    layer, depths = plan.layers[inputs.layer], len(inputs.reads.by_depth)
    room = max(1, _MOST_PARTIAL_ELEMENTS // (queries.numel() * depths))
    split_size = max(_SHORTEST_SPLIT, plan.work[layer] // _PROGRAMS)
    splits = max(1, min(_ceil(plan.longest[layer], split_size), _MOST_SPLITS, room))
    split_size = _ceil(_ceil(plan.longest[layer], splits), 64) * 64

    parts = depths * splits
    partials = queries.new_empty(queries.numel() * parts, dtype=torch.float32)
    log_sums = queries.new_full((len(partials) // size,), -torch.inf, dtype=torch.float32)
    output, positions = torch.empty_like(queries), inputs.layout.query_positions.contiguous()
    shared = {
        "count": count,
        "parts": parts,
        "scale": rule.scale,
        "softcap": rule.softcap or 0.0,
        "window": rule.window or 0,
        "HEADS": heads,
        "GROUP": group,
        "SIZE": size,
        "WIDTH": max(16, 1 << (size - 1).bit_length()),
        "KEYS": 64 if size <= 128 else 32,
        "WINDOWED": inputs.windowed,
        "CAPPED": rule.softcap is not None,
    }
    tile_size = _tile_size(count * group)
    with torch.cuda.device(queries.device):
        kernels.over_segments[len(plan.tiles), heads, splits](
            queries, positions, plan.tiles, plan.reader_rows, plan.addresses, partials, log_sums,
            layer, len(plan.layers), splits, split_size,
            QUERIES=plan.tile_size, MASKED=inputs.reads.masked, num_stages=2, **shared,
        )  # fmt: skip
        kernels.over_tails_and_merge[rows, heads, _ceil(count * group, tile_size)](
            queries, positions, keys, values, inputs.layout.tail_positions.contiguous(),
            partials, log_sums, None if rule.sinks is None else rule.sinks.contiguous(), output,
            keys.shape[2], *keys.stride()[:3], *values.stride()[:3],
            QUERIES=tile_size, num_stages=2, **shared,
        )  # fmt: skip
    return output.movedim(1, 3)


def _first_use(inputs: AttentionInput) -> bool:
    """Compile the kernels, and compare them with the reference on this GPU and this input."""
    try:
        ours = attend(inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no Triton, or no C compiler for its launcher
        log.warning(f"Triton cannot run here, so segments are read one by one, slowly: {error}")
        return False
    real = (inputs.layout.query_positions >= 0)[:, None, None, :, None]
    ours, expected = (x.float().where(real, 0) for x in (ours, masked.attend(inputs, fused=False)))
    if expected.isfinite().all() and not (ours - expected).norm() <= _AGREEMENT * expected.norm():
        raise RuntimeError(
            f"kvcomp's Triton kernel disagrees with its reference on this "
            f'{torch.cuda.get_device_name(ours.device)}. Pass backend="sdpa", and report this.'
        )
    return True


def _plan(inputs: AttentionInput) -> _Plan | None:
    """None if a segment is coded or narrowed, or is not in the dtype of the queries."""
    queries = inputs.queries
    plans, key = (
        _plans.setdefault(inputs.reads, {}),
        (queries.shape[2:4], queries.device, queries.dtype),
    )
    if key not in plans:
        plans[key] = _build_plan(inputs.reads, queries)
    return plans[key]


def _build_plan(reads: Reads, queries: Tensor) -> _Plan | None:
    per_row = queries.shape[2] * queries.shape[3]
    every = [(depth, read) for depth, own in enumerate(reads.by_depth) for read in own]
    tile_size = _tile_size(per_row * max(len(read.rows) for _, read in every))
    tables: list[Tensor] = []
    reader_rows: list[int] = []
    tiles = []
    for depth, read in every:
        starts = range(0, per_row * len(read.rows), tile_size)
        tiles += [(len(reader_rows), len(read.rows), start, depth) for start in starts]
        reader_rows += read.rows
        for stack in read.stacks:
            table = _address_table(stack)
            if table is None or next(stack.all_segments()).dtype != queries.dtype:
                return None
            tables.append(table)
    table = torch.stack(tables)
    return _Plan(
        upload(table[..., :5].contiguous(), queries.device),
        upload(reader_rows, queries.device),
        upload(tiles, queries.device),
        tile_size,
        {layer: place for place, layer in enumerate(sorted(every[0][1].stacks[0].layers))},
        table[..., 5].amax(0).tolist(),
        table[[tile[0] for tile in tiles], :, 6].sum(0).tolist(),
    )


def _address_table(stack: SegmentStack) -> Tensor | None:
    """`[layers, 7]` on the host: five addresses, the longest head, and the number of entries."""
    if stack not in _addresses:
        lines = []
        for layer, (segment, *others) in sorted(stack.layers.items()):
            tensors = [segment.keys, segment.values, segment.positions, segment.indptr]
            mask = 0 if stack.keep_masks is None else stack.keep_masks[layer].data_ptr()
            if segment.is_plain and segment.bias is None and not others:
                sizes = [max(segment.lengths), len(segment.keys)]
                lines.append([*(x.data_ptr() for x in tensors), mask, *sizes])
        _addresses[stack] = torch.tensor(lines) if len(lines) == len(stack.layers) else None
    return _addresses[stack]


def _tile_size(queries: int) -> int:
    return 16 if queries <= 16 else 64


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


@cache
def _kernels() -> Any:
    """Imported on first use, as only CUDA builds of torch bring Triton."""
    return importlib.import_module("kvcomp.attention.gather_kernels")
