"""A forward call whose entries kvcomp stores, with every kind of layer brought to one form.

A subclass only writes keys and values to its tails, and attends. Here, a latent layer's keys and
values become its latents, and a layer with shared KV is given the entries of the layer that it
reads, as they were before any press ran.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from kvcomp.attention.backends import attend
from kvcomp.attention.rule import AttentionRule
from kvcomp.engine.hooks import HookedCall, NewEntries
from kvcomp.errors import UnsupportedError
from kvcomp.model.latent import LatentMaps
from kvcomp.model.parts import ModelParts


class _SharedLayer(NamedTuple):
    new: NewEntries  # as its module passed them
    attended: Any


class StoringCall(HookedCall):
    cache: Any  # each layer that caches has a `PassThroughLayer` in it
    positions: (
        Tensor  # [B, Q]: of the call's tokens in their own rows, once a press has closed gaps
    )

    def __init__(self, parts: ModelParts, backend: str) -> None:
        super().__init__(backend)
        self.parts = parts
        self.attended: dict[int, None] = {}  # the layers that have run
        self._shared: dict[int, _SharedLayer] = {}  # until their last readers have run

    def attend_and_keep(self, new: NewEntries) -> tuple[Tensor, Any]:
        """As `attend`, for a layer that caches. The entries are new, and as they are stored."""
        raise NotImplementedError

    def attend_again(
        self, attended: Any, queries: Tensor, rule: AttentionRule
    ) -> tuple[Tensor, Any]:
        """As `attend`, with another layer's queries over what a layer has `attended` to."""
        inputs = attended.asked_by(queries, rule)
        return attend(inputs, self.backend).movedim(3, 1), inputs

    def attend(self, new: NewEntries) -> tuple[Tensor, Any]:
        if new.layer in self.parts.slot_read_by:
            return self._attend_as_reader(new, self.parts.slot_read_by[new.layer])
        output, attended = self.attend_and_keep(self._as_stored(new))
        self.attended[new.layer] = None
        if self.parts.layers[new.layer].readers:
            self._shared[new.layer] = _SharedLayer(new, attended)
        return output, attended

    def _as_stored(self, new: NewEntries) -> NewEntries:
        spec, slot = self.parts.layers[new.layer], self.cache.layers[new.layer]
        cached = slot.take_update()
        if spec.temperature is not None:
            queries = spec.temperature.corrected(new.queries, slot.get_seq_length(), self.positions)
            new = replace(new, queries=queries)
        if cached is not None and cached[0] is new.keys and cached[1] is new.values:
            if not spec.latent:
                return new
        elif cached is not None and spec.latent:
            return _as_latents(new, *cached)
        raise UnsupportedError(
            f"{type(new.module).__name__} does not attend to the keys and values that it caches, "
            "or to latents that kvcomp can read, so its entries cannot be evicted."
        )

    def _attend_as_reader(self, new: NewEntries, slot: int) -> tuple[Tensor, Any]:
        shared = self._shared.get(slot)
        if shared is None or not _reads(new, shared.new):
            raise UnsupportedError(
                f"Layer {new.layer} ({type(new.module).__name__}) has shared KV, but does not "
                f"attend to the keys and values of layer {slot} under that layer's mask."
            )
        if new.layer == max(self.parts.layers[slot].readers):
            del self._shared[slot]
        # On a model that is spread over devices, the queries go to the entries.
        queries = new.queries.to(shared.new.values)
        output, attended = self.attend_again(shared.attended, queries, new.rule)
        return output.to(new.queries.device), attended


def _as_latents(new: NewEntries, latents: Tensor, rope_keys: Tensor) -> NewEntries:
    """All the module's heads become the query heads of one KV head."""
    maps = LatentMaps.of(new.module, latents, new.values)
    stored = rope_keys.to(new.values.dtype), latents.to(new.values.dtype)
    maps.check_once(new.module, stored, (new.keys, new.values))
    queries, sinks = new.queries.flatten(1, 2)[:, None], new.rule.sinks
    sinks = None if sinks is None else sinks.view(1, -1)
    rule = replace(new.rule, group=queries.shape[2], sinks=sinks, latent=maps)
    return NewEntries(new.module, queries, *stored, rule, new.mask)


def _reads(reader: NewEntries, owner: NewEntries) -> bool:
    if (reader.rule.window, reader.rule.chunked) != (owner.rule.window, owner.rule.chunked):
        return False
    if reader.keys.device != owner.keys.device:  # it was given a copy
        return reader.keys.shape == owner.keys.shape
    return reader.keys is owner.keys and reader.values is owner.values
