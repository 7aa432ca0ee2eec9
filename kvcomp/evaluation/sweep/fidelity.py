"""How far a compressed model's predictions are from the uncompressed model's."""

import math

from torch import Tensor

_POSITIONS_AT_ONCE = 64  # bounds the float64 copies of a large vocabulary


def fidelity(baseline: Tensor, compressed: Tensor) -> dict[str, float]:
    """Mean KL(baseline ‖ compressed) in nats, and top-1 agreement, of `[positions, vocabulary]`."""
    total = 0.0
    parts = (logits.split(_POSITIONS_AT_ONCE) for logits in (baseline, compressed))
    for ours, theirs in zip(*parts, strict=True):
        p, q = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
        total += float((p.exp() * (p - q)).where(~p.isneginf(), 0).sum())
    if not math.isfinite(total):  # NaNs would all agree on the first token
        raise ValueError(
            "The logits are not finite, so fidelity cannot be measured. If the model overflows in "
            "float16, set model.dtype to bfloat16 or float32."
        )
    agreed = baseline.argmax(-1) == compressed.argmax(-1)
    return {
        "kl_divergence": max(total / len(baseline), 0.0),
        "top1_agreement": float(agreed.double().mean()),
    }
