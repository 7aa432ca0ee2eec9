"""Telling whether a compressed context belongs to a model, as docs/formats.md gives it."""

import hashlib
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from kvcomp import keys
from kvcomp.model.config import rope_settings
from kvcomp.model.parts import ModelParts
from kvcomp.model.peft_adapters import (
    adds_virtual_tokens,
    layers_in_force,
    peft_wrappers,
    virtual_tokens,
)

_SAMPLES = 64  # values read from each weight
_ROPE_KEYS = ("rope_type", "rope_theta", "factor")
_WEIGHT_KEYS = ("weights", "added_weights")
_VIRTUAL = "virtual tokens"
_THIS_PROCESS = uuid.uuid4().hex  # a lock that a hook holds does not part a context from its model
# These change no key and no value.
_NOT_COMPARED = re.compile(
    r"\b(libraries|padding_idx|loss_type|(bos|eos|pad)_token_id|output_attentions"
    r"|output_hidden_states|return_dict)\b"
)


def weights_key(parts: ModelParts) -> str:
    return _keys(parts, _THIS_PROCESS)["weights"]


def edits_key(parts: ModelParts, tokenizer: Any, unreadable: str | None = None) -> str:
    """Of all else that shapes a loaded model's answers. Running the model may change it."""
    found = _keys(parts, unreadable) | {"weights": ""}
    others = [tokenizer, parts.root.generation_config, parts.attention_name]
    return keys.digest([found, keys.of_object(others, unreadable), _adapters_in_force(parts)])


def _keys(parts: ModelParts, unreadable: str | None) -> dict[str, str]:
    found = keys.of_model(parts.root, unreadable)
    for wrapper in filter(adds_virtual_tokens, peft_wrappers(parts)):
        encoder = keys.of_model(wrapper.prompt_encoder, unreadable)
        found["weights"] = keys.digest([found["weights"], encoder["weights"]])
    return found


class Identity(Mapping[str, Any]):
    """What shapes a model's keys and values, as JSON. The name is for messages only.

    Working it out reads every weight. So that is done when it is first needed, and a call that is
    given no compressed context, and returns none, does not pay for it.
    """

    def __init__(self, parts: ModelParts, lock: AbstractContextManager[Any] | None = None) -> None:
        self._parts, self._lock = parts, lock or nullcontext()

    def __getitem__(self, name: str) -> Any:
        return self._known("_sampled" if name in _WEIGHT_KEYS else "_facts")[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._known("_facts"), *_WEIGHT_KEYS])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _known(self, part: str) -> Any:
        """Another thread's step puts hooks on the model, so working a part out waits for it."""
        with nullcontext() if part in vars(self) else self._lock:
            return getattr(self, part)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        parts, config = self._parts, self._parts.decoder.config
        found = _keys(parts, _THIS_PROCESS)
        return {
            "name": parts.root.name_or_path or type(parts.root).__name__,
            "architecture": config.model_type,
            "layers": parts.num_layers,
            "dtype": str(parts.root.dtype),
            "window": parts.window,
            "rope": [[rope.get(key) for key in _ROPE_KEYS] for rope in rope_settings(config)],
            "adapters": _adapters_in_force(parts),
            "experts": any("experts" in name for name, _ in parts.decoder.named_parameters()),
            "transformers": transformers.__version__,
            "digests": {name: x for name, x in found.items() if not _NOT_COMPARED.search(name)},
        }

    @cached_property
    def _sampled(self) -> dict[str, Any]:
        """All that releases up to 0.6.0 store of the weights, and compare."""
        named = self._parts.decoder.named_parameters()
        weights = {name: x for name, x in named if x.ndim <= 2 and "experts" not in name}
        added = _added_weights(self._parts, weights.values())
        return {"weights": _digests(weights), "added_weights": _digests(added)}


def check_same_model(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    if (difference := next(_differences(saved, current), None)) is not None:
        raise ValueError(
            f"This context was compressed by another model ({saved['name']}, with "
            f"{difference}). Compress it again with {current['name']}."
        )
    if "digests" not in saved and (part := _not_recorded(saved, current)):
        raise ValueError(
            f"This context's file is from an earlier release, which did not record a model's "
            f"{part}, so it may be from another model. Compress it again with {current['name']}."
        )


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    for key in ("architecture", "layers", "dtype", "window", "rope"):
        if saved[key] != current[key]:
            yield f"{key} {saved[key]}, not {current[key]}"
    if saved.get("adapters", current["adapters"]) != current["adapters"]:
        then, now = (", ".join(x["adapters"]) or "none" for x in (saved, current))
        yield f"active adapters {then}, not {now}"
    if "digests" not in saved:
        if any(_differ(saved[key], current[key]) for key in _WEIGHT_KEYS if key in saved):
            yield "other weights"
        return
    theirs, ours = saved["digests"], current["digests"]
    if theirs["weights"] != ours["weights"]:
        yield "other weights"
    if theirs.get("code") != ours.get("code"):
        yield "other hooks or code, or other values that those read"
    # Libraries add some attributes as they run, and each version has its own classes and options.
    same_version = saved["transformers"] == current["transformers"]
    if same_version and theirs["classes"] != ours["classes"]:
        yield "other modules"
    for name in sorted((theirs.keys() | ours.keys()) - {"classes"}):
        counts = (name in theirs and name in ours) or (same_version and name.startswith("config"))
        if counts and theirs.get(name) != ours.get(name):
            yield f"another value of the {name}"


def _not_recorded(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """A part of the model of which an older file, with its samples alone, says nothing."""
    has_adapters = current["adapters"] or any(".base_layer." in x for x in current["weights"])
    parts = {
        "hooks or other code of yours": "code" in current["digests"],
        "adapters": has_adapters and "adapters" not in saved,
        "adapted or quantised weights": current["added_weights"] and "added_weights" not in saved,
        "experts": current["experts"],
        "offloaded weights": None in (*saved["weights"].values(), *current["weights"].values()),
    }
    return next((name for name, is_missing in parts.items() if is_missing), None)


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
    """An offloaded weight has no sample."""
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
    flat = [x.reshape(-1) for x in keys.stored_tensors(weight)]
    samples = [x[:: len(x) // _SAMPLES + 1].float() for x in flat]
    return samples[0] if len(samples) == 1 else torch.cat([x.to(weight.device) for x in samples])
