"""Reading and building transformers' own cache layers, and the states of recurrent ones."""

import copy
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers import cache_utils as stock

from kvcomp.errors import UnsupportedError

LayerBase = stock.CacheLayerMixin
RecurrentStates = dict[int, dict[str, Tensor]]  # one row's, by layer and then by name

_DYNAMIC = (stock.DynamicLayer, stock.DynamicSlidingWindowLayer)
_STATIC = (stock.StaticLayer, stock.StaticSlidingWindowLayer)
_QUANTIZED = (stock.HQQQuantizedLayer, stock.QuantoQuantizedLayer)


class PassThroughLayer(LayerBase):
    """Stands in a cache for an attention layer whose entries kvcomp stores and reads by itself."""

    is_sliding = False
    supports_early_init = False
    is_initialized = True

    def __init__(self, seen: int = 0) -> None:
        self._seen = seen
        self._updated_with: tuple[Tensor, Tensor] | None = None

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._updated_with = key_states, value_states
        return key_states, value_states

    def take_update(self) -> tuple[Tensor, Tensor] | None:
        """What the module has given to the cache since this was last asked."""
        given, self._updated_with = self._updated_with, None
        return given

    def get_seq_length(self) -> Any:
        return self._seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """There is nothing to allocate."""


class PassThroughCache(stock.DynamicCache):
    """What the engine gives the model for one call. Only its recurrent layers hold anything."""

    def __init__(self, config: Any, attention_layers: Collection[int], seen: int) -> None:
        count = config.num_hidden_layers
        # Reading the layers' types takes as long as a small model's step, so it is done if needed.
        super().__init__(config=config if len(attention_layers) < count else None)
        others = dict(enumerate(self.layers))
        self.layers = [
            PassThroughLayer(seen) if index in attention_layers else others[index]
            for index in sorted({*others, *attention_layers})
        ]


def check_replaceable(cache: Any, indices: list[int]) -> None:
    """Refuse a cache whose attention layers do more than hold keys and values."""
    if getattr(cache, "offloading", False):
        raise UnsupportedError("An offloading cache cannot be compressed. Pass a DynamicCache.")
    layers = all_layers(cache, max(indices) + 1)
    for index in indices:
        if type(layers[index]) not in _DYNAMIC + _STATIC + _QUANTIZED:
            raise UnsupportedError(
                f"Layer {index} of this {type(cache).__name__} is a {type(layers[index]).__name__},"
                " which cannot be compressed. Pass a DynamicCache, StaticCache or QuantizedCache."
            )


def all_layers(cache: Any, count: int) -> list[Any]:
    """The cache's layers, with those that a cache made without a config adds on first use."""
    if not isinstance(cache, Cache) or not hasattr(cache, "layers"):
        raise TypeError(f"Expected a DynamicCache or a StaticCache, got {type(cache).__name__}.")
    layers = list(cache.layers)
    if len(layers) < count:
        if cache.layer_class_to_replicate is None:
            raise ValueError(f"The cache has {len(layers)} layers, but the model has {count}.")
        layers += [cache.layer_class_to_replicate() for _ in range(count - len(layers))]
    return layers


def capacity(cache: Any, window: int | None) -> int | None:
    """A StaticCache's `max_cache_len`; None for a cache without a limit.

    A sliding layer that is as long as its window overwrites itself, and so sets no limit.
    """
    layers = [layer for layer in cache.layers if isinstance(layer, _STATIC)]
    limits = [x.max_cache_len for x in layers if not x.is_sliding or x.max_cache_len != window]
    return max(limits, default=None)


def bits(cache: Any) -> int | None:
    """A QuantizedCache's bit width."""
    return next((x.nbits for x in cache.layers if isinstance(x, _QUANTIZED)), None)


def check_room(needed: int, limit: int | None) -> None:
    if limit is not None and needed > limit:
        raise ValueError(
            f"The StaticCache is full: {needed} tokens, evicted ones and padding included, do not "
            f"fit its max_cache_len of {limit}. Make a larger one, or pass a DynamicCache."
        )


def blank(layer: Any) -> Any:
    """An empty stock layer of the same kind and size."""
    if isinstance(layer, _QUANTIZED):
        return copy.copy(layer)  # it is empty, as only a plain cache can be repaired
    if isinstance(layer, _STATIC):
        size = layer.max_cache_len
        return type(layer)(max_cache_len=size, sliding_window=size)
    return type(layer)(sliding_window=getattr(layer, "sliding_window", None))


def holds_all_it_should(layer: Any, seen: int) -> bool:
    """Whether a stock layer is as the model left it after `seen` tokens."""
    if type(layer) not in _DYNAMIC:
        return True
    if layer.is_sliding:
        return _stored_length(layer) >= min(seen, layer.sliding_window - 1)
    return _stored_length(layer) == seen


def _stored_length(layer: Any) -> int:
    return 0 if layer.keys is None or layer.keys.ndim < 4 else layer.keys.shape[-2]


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, stock.LinearAttentionCacheLayerMixin)


def copy_of(layer: Any) -> Any:
    """A copy that later steps leave alone. Recurrent states and static lengths change in place."""
    if not is_recurrent(layer):
        twin = copy.copy(layer)
        if isinstance(layer, _STATIC):
            twin.cumulative_length = layer.cumulative_length.clone()
        return twin

    @torch.enable_grad()  # a state that is put back keeps its graph
    def cloned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cloned(item) for key, item in value.items()}
        return value.clone() if isinstance(value, Tensor) else value

    twin = copy.copy(layer)
    vars(twin).update(cloned(vars(layer)))
    return twin


def freeze(layer: Any) -> None:
    """Stop a recurrent layer from overwriting its state, which a backward pass needs."""
    layer.update_recurrent_state = lambda state, *args, **kwargs: state


def recurrent_states(layer: Any) -> dict[str, Tensor]:
    """A recurrent layer's state, named `conv.<i>` and `recurrent.<i>`; rows come first."""
    kinds = {"conv": layer.conv_states, "recurrent": layer.recurrent_states}
    return {
        f"{kind}.{index}": state
        for kind, states in kinds.items()
        for index, state in states.items()
        if state is not None
    }


def states_of_row(cache: Any, row: int) -> RecurrentStates:
    """A copy of one row's recurrent states; empty for a model that has none."""
    layers = {i: recurrent_states(x) for i, x in enumerate(cache.layers) if is_recurrent(x)}
    return {
        index: {name: state[row : row + 1].clone() for name, state in states.items()}
        for index, states in layers.items()
        if states
    }


def load_states(cache: Any, rows: Sequence[RecurrentStates], seen: int) -> None:
    """Put the rows' recurrent states into an empty cache."""
    for index, names in rows[0].items():
        layer = cache.layers[index]
        for name in names:
            kind, number = name.split(".")
            update = layer.update_conv_state if kind == "conv" else layer.update_recurrent_state
            update(torch.cat([row[index][name] for row in rows]), int(number))
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(seen)


def guard_recurrent_states(cache: Any) -> None:
    """Keep a forward call from overwriting, in place, a state that a backward pass needs."""
    for layer in filter(is_recurrent, cache.layers):
        if torch.is_grad_enabled():
            layer.update_recurrent_state = partial(_update_a_copy, layer)
        # A write under `no_grad` would leave a state the graph of the numbers that it replaces.
        for states in (layer.conv_states, layer.recurrent_states):
            for index, state in states.items():
                if state is not None and state.requires_grad:
                    states[index] = state.clone()


def release_recurrent_states(cache: Any) -> None:
    """Undo `guard_recurrent_states`, once the call has ended."""
    for layer in filter(is_recurrent, cache.layers):
        vars(layer).pop("update_recurrent_state", None)


def _update_a_copy(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The call has read the old state, so autograd may have saved it."""
    for index, state in layer.recurrent_states.items():
        if state is not None:
            layer.recurrent_states[index] = state.clone()
    return type(layer).update_recurrent_state(layer, *args, **kwargs)
