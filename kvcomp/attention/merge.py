"""Joining attention that was computed over separate sets of keys."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvcomp.attention.interface import AttentionInput
from kvcomp.attention.rule import AttentionRule
from kvcomp.cache.segment import Segment

# An output [B, H, G, Q, D], and the log of its softmax's sum [B, H, G, Q, 1]: -inf for no keys.
Partial = tuple[Tensor, Tensor]
# From the queries of the rows that read a plain segment, and their keep masks [rows, N] if any.
SegmentKernel = Callable[[Tensor, Segment, Tensor | None, AttentionRule], Partial]


def with_segments(inputs: AttentionInput, tail: Partial, kernel: SegmentKernel) -> Tensor:
    """Add every segment to the attention over the tails, with one `kernel` call for each."""
    parts = [tail]
    for reads in inputs.reads.by_depth:
        found = []
        for read in reads:
            segment = read.segment(inputs.layer)
            if len(segment.keys):
                queries, masks = inputs.queries[read.index], read.keep_masks(inputs.layer)
                found.append((read, kernel(queries, segment.plain(), masks, inputs.rule)))
        if len(found) == 1 and len(found[0][0].rows) == len(inputs.queries):
            parts.append(found[0][1])
        elif found:
            output, log_sum = torch.zeros_like(tail[0]), torch.full_like(tail[1], -torch.inf)
            for read, partial in found:
                output[read.index], log_sum[read.index] = partial
            parts.append((output, log_sum))
    return _merge(parts, inputs.rule.sinks)


def _merge(parts: list[Partial], sinks: Tensor | None) -> Tensor:
    """What one softmax over all the keys, and the sink logits `[H, G]`, would give."""
    if len(parts) == 1 and sinks is None:
        return parts[0][0]
    sums = [log_sum for _, log_sum in parts]
    if sinks is not None:
        sums.append(sinks[..., None, None].to(sums[0].dtype).expand_as(sums[0]))
    shares = torch.stack(sums).clamp(min=torch.finfo(sums[0].dtype).min).softmax(0)
    merged = parts[0][0] * shares[0]
    for (output, _), share in zip(parts[1:], shares[1:], strict=False):
        merged.addcmul_(output, share)
    return merged.to(parts[0][0].dtype)
