"""Telling whether a compressed context belongs to a model."""

import hashlib
import warnings
from typing import Any

import torch

from kvcomp.model.config import rope_settings
from kvcomp.model.parts import ModelParts

_SAMPLES = 64  # values read from each weight
_ROPE_KEYS = ("rope_type", "rope_theta", "factor")


def identify(parts: ModelParts) -> dict[str, Any]:
    """What shapes a model's keys and values, as JSON. The name is for messages only.

    Weights are sampled. Fused experts are left out, as their layout varies between versions.
    """
    config = parts.decoder.config
    named = parts.decoder.named_parameters()
    weights = _digests({name: x for name, x in named if x.ndim <= 2 and "experts" not in name})
    return {
        "name": parts.root.name_or_path or type(parts.root).__name__,
        "architecture": config.model_type,
        "layers": parts.num_layers,
        "dtype": str(parts.root.dtype),
        "window": parts.window,
        "rope": [[rope.get(key) for key in _ROPE_KEYS] for rope in rope_settings(config)],
        "weights": weights,
        "adapters": _adapters_in_force(parts),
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
    if saved.get("adapters", current["adapters"]) != current["adapters"]:
        then, now = (", ".join(x["adapters"]) or "none" for x in (saved, current))
        differences.append(f"active adapters {then}, not {now}")
    if differences:
        raise ValueError(
            f"This context was compressed by another model ({saved['name']}, with "
            f"{differences[0]}). Compress it again with {current['name']}."
        )
    if "adapters" not in saved and any(".base_layer." in name for name in ours):
        warnings.warn(
            "This context's file does not say which of the model's adapters was active. If it was "
            "another than now, the answers are wrong: compress it again.",
            stacklevel=1,
        )


def _adapters_in_force(parts: ModelParts) -> list[str]:
    """PEFT switches, disables and scales adapters without changing a weight."""
    found = set()
    for module in parts.root.modules():
        is_tuned = isinstance(getattr(type(module), "disable_adapters", None), property)
        if is_tuned and not module.disable_adapters:
            scales = getattr(module, "scaling", None)
            for name in module.active_adapters:
                scale = scales.get(name) if isinstance(scales, dict) else None
                found.add(name if scale is None else f"{name} (scale {float(scale):g})")
    return sorted(found)


def _digests(weights: dict[str, torch.Tensor]) -> dict[str, str | None]:
    """The samples come to the host in one copy for each device."""
    digests: dict[str, str | None] = dict.fromkeys(weights)
    for device in {x.device for x in weights.values() if not x.is_meta}:
        flat = {name: x.detach().reshape(-1) for name, x in weights.items() if x.device == device}
        samples = [x[:: len(x) // _SAMPLES + 1].float() for x in flat.values()]
        on_host = torch.cat(samples).cpu().split([len(sample) for sample in samples])
        for name, sample in zip(flat, on_host, strict=True):
            digests[name] = hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:12]
    return digests
