"""The reference: eager or SDPA attention over a padded view, under a 4D mask for each head.

It handles every input, and has gradients.
"""

from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvcomp.attention.inputs import (
    AttentionInput,
    AttentionRule,
    fold_rows,
    tile_elements,
    unfold_rows,
)
from kvcomp.attention.plan import Read
from kvcomp.cache.segment import Segment

_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(inputs: AttentionInput, fused: bool) -> Tensor:
    """Through SDPA if `fused` and the rule allows it, else by eager products."""
    # SDPA takes a bias only in the dtype of the queries, which in half precision would round it.
    rounds_bias = inputs.plan.biased and inputs.queries.dtype != torch.float32
    fused = fused and inputs.rule.softcap is None and inputs.rule.sinks is None and not rounds_bias
    if not inputs.has_segments:
        return _over_tails(inputs, fused)
    if len(inputs.plan.by_rows) == 1:
        return _over_shared_segments(inputs, inputs.plan.by_rows[0][1], fused)
    output = inputs.queries.new_empty(*inputs.queries.shape[:4], inputs.tail_values.shape[3])
    for rows, reads in inputs.plan.by_rows:
        output[rows] = _over_shared_segments(_only(inputs, rows), reads, fused)
    return output


def _only(inputs: AttentionInput, rows: slice | list[int]) -> AttentionInput:
    layout = replace(
        inputs.layout,
        query_positions=inputs.layout.query_positions[rows],
        tail_positions=inputs.layout.tail_positions[rows],
    )
    return replace(
        inputs,
        queries=inputs.queries[rows],
        tail_keys=inputs.tail_keys[rows],
        tail_values=inputs.tail_values[rows],
        layout=layout,
    )


def _over_tails(inputs: AttentionInput, fused: bool) -> Tensor:
    """Rows that have no segments, as in a prefill."""
    layout, rule, (rows, heads) = inputs.layout, inputs.rule, inputs.queries.shape[:2]
    queries, keys, values = (
        x.flatten(0, 1) for x in (inputs.queries, inputs.tail_keys, inputs.tail_values)
    )
    keys = inputs.whole_keys(keys, values)
    count, total = queries.shape[2], keys.shape[1]
    plain = not (layout.padded or inputs.windowed) and inputs.future_mask is None
    if fused and plain and count in (1, total):  # SDPA's own causal mask is top-left
        return _sdpa(queries, keys, values, None, rule, count > 1).unflatten(0, (rows, heads))

    outputs = []
    for tile in _tiles(queries, keys, fused):
        in_order = not layout.static and inputs.future_mask is None
        end = total - count + tile.stop if in_order else total  # later keys are hidden anyway
        asking, held = layout.query_positions[:, tile], layout.tail_positions[:, :end]
        mask = rule.visible(asking, held)
        if inputs.future_mask is not None:
            future = F.pad(inputs.future_mask[:, tile], (0, end - inputs.future_mask.shape[2]))
            mask = mask | (future & (held[:, None] >= 0))
        mask = _sparing_padding(mask, asking)[:, None].expand(-1, heads, -1, -1).flatten(0, 1)
        kernel = _sdpa if fused else _eager
        outputs.append(
            kernel(queries[:, :, tile], keys[:, :end], values[:, :end], mask[:, None], rule)
        )
    return torch.cat(outputs, dim=2).unflatten(0, (rows, heads))


def _over_shared_segments(inputs: AttentionInput, reads: list[Read], fused: bool) -> Tensor:
    """Rows that read the same segments. The keys are those segments, then each row's tail."""
    layout, rule = inputs.layout, inputs.rule
    rows, heads, _, count, _ = inputs.queries.shape
    queries, device = fold_rows(inputs.queries), inputs.queries.device
    tails = [x.transpose(0, 1).flatten(1, 2) for x in (inputs.tail_keys, inputs.tail_values)]
    tails.append(layout.tail_positions.flatten().expand(heads, -1))
    owners = [read for read in reads for _ in read.segments(inputs.layer)]
    segments = [segment for read in reads for segment in read.segments(inputs.layer)]
    by_column = zip(*(segment.padded() for segment in segments), tails, strict=True)
    keys, values, positions = (torch.cat(own, dim=1) for own in by_column)
    keys = inputs.whole_keys(keys, values)

    # [H, rows, T]: a row may look at its own share of each segment, and at its own tail.
    shares = []
    for read, segment in zip(owners, segments, strict=True):
        if (keep_masks := read.keep_masks(inputs.layer)) is None:
            shares.append(
                torch.ones(heads, rows, max(segment.lengths), dtype=torch.bool, device=device)
            )
        else:
            shares.append(segment.pad([keep_masks.T])[0].transpose(1, 2))
    own_tail = torch.eye(rows, dtype=torch.bool, device=device)
    shares.append(own_tail.repeat_interleave(inputs.tail_keys.shape[2], 1).expand(heads, -1, -1))
    allowed = torch.cat(shares, dim=2)
    bias = _padded_bias(segments, keys.shape[1])
    if bias is not None and bias.requires_grad:  # not every kernel of SDPA has its gradient
        fused = False

    outputs = []
    for tile in _tiles(queries, keys, fused):
        asking = layout.query_positions.flatten()[tile]
        asker = torch.arange(tile.start, tile.stop, device=device) // count
        mask = _sparing_padding(rule.visible(asking, positions) & allowed[:, asker], asking)
        if bias is not None:
            mask = torch.where(mask, bias[:, None], -torch.inf)
        kernel = _sdpa if fused else _eager
        outputs.append(kernel(queries[:, :, tile], keys, values, mask[:, None], rule))
    return unfold_rows(torch.cat(outputs, dim=2), rows)


def _padded_bias(segments: list[Segment], keys: int) -> Tensor | None:
    """`[H, keys]` in float32, over the padded segments and then the tails, which have none."""
    if all(segment.bias is None for segment in segments):
        return None
    columns = [x.positions * 0 if x.bias is None else x.bias for x in segments]
    padded = [x.pad([own.float()])[0] for x, own in zip(segments, columns, strict=True)]
    return F.pad(torch.cat(padded, dim=1), (0, keys - sum(x.shape[1] for x in padded)))


def _tiles(queries: Tensor, keys: Tensor, fused: bool) -> list[slice]:
    """Ranges of the queries, each with a bounded number of logits or mask entries."""
    count, per_query = queries.shape[2], len(keys) * keys.shape[1]
    size = max(16, tile_elements(queries) // (per_query * (1 if fused else queries.shape[1])))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _sparing_padding(mask: Tensor, query_positions: Tensor) -> Tensor:
    """A padding query sees everything: its output is unused, and a row of no keys can give NaN."""
    return mask | (query_positions[..., None] < 0)


def _sdpa(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    rule: AttentionRule,
    causal: bool = False,
) -> Tensor:
    # Expanding copies nothing; `enable_gqa` with a mask would cost CUDA its fused kernels.
    keys, values = (x[:, None].expand(-1, queries.shape[1], -1, -1) for x in (keys, values))
    # cuDNN, which SDPA prefers on Hopper, plans anew for each length, and each step has another.
    with sdpa_kernel(_NOT_CUDNN) if queries.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(
            queries, keys, values, attn_mask=mask, is_causal=causal, scale=rule.scale
        )


def _eager(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, rule: AttentionRule
) -> Tensor:
    logits = rule.logits(queries, keys)
    logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
    weights = rule.weights(logits)
    return (weights.flatten(1, 2).to(values.dtype) @ values).unflatten(1, queries.shape[1:3])
