"""Gradients through the states of recurrent layers, which transformers overwrites in place."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvcomp.model.caches import is_recurrent


def guard_recurrent_states(cache: Any) -> None:
    """Keep a forward call from writing to a state that a backward pass needs."""
    for layer in filter(is_recurrent, cache.layers):
        if torch.is_grad_enabled():
            layer.update_recurrent_state = partial(_update_a_copy, layer)
        # A write under `no_grad` would leave a state the graph of the numbers that it replaces.
        for states in (layer.conv_states, layer.recurrent_states):
            for index, state in states.items():
                if state is not None and state.requires_grad:
                    states[index] = state.clone()


def release_recurrent_states(cache: Any) -> None:
    for layer in filter(is_recurrent, cache.layers):
        vars(layer).pop("update_recurrent_state", None)


def _update_a_copy(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The call has read the old state, so autograd may have saved it."""
    for index, state in layer.recurrent_states.items():
        if state is not None:
            layer.recurrent_states[index] = state.clone()
    return type(layer).update_recurrent_state(layer, *args, **kwargs)
