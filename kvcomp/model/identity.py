"""Telling whether a compressed context belongs to a model."""

import hashlib
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kvcomp.model.adapters import layers_in_force, virtual_tokens
from kvcomp.model.config import rope_settings
from kvcomp.model.parts import ModelParts
from kvcomp.model.weights import stored_tensors

_SAMPLES = 64  # values read from each weight
_ROPE_KEYS = ("rope_type", "rope_theta", "factor")
_WEIGHT_KEYS = ("weights", "added_weights")
_VIRTUAL = "virtual tokens"


def identify(parts: ModelParts) -> dict[str, Any]:
    """What shapes a model's keys and values, as JSON. The name is for messages only.

    Weights are sampled. Fused experts are left out, as their layout varies between versions.
    """
    config = parts.decoder.config
    named = parts.decoder.named_parameters()
    weights = {name: x for name, x in named if x.ndim <= 2 and "experts" not in name}
    return {
        "name": parts.root.name_or_path or type(parts.root).__name__,
        "architecture": config.model_type,
        "layers": parts.num_layers,
        "dtype": str(parts.root.dtype),
        "window": parts.window,
        "rope": [[rope.get(key) for key in _ROPE_KEYS] for rope in rope_settings(config)],
        "weights": _digests(weights),
        "added_weights": _digests(_added_weights(parts, weights.values())),
        "adapters": _adapters_in_force(parts),
    }


def check_same_model(saved: dict[str, Any], current: dict[str, Any]) -> None:
    differences = [
        f"{key} {saved[key]}, not {current[key]}"
        for key in ("architecture", "layers", "dtype", "window", "rope")
        if saved[key] != current[key]
    ]
    # Older files have no `added_weights`. The oldest have no `adapters`, and no virtual tokens.
    if any(_differ(saved[key], current[key]) for key in _WEIGHT_KEYS if key in saved):
        differences.append("other weights")
    adapters = saved.get("adapters", [x for x in current["adapters"] if _VIRTUAL not in x])
    if adapters != current["adapters"]:
        then, now = (", ".join(x) or "none" for x in (adapters, current["adapters"]))
        differences.append(f"active adapters {then}, not {now}")
    if differences:
        raise ValueError(
            f"This context was compressed by another model ({saved['name']}, with "
            f"{differences[0]}). Compress it again with {current['name']}."
        )
    if "adapters" not in saved and any(".base_layer." in name for name in current["weights"]):
        warnings.warn(
            "This context's file does not say which of the model's adapters was active. If it was "
            "another than now, the answers are wrong: compress it again.",
            stacklevel=1,
        )


def _adapters_in_force(parts: ModelParts) -> list[str]:
    """PEFT switches, disables and scales adapters without changing a weight."""
    found = set()
    for module, name in layers_in_force(parts):
        scales = getattr(module, "scaling", None)
        scale = scales.get(name) if isinstance(scales, dict) else None
        found.add(name if scale is None else f"{name} (scale {float(scale):g})")
    if (embeddings := virtual_tokens(parts)) is not None:
        # Rounded, as an encoder computes them, and its last bits differ between devices.
        digest = _digests({"virtual": embeddings.bfloat16()})["virtual"]
        found.add(f"{len(embeddings)} {_VIRTUAL} ({digest})")
    return sorted(found)


def _added_weights(parts: ModelParts, known: Iterable[Tensor]) -> dict[str, Tensor]:
    """What adapters and quantisers keep outside the decoder's vectors and matrices.

    Those are an adapter's blocks, its weights for the experts or the head, and the codes that GPTQ
    and AWQ hold as buffers.
    """
    seen, adapters = set(map(id, known)), set(getattr(parts.root, "peft_config", None) or ())
    found = {
        name: x
        for name, x in parts.root.named_parameters()
        if id(x) not in seen and ("adaption_" in name or adapters.intersection(name.split(".")))
    }
    buffers = parts.decoder.named_buffers()
    return found | {name: x for name, x in buffers if name.endswith((".qweight", ".scales"))}


def _differ(theirs: dict[str, str | None], ours: dict[str, str | None]) -> bool:
    """An offloaded weight has no digest, and matches any."""
    return theirs.keys() != ours.keys() or any(len({theirs[x], ours[x]} - {None}) > 1 for x in ours)


def _digests(weights: dict[str, Tensor]) -> dict[str, str | None]:
    """The samples come to the host in one copy for each device."""
    digests: dict[str, str | None] = dict.fromkeys(weights)
    for device in {x.device for x in weights.values() if not x.is_meta}:
        samples = {name: _sample(x) for name, x in weights.items() if x.device == device}
        on_host = torch.cat(list(samples.values())).cpu().split(list(map(len, samples.values())))
        for name, sample in zip(samples, on_host, strict=True):
            digests[name] = hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:12]
    return digests


def _sample(weight: Tensor) -> Tensor:
    flat = [x.reshape(-1) for x in stored_tensors(weight)]
    samples = [x[:: len(x) // _SAMPLES + 1].float() for x in flat]
    return samples[0] if len(samples) == 1 else torch.cat([x.to(weight.device) for x in samples])
