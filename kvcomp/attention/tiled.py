"""Plain products over a few entries at a time, for segments that no kernel reads in place.

It takes any codec, bias, window and cap, and never holds more than a tile of decoded entries.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvcomp.attention.inputs import (
    AttentionInput,
    AttentionRule,
    fold_rows,
    tile_elements,
    unfold_rows,
)
from kvcomp.attention.merge import Partial, decoded_tile_size, merged, together
from kvcomp.attention.plan import Read

_LEAST_TILE = 16


def handles(inputs: AttentionInput) -> bool:
    """Other segments are left to the reference, which is faster where SDPA serves it."""
    return (
        (inputs.plan.coded or inputs.plan.biased)
        and not torch.compiler.is_compiling()
        and not inputs.needs_gradient
    )


def attend(inputs: AttentionInput) -> Tensor:
    output, lse = together(_over_tails(inputs))
    for read in inputs.plan.reads:
        so_far = output[read.index], lse[read.index]
        output[read.index], lse[read.index] = together(_over_tiles(inputs, read), so_far)
    return merged([(output, lse)], inputs.rule.sinks).to(inputs.queries.dtype)


def _over_tails(inputs: AttentionInput) -> Iterator[Partial]:
    layout, size = inputs.layout, _tile_size(inputs.queries)
    rows, heads = inputs.queries.shape[:2]
    for start in range(0, inputs.tail_keys.shape[2], size):
        tile = slice(start, start + size)
        visible = inputs.rule.visible(layout.query_positions, layout.tail_positions[:, tile])
        keys, values = (x[:, :, tile].flatten(0, 1) for x in (inputs.tail_keys, inputs.tail_values))
        output, lse = _over_tile(
            inputs.queries.flatten(0, 1),
            inputs.whole_keys(keys, values),
            values,
            torch.where(visible, 0.0, -torch.inf).repeat_interleave(heads, dim=0),
            inputs.rule,
        )
        yield output.unflatten(0, (rows, heads)), lse.unflatten(0, (rows, heads))


def _over_tiles(inputs: AttentionInput, read: Read) -> Iterator[Partial]:
    rows, count = len(read.rows), inputs.queries.shape[3]
    queries = fold_rows(inputs.queries[read.index])
    asking = inputs.layout.query_positions[read.index].flatten()
    keep_masks = read.keep_masks(inputs.layer)
    for segment in read.segments(inputs.layer):
        if not len(segment.keys):
            continue
        size = min(_tile_size(queries), decoded_tile_size(segment))
        for entries, tile in segment.tiles(size):
            keys, values, positions = tile.padded()
            keys = inputs.whole_keys(keys, values)
            visible = inputs.rule.visible(asking, positions)  # [H, rows * Q, T]
            if keep_masks is not None:
                kept = tile.pad([keep_masks[:, entries].T])[0].mT
                visible &= kept.repeat_interleave(count, dim=1)
            bias = 0.0 if tile.bias is None else tile.pad([tile.bias])[0][:, None]
            added = torch.where(visible, bias, -torch.inf)
            output, lse = _over_tile(queries, keys, values, added, inputs.rule)
            yield unfold_rows(output, rows), unfold_rows(lse, rows)


def _over_tile(
    queries: Tensor, keys: Tensor, values: Tensor, added: Tensor, rule: AttentionRule
) -> Partial:
    """`added` `[H, Q, T]` is the bias of what a query sees, and -inf for the rest."""
    logits = rule.logits(queries, keys) + added[:, None]
    lse = logits.logsumexp(-1, keepdim=True)
    weights = (logits - lse.clamp(min=torch.finfo(lse.dtype).min)).exp()
    output = weights.flatten(1, 2) @ values.to(weights.dtype)
    return output.unflatten(1, queries.shape[1:3]), lse


def _tile_size(queries: Tensor) -> int:
    """So many keys that the logits of all the queries stay within bounds."""
    return max(_LEAST_TILE, tile_elements(queries) // queries.shape[:-1].numel())
