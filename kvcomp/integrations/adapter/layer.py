"""One layer of a compressed cache."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from kvcomp.cache.dense import DenseLayer, unpack
from kvcomp.cache.gradients import deep_copy
from kvcomp.cache.segment import SIDES, Segments
from kvcomp.integrations.adapter.state import CacheState
from kvcomp.model.caches import PassThroughLayer
from kvcomp.model.parts import LayerSpec

_Side = TypeVar("_Side")
_SPARE_SLOTS = 16  # the least that the tail grows by


class RaggedLayer(PassThroughLayer):
    """Each row reads its segments, which the shared state holds, and then this layer's tail."""

    def __init__(self, state: CacheState, spec: LayerSpec, blank: Any, is_first: bool) -> None:
        super().__init__()
        self.state, self.index = state, int(spec.module.layer_idx)
        self.readers = list(spec.readers)  # the layers with shared KV that read this one
        self._latent = spec.latent
        self.blank = blank  # the empty stock layer that `reset` goes back to
        self.is_first = is_first  # transformers edits a cache layer by layer; one edits the state
        self.rows = len(state.rows)
        self.tail: tuple[Tensor, Tensor] | None = None  # keys, values [B, H, room, D]
        self.cropped_by_hand = False  # if so, the segments' positions only give an order

    def __deepcopy__(self, memo: dict[int, Any]) -> "RaggedLayer":
        tensors = [*(self.tail or ())]
        for row in self.state.rows:
            tensors += row.lookback.tensors()
            for segment in (x for stack in row.stacks for x in stack.all_segments()):
                tensors += segment.tensors(links=True)
        return deep_copy(self, tensors, memo)

    def append(self, keys: Tensor, values: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Write new entries to the slots that the state gave them, and return the tail."""
        length = self.state.ids.shape[1]
        if not torch.compiler.is_compiling():
            self._make_room(keys, values, length)
        assert self.tail is not None
        self.tail[0].index_copy_(2, slots, keys)
        self.tail[1].index_copy_(2, slots, values)
        return self.tail[0][:, :, :length], self.tail[1][:, :, :length]

    def _make_room(self, keys: Tensor, values: Tensor, length: int) -> None:
        old = self.tail
        if old is not None and old[0].shape[2] >= length:
            read_only = old[0].is_inference() and not torch.is_inference_mode_enabled()
            if not (read_only or old[0].requires_grad or old[1].requires_grad):
                return
        if self.state.cursor is None and self.state.start:
            length += max(_SPARE_SLOTS, (length - keys.shape[2]) // 2)
        self.tail = _allocate(keys, length), _allocate(values, length)
        for new, held in zip(self.tail, old or (), strict=False):
            new[:, :, : held.shape[2]] = held[:, :, :length]

    def reserve(self) -> None:
        """Allocate a static tail now, as a compiled step cannot."""
        segment = self.segments(0)[0]
        shape = (self.rows, segment.heads, self.state.ids.shape[1])
        like = segment.keys.new_empty(0, dtype=segment.dtype)
        keys, values = (like.new_zeros(*shape, size) for size in segment.sizes)
        self.tail = keys, values
        for tensor in (*self.tail, self.state.ids, self.state.cursor):
            torch._dynamo.mark_static_address(tensor, guard=False)

    def converted(self, keys: _Side, values: _Side) -> tuple[_Side, _Side]:
        """Our keys and values as a stock layer's, or the reverse. Its keys are the latents."""
        return (values, keys) if self._latent else (keys, values)

    def segments(self, row: int) -> Segments:
        """None of them, until the layer has been compressed."""
        stacks = self.state.rows[row].stacks
        return stacks[0].layers.get(self.index, ()) if stacks else ()

    def row(self, row: int) -> DenseLayer:
        """All that one row holds, its tail included."""
        if self.tail is None:
            return unpack(self.segments(row))
        positions = self.state.positions()[row].to(self.tail[0].device)
        keys, values = (tensor[row, :, : len(positions)] for tensor in self.tail)
        if not (real := positions >= 0).all():
            keys, values, positions = keys[:, real], values[:, real], positions[real]
        return unpack(self.segments(row), (keys, values, positions.expand(len(keys), -1)))

    # The rest is the interface that transformers expects of a cache layer.

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Pass the new entries on: kvcomp's attention function stores them and reads the rest."""
        self._check_attached()
        return super().update(key_states, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.state.capacity is not None:  # `generate` asks these ahead of the forward call
            return self.state.capacity, 0
        self._check_attached()
        return self.get_seq_length() + query_length, 0

    def _check_attached(self) -> None:
        if self.state.call is None:
            raise RuntimeError(
                "This cache is compressed, and the bare model would read it wrongly. "
                "Call the model inside `with kvcomp.attach(model):`."
            )

    def get_seq_length(self) -> Any:
        """The slots seen, not those stored: `generate` skips this many tokens."""
        state = self.state
        if state.call is not None:
            return state.call.past
        if state.cursor is not None and torch.compiler.is_compiling():
            return state.start + state.cursor
        return state.seen

    def get_max_length(self) -> int:
        return self.state.capacity or -1

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        return self.state.capacity is not None

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        """If so, `generate` may take a step too many, and crop it. No crop undoes an eviction."""
        return not self.state.evicts_while_decoding

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        """A dense copy `[B, H, T, D]`, where all heads hold equally many."""
        return self._dense(self.converted(*SIDES)[0])

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self._dense(self.converted(*SIDES)[1])

    def _dense(self, side: str) -> Tensor:
        rows = [self.row(row) for row in range(self.rows)]
        if len({x.positions.shape for x in rows}) > 1 or any((x.positions < 0).any() for x in rows):
            raise AttributeError(
                "This layer's heads or rows hold different numbers of tokens, so it has no dense "
                "keys or values. See kvcomp.kept_positions(cache, layer)."
            )
        return torch.stack([getattr(row, side) for row in rows])

    def reset(self) -> None:
        # Become the stock layer again, so that the emptied cache also serves a bare model.
        self.__class__, self.__dict__ = type(self.blank), dict(vars(self.blank))

    def crop(self, tokens_to_remove: int) -> None:
        if not self.is_first:
            return
        if not 0 <= -tokens_to_remove <= self.state.used:
            raise ValueError(
                f"crop({tokens_to_remove}): pass minus the number of tokens to remove, at most the "
                f"{self.state.used} that were fed since the cache was last compressed or rounded."
            )
        self.state.crop(-tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.tail is not None:
            keys, values = (tensor[beam_idx.to(tensor.device)] for tensor in self.tail)
            self.tail = keys, values
        self.rows = len(beam_idx)
        if self.is_first:
            self.state.select_rows(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.rows).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(self.rows)[torch.as_tensor(indices).cpu()])


def _allocate(like: Tensor, length: int) -> Tensor:
    return like.new_zeros(*like.shape[:2], length, like.shape[3])
