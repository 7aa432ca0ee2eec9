"""Joining attention that was computed over separate sets of keys."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from kvcomp.attention.inputs import AttentionInput, AttentionRule
from kvcomp.attention.plan import Read
from kvcomp.cache.segment import Segment

# An output [B, H, G, Q, D], and its LSE [B, H, G, Q, 1]: the log of the softmax's sum, or -inf.
Partial = tuple[Tensor, Tensor]
# From the queries of the rows that read a plain segment, and their keep masks [rows, N] if any.
# It adds the segment's bias, unless its `handles` declines a plan that is `biased`.
_SegmentKernel = Callable[[Tensor, Segment, Tensor | None, AttentionRule], Partial]

# The most numbers that are decoded at once. A GPU needs more to be worth a launch.
_DECODED_ELEMENTS = {"cpu": 2**20, "other": 2**25}


def with_segments(inputs: AttentionInput, tail: Partial, kernel: _SegmentKernel) -> Tensor:
    """Add every segment to the attention over the tails.

    The `kernel` is called once for a plain segment, and for each decoded tile of any other.
    """
    parts = [tail]
    for reads in inputs.plan.by_depth:
        found = [
            (read, together(_over_read(inputs, read, kernel)))
            for read in reads
            if any(len(segment.keys) for segment in read.segments(inputs.layer))
        ]
        if len(found) == 1 and len(found[0][0].rows) == len(inputs.queries):
            parts.append(found[0][1])
        elif found:
            output, lse = torch.zeros_like(tail[0]), torch.full_like(tail[1], -torch.inf)
            for read, (own_output, own_lse) in found:
                output[read.index], lse[read.index] = own_output.to(output.dtype), own_lse
            parts.append((output, lse))
    return merged(parts, inputs.rule.sinks)


def _over_read(inputs: AttentionInput, read: Read, kernel: _SegmentKernel) -> Iterator[Partial]:
    queries, keep_masks = inputs.queries[read.index], read.keep_masks(inputs.layer)
    for segment in read.segments(inputs.layer):
        if not len(segment.keys):
            continue
        if segment.is_plain:
            yield kernel(queries, segment, keep_masks, inputs.rule)
        else:
            for _, tile in segment.tiles(decoded_tile_size(segment)):
                yield kernel(queries, tile.plain(), None, inputs.rule)


def decoded_tile_size(segment: Segment) -> int:
    """How many entries of each head to decode at once."""
    elements = _DECODED_ELEMENTS["cpu" if segment.keys.is_cpu else "other"]
    return max(1, elements // (segment.heads * sum(segment.sizes)))


def together(parts: Iterable[Partial], so_far: Partial | None = None) -> Partial:
    """Attention over the keys of all the parts, of which only one is held at a time."""
    for output, lse in parts:
        if so_far is not None:
            total = torch.logaddexp(so_far[1], lse)
            finite = total.clamp(min=torch.finfo(total.dtype).min)
            output = so_far[0] * (so_far[1] - finite).exp() + output * (lse - finite).exp()
            lse = total
        so_far = output, lse
    assert so_far is not None
    return so_far


def merged(parts: list[Partial], sinks: Tensor | None) -> Tensor:
    """What one softmax over all the keys, and the sink logits `[H, G]`, would give."""
    if len(parts) == 1 and sinks is None:
        return parts[0][0]
    sums = [lse for _, lse in parts]
    if sinks is not None:
        sums.append(sinks[..., None, None].to(sums[0].dtype).expand_as(sums[0]))
    shares = torch.stack(sums).clamp(min=torch.finfo(sums[0].dtype).min).softmax(0)
    result = parts[0][0] * shares[0]
    for (output, _), share in zip(parts[1:], shares[1:], strict=False):
        result.addcmul_(output, share)
    return result.to(parts[0][0].dtype)
