"""Finding the parts of a model that kvcomp hooks, without naming any architecture."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from kvcomp.errors import UnsupportedError
from kvcomp.model import config
from kvcomp.model.attention_interface import check_attention_is_stock, forwards_that_attend
from kvcomp.model.calls import attention_named, parameter_names
from kvcomp.model.projections import latent_sizes
from kvcomp.model.rope import Rope, Temperature


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """An attention layer that caches. Its key in `ModelParts.layers` is its slot in the cache."""

    module: Any
    rope: Rope
    # By index: the attention modules of later layers that have no slot, and read this one.
    readers: dict[int, Any]
    latent: bool  # it caches latents; see `LatentMaps`
    chunk_size: int | None  # if a token sees only its own chunk of the text
    temperature: Temperature | None
    # What the configuration declares, to plan memory before the layer has run. Attention itself
    # goes by the tensors, the window and the scale that the module passes at each call.
    kv_heads: int
    key_size: int
    value_size: int
    layer_type: str | None

    @classmethod
    def of(cls, decoder: Any, module: Any, readers: dict[int, Any]) -> "LayerSpec":
        if (sizes := latent_sizes(module)) is not None:
            kv_heads, key_size, value_size = 1, *sizes
        else:
            kv_heads, key_size = config.kv_shape(decoder.config, module.layer_idx)
            value_size = key_size
        return cls(
            module,
            Rope(decoder, module),
            readers,
            latent=sizes is not None,
            chunk_size=config.chunk_size(decoder.config, module.layer_idx),
            temperature=Temperature.of(module),
            kv_heads=kv_heads,
            key_size=key_size,
            value_size=value_size,
            layer_type=config.layer_type(decoder.config, module.layer_idx),
        )

    @cached_property
    def kind(self) -> tuple[Any, ...]:
        """Equal for layers that differ only in their weights, and so rotate their keys alike."""
        settings = {k: x for k, x in vars(self.module).items() if isinstance(x, int | str | None)}
        settings.pop("layer_idx", None)
        return type(self.module), self.layer_type, frozenset(settings.items())


@dataclass(frozen=True, eq=False)
class ModelParts:
    """A model as kvcomp sees it."""

    outermost: nn.Module  # as the caller gave it: the root, or a wrapper such as PEFT's
    stack: list[Any]  # the nested models that a call passes through, outermost first
    layers: dict[int, LayerSpec]  # the attention layers that cache, by their index in the model
    slot_read_by: dict[int, int]  # for each other attention layer: the one whose cache it reads
    depth: int  # all of the decoder's layers
    num_layers: int  # without those at the end that only read another layer's cache
    window: int | None  # of the sliding layers, or the chunk size of the chunked ones
    embeds_ids_per_layer: bool  # each layer looks the token's id up in a table of its own
    recurrent: bool  # some layers carry a running state instead of keys
    scan_restarts: bool  # a call of several tokens runs them from an empty state, not the cached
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
        config.check_supported(name, root.config)
        config.check_supported(name, text_config)

        attention = _attention_modules(root, text_config)
        found = list(attention.values())
        recurrent = config.has_recurrent_layers(text_config)
        if recurrent and _keeps_own_state(root):
            raise UnsupportedError(
                f"{name} keeps its recurrent state outside the cache, in its layers or in a cache "
                "class of its own, so one context would leak into the next."
            )
        stack = [
            module
            for module in root.modules()
            if isinstance(module, PreTrainedModel) and any(m is found[0] for m in module.modules())
        ]
        check_attention_is_stock(stack[-1], found)
        slot_read_by = _slots_read(name, text_config, attention)
        readers: dict[int, dict[int, Any]] = {i: {} for i in attention if i not in slot_read_by}
        for reader, slot in slot_read_by.items():
            readers[slot][reader] = attention[reader]
        depth = max(text_config.num_hidden_layers, max(attention) + 1)
        return cls(
            outermost=model,
            stack=stack,
            layers={i: LayerSpec.of(stack[-1], attention[i], own) for i, own in readers.items()},
            slot_read_by=slot_read_by,
            depth=depth,
            num_layers=1 + max(index for index in range(depth) if index not in slot_read_by),
            window=config.window(text_config),
            embeds_ids_per_layer=bool(getattr(text_config, "hidden_size_per_layer_input", 0)),
            recurrent=recurrent,
            scan_restarts=recurrent and any(map(_is_mamba_1, stack[-1].modules())),
            multi_axis_rope=any(hasattr(module, "get_rope_index") for module in stack),
            rope_switch=config.rope_switch(text_config),
            visual_ids=config.visual_token_ids(root.config),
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
    def attention_modules(self) -> list[Any]:
        """Those that cache, and those that read another's cache."""
        return [m for x in self.layers.values() for m in (x.module, *x.readers.values())]

    @cached_property
    def windowed_layers(self) -> frozenset[int]:
        """Those that slide, or attend in chunks."""
        layers = {} if self.window is None else self.layers
        return frozenset(i for i, x in layers.items() if x.layer_type != "full_attention")

    @property
    def attention_name(self) -> str:
        """The model's `attn_implementation`."""
        return self.decoder.config._attn_implementation or "eager"

    def attention_named(self, name: str) -> AbstractContextManager[None]:
        """Route the decoder, but no vision tower, to a registered attention function."""
        return attention_named([self.decoder, *self.attention_modules], name)

    @property
    def input_device(self) -> torch.device:
        return _device_of(self.root.get_input_embeddings())

    def device(self, layer: int) -> torch.device:
        if layer in self.layers:
            return _device_of(self.layers[layer].module)
        others = (m for m in self.decoder.modules() if getattr(m, "layer_idx", None) == layer)
        return _device_of(next(others, self.decoder))


def last_block(parts: ModelParts) -> nn.Module:
    """The decoder's last layer, whose output goes to the final norm."""
    lists = (m for m in parts.decoder.modules() if isinstance(m, nn.ModuleList))
    return next(blocks for blocks in lists if len(blocks) == parts.depth)[-1]


def embedding_format(parts: ModelParts) -> tuple[int, torch.dtype]:
    """The width and the dtype of a token's embedding.

    A quantised table's weight has others, and an adapted table may build a copy when it is read.
    """
    table = parts.root.get_input_embeddings()
    weight = table._parameters.get("weight")
    is_plain = isinstance(table, nn.Embedding) and type(weight) is nn.Parameter
    if is_plain and weight.is_floating_point() and weight.element_size() > 1:
        return weight.shape[1], weight.dtype
    with torch.no_grad():  # `forward`, as a hook on the table may be waiting for the real input
        one = table.forward(torch.zeros(1, 1, dtype=torch.long, device=parts.input_device))
    return one.shape[-1], one.dtype


def _attention_modules(root: Any, text_config: Any) -> dict[int, Any]:
    """By their layers' indices. Refuses a model that attends in any other way."""
    name = type(root).__name__
    found = [m for m in root.get_decoder().modules() if _uses_attention_interface(m)]
    attention = {module.layer_idx: module for module in found}
    if not found:
        raise UnsupportedError(
            f"{name} has no layer that calls transformers' attention interface, "
            "which is where kvcomp applies its masks. A `forward` that was replaced by one "
            "that attends by itself cannot read a compressed cache."
        )
    if len(attention) < len(found) or not all(getattr(m, "is_causal", True) for m in found):
        raise UnsupportedError(f"{name} has cross-attention or non-causal attention layers.")
    if len(attention) < text_config.num_hidden_layers and not config.layer_types(text_config):
        raise UnsupportedError(f"{name} has layers that neither attend nor declare a type.")
    for index in sorted(set(range(text_config.num_hidden_layers)) - attention.keys()):
        if config.layer_type(text_config, index) in config.ATTENTION_LAYERS:
            raise UnsupportedError(
                f"Layer {index} of {name} does not call transformers' attention interface, so "
                "it cannot read a compressed cache. Has its attention been replaced?"
            )
    if any(hasattr(m, "create_position_ids_from_input_ids") for m in root.get_decoder().modules()):
        raise UnsupportedError(f"{name} counts positions from its padding id, and not from 0.")
    return attention


def _uses_attention_interface(module: Any) -> bool:
    """Each call checks that it really does."""
    is_layer = isinstance(getattr(module, "layer_idx", None), int)
    return is_layer and bool(forwards_that_attend(module))


def _keeps_own_state(root: Any) -> bool:
    takes_stock_cache = getattr(root, "_supports_default_dynamic_cache", lambda: True)()
    return not takes_stock_cache or any(hasattr(m, "recurrent_states") for m in root.modules())


def _is_mamba_1(module: Any) -> bool:
    """Its selective scan takes no initial state, in transformers and in the kernel alike."""
    return hasattr(module, "x_proj") and hasattr(module, "dt_proj")


def _slots_read(name: str, text_config: Any, attention: dict[int, Any]) -> dict[int, int]:
    """A layer that shares KV reads the last earlier layer of its type that has a cache.

    Each call checks that it really does.
    """
    last_of_type: dict[str | None, int] = {}
    slots = {}
    for index, module in sorted(attention.items()):
        kind = config.layer_type(text_config, index)
        if not getattr(module, "is_kv_shared_layer", False):
            last_of_type[kind] = index
        elif kind in last_of_type:
            slots[index] = last_of_type[kind]
        else:
            raise UnsupportedError(
                f"Layer {index} of {name} has shared KV that none of its own layers makes, as in "
                "a draft model that reads its target's cache. Compress the target instead."
            )
    return slots


def _device_of(module: nn.Module) -> torch.device:
    """Where a module computes. Offloaded weights rest elsewhere, so ask their hook first."""
    for part in module.modules():
        device = getattr(getattr(part, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(chain(module.parameters(), module.buffers())).device  # GPTQ has only buffers
