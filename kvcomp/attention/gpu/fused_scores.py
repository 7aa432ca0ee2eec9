"""Each entry's attention, summed over the queries or at its peak, in two GPU launches.

No logits are stored. The first launch finds each query's LSE. The second works the logits out
again, turns them into weights with those LSEs, and reduces them for each key.
"""

from typing import Any

import torch
from torch import Tensor

from kvcomp.attention import scores
from kvcomp.attention.gpu import triton_launch
from kvcomp.attention.plan import ceil_div
from kvcomp.attention.scores import ScoreInput

_KERNELS = "kvcomp.attention.gpu.score_kernels"
_PROGRAMS = 1024  # with few queries, the keys are split until there is about this much work
_SHORTEST_SPLIT = 512
_QUERIES_COMPARED = 192  # on first use; enough for several tiles, and cheap for the reference


def handles(inputs: ScoreInput, query_weights: Tensor | None, peaks: bool) -> bool:
    queries, keys, rule = inputs.queries, inputs.keys, inputs.rule
    given = [x for x in (queries, keys, inputs.bias, rule.sinks, query_weights) if x is not None]
    suitable = (
        triton_launch.is_ampere_or_newer(queries.device)
        and queries.dtype == keys.dtype in (torch.float16, torch.bfloat16)
        and inputs.future_mask is None
        and _shapes_agree(inputs)
        and queries.shape[3] <= 256
        and min(queries.numel(), keys.numel()) > 0
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in given))
    )
    if not suitable:
        return False

    def ours_and_expected() -> tuple[Tensor, Tensor]:
        few = inputs.newest(_QUERIES_COMPARED)
        weights = None
        if query_weights is not None:  # the press's own might be zero, or not finite
            weights = torch.linspace(1, 2, few.count, device=queries.device)
        ours, expected = (way(few, weights, peaks) for way in (over_queries, scores.over_queries))
        return ours.sqrt(), expected.sqrt()  # or a few large scores would hide all the others

    options = (rule.window, rule.softcap, rule.sinks, inputs.bias, query_weights)
    sizes = (queries.shape[1], queries.shape[3], inputs.count == 1, rule.chunked)
    variant = (queries.dtype, peaks, *sizes, *(option is None for option in options))
    return triton_launch.passes_first_use(
        "Triton score", variant, queries.device, ours_and_expected
    )


def over_queries(inputs: ScoreInput, query_weights: Tensor | None, peaks: bool) -> Tensor:
    """As `scores.over_queries`."""
    queries, keys, positions = (
        x if x.stride(-1) == 1 else x.contiguous()
        for x in (inputs.queries, inputs.keys, inputs.positions)
    )
    heads, group, count, size = queries.shape
    length, rule = keys.shape[1], inputs.rule
    # A program keeps one long tile in registers, and walks through the other side in short ones.
    long_tile, short_tile = (128, 64) if size <= 128 else (64, 32)
    tensors = queries, keys, positions, _flat(inputs.bias)
    shared: dict[str, Any] = {
        "query_head_stride": queries.stride(0),
        "query_group_stride": queries.stride(1),
        "query_stride": queries.stride(2),
        "key_head_stride": keys.stride(0),
        "key_stride": keys.stride(1),
        "position_head_stride": positions.stride(0),
        "count": count,
        "length": length,
        "first_position": inputs.first_position,
        "scale": float(rule.scale),
        "softcap": None if rule.softcap is None else float(rule.softcap),
        "window": rule.window,
        "CHUNKED": rule.chunked,
        "GROUP": group,
        "SIZE": size,
        "WIDTH": triton_launch.block_width(size),
        "UPCAST": triton_launch.needs_upcast(queries.dtype),
        "num_warps": 8,
        "num_stages": 2,
    }

    tiles = ceil_div(count * group, long_tile)
    split_size = max(_SHORTEST_SPLIT, length * tiles * heads // _PROGRAMS)
    splits = ceil_div(length, split_size)
    lses = queries.new_empty(splits, heads, group, count, dtype=torch.float32)
    triton_launch.launch(
        f"{_KERNELS}.query_lse", (tiles, heads, splits),
        *tensors, _flat(rule.sinks), lses, split_size,
        QUERIES=long_tile, KEYS=short_tile, **shared,
    )  # fmt: skip
    if splits > 1:
        lses = lses.logsumexp(0)

    result = queries.new_empty(heads, group, length, dtype=torch.float32)
    triton_launch.launch(
        f"{_KERNELS}.key_scores", (ceil_div(length, long_tile) * group, heads),
        *tensors, lses, _flat(query_weights), result,
        QUERIES=16 if count == 1 else short_tile, KEYS=long_tile, PEAKS=peaks, **shared,
    )  # fmt: skip
    return result


def _shapes_agree(inputs: ScoreInput) -> bool:
    """A press may have put tensors of its own into a view, and the kernels trust every size."""
    heads, _, _, size = inputs.queries.shape
    slots = (heads, inputs.positions.shape[-1])
    by_slot = [x for x in (inputs.positions, inputs.bias) if x is not None]
    return inputs.keys.shape == (*slots, size) and all(x.shape == slots for x in by_slot)


def _flat(numbers: Tensor | None) -> Tensor | None:
    return None if numbers is None else numbers.float().contiguous()
