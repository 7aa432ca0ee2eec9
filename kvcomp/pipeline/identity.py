"""Telling whether a compressed context belongs to a model."""

import hashlib
from typing import Any

import torch

from kvcomp.compat.config import rope_settings
from kvcomp.compat.model import ModelParts

_SAMPLES = 64  # values read from each weight
_ROPE_KEYS = ("rope_type", "rope_theta", "factor")


def identify(parts: ModelParts) -> dict[str, Any]:
    """What shapes a model's keys and values, as JSON. The name is for messages only.

    Weights are sampled. Fused experts are left out, as their layout varies between versions.
    """
    config = parts.decoder.config
    weights: dict[str, str | None] = {}
    for name, weight in parts.decoder.named_parameters():
        if weight.ndim <= 2 and "experts" not in name:
            weights[name] = None if weight.is_meta else _digest(weight)
    return {
        "name": parts.root.name_or_path or type(parts.root).__name__,
        "architecture": config.model_type,
        "layers": parts.num_layers,
        "dtype": str(parts.root.dtype),
        "window": parts.window,
        "rope": [[rope.get(key) for key in _ROPE_KEYS] for rope in rope_settings(config)],
        "weights": weights,
    }


def check_same_model(saved: dict[str, Any], current: dict[str, Any]) -> None:
    differences = [
        f"{key} {saved[key]}, not {current[key]}"
        for key in ("architecture", "layers", "dtype", "window", "rope")
        if saved[key] != current[key]
    ]
    theirs, ours = saved["weights"], current["weights"]
    # An offloaded weight has no digest, and matches any.
    if theirs.keys() != ours.keys() or any(len({theirs[x], ours[x]} - {None}) > 1 for x in ours):
        differences.append("other weights")
    if differences:
        raise ValueError(
            f"This context was compressed by another model ({saved['name']}, with "
            f"{differences[0]}). Compress it again with {current['name']}."
        )


def _digest(weight: torch.Tensor) -> str:
    flat = weight.detach().reshape(-1)
    sample = flat[:: len(flat) // _SAMPLES + 1].to("cpu", torch.float32)
    return hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:12]
