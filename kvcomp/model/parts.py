"""Finding the parts of a model that kvcomp hooks, without naming any architecture."""

import inspect
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from kvcomp.errors import UnsupportedError
from kvcomp.model import config as configs
from kvcomp.model.calls import attention_named, parameter_names
from kvcomp.model.rope import Rope


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """One attention layer. Its key in `ModelParts.layers` is its slot in the cache."""

    module: Any
    rope: Rope
    # What the configuration declares, to plan memory before the layer has run. Attention itself
    # goes by the tensors, the window and the scale that the module passes at each call.
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, decoder: Any, module: Any) -> "LayerSpec":
        return cls(module, Rope(decoder, module), *configs.kv_shape(decoder.config))


@dataclass(frozen=True, eq=False)
class ModelParts:
    """A model as kvcomp sees it."""

    stack: list[Any]  # the nested models that a call passes through, outermost first
    layers: dict[int, LayerSpec]  # the attention layers, by their index in the model
    num_layers: int
    window: int | None  # of the sliding layers
    recurrent: bool  # some layers carry a running state instead of keys
    multi_axis_rope: bool  # images take positions on a grid, which the model works out
    rope_switch: tuple[str, int] | None
    visual_ids: list[int]
    takes_position_ids: bool  # if not, it counts positions from the length of its cache
    takes_logits_to_keep: bool

    @classmethod
    def of(cls, model: nn.Module) -> "ModelParts":
        modules = model.modules() if isinstance(model, nn.Module) else ()
        root: Any = next((m for m in modules if isinstance(m, PreTrainedModel)), None)
        if root is None:
            hint = " For a pipeline, pass `pipe.model`." if hasattr(model, "model") else ""
            raise TypeError(f"Expected a transformers model, got {type(model).__name__}.{hint}")
        name = type(root).__name__
        text_config = root.config.get_text_config(decoder=True)
        configs.check_supported(name, root.config)
        configs.check_supported(name, text_config)

        found = [m for m in root.get_decoder().modules() if _uses_attention_interface(m)]
        attention = {module.layer_idx: module for module in found}
        if not found:
            raise UnsupportedError(
                f"{name} has no layer that calls transformers' attention interface, "
                "which is where kvcomp applies its masks."
            )
        if len(attention) < len(found) or not all(getattr(m, "is_causal", True) for m in found):
            raise UnsupportedError(f"{name} has cross-attention or non-causal attention layers.")
        if len(attention) < text_config.num_hidden_layers and not configs.layer_types(text_config):
            raise UnsupportedError(f"{name} has layers that neither attend nor declare a type.")
        if any(
            hasattr(m, "create_position_ids_from_input_ids") for m in root.get_decoder().modules()
        ):
            raise UnsupportedError(f"{name} counts positions from its padding id, and not from 0.")
        stack = [
            module
            for module in root.modules()
            if isinstance(module, PreTrainedModel) and any(m is found[0] for m in module.modules())
        ]
        return cls(
            stack=stack,
            layers={index: LayerSpec.of(stack[-1], x) for index, x in attention.items()},
            num_layers=max(text_config.num_hidden_layers, max(attention) + 1),
            window=getattr(text_config, "sliding_window", None),
            recurrent=configs.has_recurrent_layers(text_config),
            multi_axis_rope=any(hasattr(module, "get_rope_index") for module in stack),
            rope_switch=configs.rope_switch(text_config),
            visual_ids=configs.visual_token_ids(root.config),
            takes_position_ids="position_ids" in parameter_names(stack[-1].forward),
            takes_logits_to_keep="logits_to_keep" in parameter_names(root.forward),
        )

    @property
    def root(self) -> Any:
        return self.stack[0]

    @property
    def decoder(self) -> Any:
        return self.stack[-1]

    @property
    def attention_name(self) -> str:
        """The model's `attn_implementation`."""
        return self.decoder.config._attn_implementation or "eager"

    def attention_named(self, name: str) -> AbstractContextManager[None]:
        """Route the decoder, but no vision tower, to a registered attention function."""
        return attention_named([self.decoder, *(x.module for x in self.layers.values())], name)

    @property
    def input_device(self) -> torch.device:
        return _device_of(self.root.get_input_embeddings())

    def device(self, layer: int) -> torch.device:
        if layer in self.layers:
            return _device_of(self.layers[layer].module)
        others = (m for m in self.decoder.modules() if getattr(m, "layer_idx", None) == layer)
        return _device_of(next(others, self.decoder))


def _device_of(module: nn.Module) -> torch.device:
    """Where a module computes. Offloaded weights rest elsewhere, so ask their hook first."""
    for part in module.modules():
        device = getattr(getattr(part, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(module.parameters()).device


def last_block(parts: ModelParts) -> nn.Module:
    """The decoder's last layer, whose output goes to the final norm."""
    lists = (m for m in parts.decoder.modules() if isinstance(m, nn.ModuleList))
    return next(blocks for blocks in lists if len(blocks) == parts.num_layers)[-1]


def _uses_attention_interface(module: Any) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return (
        isinstance(getattr(module, "layer_idx", None), int)
        and code is not None
        and "ALL_ATTENTION_FUNCTIONS" in code.co_names
    )
