"""Checking a context from a file against the model, before a kernel reads it.

A header can name the right model over tensors that are not that model's. A config does not tell
every shape, so the model is run on two tokens, once, to see what it stores.
"""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from kvcomp.cache.consistency import form, require
from kvcomp.cache.row_table import Row
from kvcomp.cache.segment import SIDES, Segment
from kvcomp.engine.attended import AttendedLayer
from kvcomp.engine.context import Context
from kvcomp.engine.forward import ForwardCall, RowInput
from kvcomp.engine.runtime import lock_of
from kvcomp.keys import unwatched
from kvcomp.model.caches import RecurrentStates
from kvcomp.model.parts import ModelParts
from kvcomp.model.training import evaluating, modules_in_training


class _Stores(NamedTuple):
    """What a model stores. The states are on the meta device."""

    shapes: dict[int, tuple[int, int, int]]  # by layer: KV heads, key size and value size
    dtypes: dict[int, torch.dtype]
    states: RecurrentStates


_KNOWN = WeakKeyDictionary[nn.Module, dict[torch.dtype, _Stores]]()


@dataclass(frozen=True, eq=False)
class LoadedContext(Context):
    """Whatever reads a context first moves it to the model's devices, so it is checked there."""

    def on_devices_of(self, parts: ModelParts) -> Context:
        known = _KNOWN.setdefault(parts.decoder, {})
        if parts.root.dtype not in known:
            known[parts.root.dtype] = _observed(parts)
        try:
            _check_entries(self, known[parts.root.dtype])
            _check_states(self, known[parts.root.dtype], parts.root.dtype)
            _check_ids(self, parts)
        except ValueError as error:
            raise ValueError(
                f"This saved context does not fit the model: {error}. Compress it again."
            ) from None
        return super().on_devices_of(parts)


@torch.no_grad()
def _observed(parts: ModelParts) -> _Stores:
    layers: list[AttendedLayer] = []
    with (
        lock_of(parts),
        unwatched(parts.root),
        evaluating(modules_in_training(parts.root)),
        torch.autocast(parts.input_device.type, enabled=False),
    ):
        call = ForwardCall(parts, "eager", [RowInput(Row(), [0, 0])], on_layer=layers.append)
        call.fill_cache(None)
    entries = {layer.index: layer.entries for layer in layers if layer.entries is not None}
    states = call.recurrent_states(0)
    return _Stores(
        {i: (k.shape[1], k.shape[2], v.shape[2]) for i, (k, v) in entries.items()},
        {i: keys.dtype for i, (keys, _) in entries.items()},
        {i: {name: x.to("meta") for name, x in own.items()} for i, own in states.items()},
    )


def _check_entries(context: Context, stores: _Stores) -> None:
    layers, wanted = context.stack.layers, sorted(stores.shapes)
    require(list(layers) == wanted, f"it has the layers {list(layers)}, and not {wanted}")
    for index, (first, *_) in layers.items():
        shape = first.heads, *first.sizes
        require(
            shape == stores.shapes[index],
            f"in layer {index}, its KV heads, key size and value size are {shape}, and not "
            f"{stores.shapes[index]}",
        )
    plain = [(i, dtype) for i, own in layers.items() for x in own for dtype in _plain_dtypes(x)]
    under_autocast = {dtype for _, dtype in plain} in ({torch.float16}, {torch.bfloat16})
    for index, dtype in plain:
        own = stores.dtypes[index]
        fits = dtype == own or (under_autocast and own == torch.float32)
        require(fits, f"in layer {index}, it has entries in {dtype}, and not {own}")


def _plain_dtypes(segment: Segment) -> list[torch.dtype]:
    coded = [side for side, coding in segment.codings.items() if coding.codec is not None]
    return [segment.columns[side].dtype for side in SIDES if side not in coded]


def _check_states(context: Context, stores: _Stores, dtype: torch.dtype) -> None:
    """A recurrent layer's kernel decides whether its state is in float32."""
    for index in sorted(context.recurrent_states.keys() | stores.states.keys()):
        saved, own = context.recurrent_states.get(index, {}), stores.states.get(index, {})
        for name in sorted(saved.keys() | own.keys()):
            found, wanted = saved.get(name), own.get(name)
            fits = found is not None and wanted is not None and found.shape == wanted.shape
            require(
                fits and saved[name].dtype in (own[name].dtype, dtype, torch.float32),
                f"`state.{index}.{name}` is {form(found)}, and the model's is {form(wanted)}",
            )


def _check_ids(context: Context, parts: ModelParts) -> None:
    ids, count = context.prompt.tokens.ids, parts.decoder.config.vocab_size
    count = max(count, getattr(parts.root.get_input_embeddings(), "num_embeddings", 0))
    unknown = sorted(set(ids[ids >= count].tolist()).difference(parts.visual_ids))
    require(not unknown, f"it has the token ids {unknown[:3]}, and the model has {count} tokens")
