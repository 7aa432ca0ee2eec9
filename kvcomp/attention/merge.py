"""Joining attention that was computed over separate sets of keys."""

import torch
from torch import Tensor

# An output [B, H, G, Q, D], and the log of its softmax's sum [B, H, G, Q, 1]: -inf for no keys.
Partial = tuple[Tensor, Tensor]


def merge(parts: list[Partial], sinks: Tensor | None) -> Tensor:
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
