"""Running presses over one row during a forward call, and collecting what they keep.

A press acts after its layer has attended, so the call does not depend on it, and one call serves
any number of presses. With several, the whole layer is stored once, and a press that only evicts
is held as a mask over it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvcomp.cache.row_table import Row
from kvcomp.cache.segment import Segments
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.attended import AttendedLayer, view_of
from kvcomp.engine.replay import replay
from kvcomp.errors import Failure
from kvcomp.model.caches import RecurrentStates
from kvcomp.model.chat_template import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press
from kvcomp.press.context_view import ContextView
from kvcomp.press.entries import write_counts
from kvcomp.press.layer_inputs import LayerInputs
from kvcomp.press.layer_view import LayerView
from kvcomp.press.memo import Memo


@dataclass(frozen=True, eq=False)
class Occasion:
    """What kind of call the presses run in."""

    prefills: bool = False  # if so, `compress` and `finish` run, and else `while_decoding`
    ends_turn: bool = False
    tokens: Tokens | None = None  # the whole row's, where they are known
    template: ChatTemplate | None = None
    seed: int | None = None  # for a press that draws from torch's own generators


@dataclass(frozen=True, eq=False)
class Choice:
    """The entries of the whole layer that a press kept unchanged."""

    keep_mask: Tensor  # [H, T]
    notes: dict[str, Tensor]  # each [kept]

    def of(self, layer: Segments) -> Segments:
        [whole] = layer
        kept = whole if self.keep_mask.all() else whole.select(self.keep_mask.flatten())
        return (kept.with_notes(self.notes),)


@dataclass(eq=False)
class PressResult:
    press: Press | None  # None keeps everything
    press_rope_offset: int
    layers: dict[int, Segments | Choice] = field(default_factory=dict)
    failure: Failure | None = None


class Compression:
    def __init__(
        self,
        parts: ModelParts,
        backend: str,
        row: Row,
        new: int,
        presses: Sequence[Press | None],
        occasion: Occasion,
        keep_going: bool = False,
    ) -> None:
        """The `row` is as it was before the call, which feeds it `new` tokens.

        With `keep_going`, an error in one of several presses is that press's `failure`.
        """
        self._parts, self._backend, self._row, self._occasion = parts, backend, row, occasion
        self._new, self._seen = new, row.seen + new
        self.results = [PressResult(press, row.press_rope_offset) for press in presses]
        self._shared = len(presses) > 1
        self._isolates = keep_going and self._shared
        self._whole: dict[int, Segments] = {}  # only where presses share the call
        self._inputs: dict[int, LayerInputs] = {}

    def add_layer(self, layer: AttendedLayer) -> None:
        view = self._view(layer)
        if self._shared:
            self._whole[layer.index] = view._packed()
        shared = [view.keys, view.values, view.positions, *layer.new]
        versions = write_counts(shared)
        for result, press in zip(self.results, self._acting(layer), strict=True):
            if press is None and not self._shared:
                result.layers[layer.index] = self._stored(view, view)
            elif press is not None and result.failure is None:
                with self._running(result, layer.index):
                    result.layers[layer.index] = self._stored(self._pressed(press, view), view)
        self._check_unwritten(shared, versions, layer.index)
        if self._occasion.prefills and len(self._inputs) < len(self._parts.layers):
            self._finish([x for x in self.results if x.press and x.press.having("cascades")], {})

    def finish(self, recurrent_states: RecurrentStates) -> None:
        """After the call. The states are the row's own, for a press that replays the context."""
        if self._occasion.prefills:
            self._finish([x for x in self.results if x.press is not None], recurrent_states)

    def stacks(self) -> list[SegmentStack | Failure]:
        """For each press. Masks stay masks where copies would be larger than the whole cache."""
        whole = SegmentStack(self._whole)
        stacks = [result.failure or self.stack_of(result, whole) for result in self.results]
        sharing = [x for x in stacks if isinstance(x, SegmentStack) and x.layers is whole.layers]
        if sum(stack.entries for stack in sharing) > whole.entries:
            return stacks
        return [x if isinstance(x, Failure) else x.copied_out() for x in stacks]

    def stack_of(self, result: PressResult, whole: SegmentStack | None = None) -> SegmentStack:
        """What a press has kept of the layers that have run."""
        choices = {i: x for i, x in result.layers.items() if isinstance(x, Choice) and not x.notes}
        if whole is not None and self._shared and len(choices) == len(result.layers):
            if _keeps_all(result):
                return whole
            return SegmentStack(
                whole.layers, {i: x.keep_mask.flatten() for i, x in choices.items()}
            )
        return SegmentStack(
            {
                i: x.of(self._whole[i]) if isinstance(x, Choice) else x
                for i, x in result.layers.items()
            }
        )

    # Each layer.

    def _view(self, layer: AttendedLayer) -> LayerView:
        row, occasion, index = self._row, self._occasion, layer.index
        again = index in self._inputs  # a `forward_hook` runs a second press on the layer
        self._inputs[index] = LayerInputs(
            self._parts, index, layer.rule, self._seen, self._new, row.rope_offset, occasion.tokens,
            ends_turn=occasion.ends_turn,
        )  # fmt: skip
        inputs = self._inputs[index]
        if any(result.press is not None for result in self.results):
            inputs = replace(
                inputs,
                known_recent=layer.recent(self._seen, row.lookback.of_layer(index)),
                future_mask=layer.future_mask,
                memo=Memo() if self._shared else None,
            )
        if again:
            return view_of(inputs, self.stack_of(self.results[0]).layers[index])
        past = [segment for stack in row.stacks for segment in stack.segments(index)]
        return view_of(inputs, past, layer)._marked_unedited()

    def _acting(self, layer: AttendedLayer) -> Sequence[Press | None]:
        own = [result.press for result in self.results]
        return own if layer.presses is None or own[0] is None else layer.presses

    def _pressed(self, press: Press, view: LayerView) -> LayerView:
        method = press.compress if self._occasion.prefills else press.while_decoding
        kept = method(replace(view, notes=dict(view.notes)))
        if not isinstance(kept, LayerView) or len(kept.keys) != len(view.keys):
            raise TypeError(
                f"{type(press).__name__}.{method.__name__}, in layer {view.index}, must give a "
                f"LayerView of all heads, such as layer.keep(mask); got {type(kept).__name__}."
            )
        return kept

    def _stored(self, kept: LayerView, whole: LayerView) -> Segments | Choice:
        if self._shared and not kept._edited:
            keep_mask = whole.mask_of(kept)
            if not whole._all_reachable:  # as it is stored, it has lost what its window has left
                keep_mask = keep_mask[:, whole.reachable[0]]
            return Choice(keep_mask, {k: x[kept.reachable].float() for k, x in kept.notes.items()})
        past = (segment for stack in self._row.stacks for segment in stack.layers[kept.index])
        was_narrow = any(segment.unencoded_channels is not None for segment in past)
        if was_narrow and kept._channels is None:
            warnings.warn(
                "Keys that a press had narrowed are now stored at full width again, as whole "
                "keys have joined them.",
                stacklevel=1,
            )
        return kept._packed()

    def _check_unwritten(self, shared: list[Tensor], versions: list[int], layer: int) -> None:
        if self._shared and write_counts(shared) != versions:
            raise RuntimeError(
                f"A press wrote to a tensor of layer {layer} in place, and other presses share "
                "it. Work on a copy, or return layer.edit(...)."
            )

    # After the layers.

    def _finish(self, results: Sequence[PressResult], recurrent_states: RecurrentStates) -> None:
        memo = Memo()

        @cache
        def whole(index: int) -> LayerView:
            return view_of(self._inputs[index], self._whole[index])._marked_unedited()

        shared = {i: list(segment.columns.values()) for i, [segment] in self._whole.items()}
        versions = {index: write_counts(tensors) for index, tensors in shared.items()}
        for result in results:
            if result.failure is None:
                with self._running(result, -1):
                    # Extra passes depend on the cache, so only those that keep all share them.
                    own_memo = memo if self._shared and _keeps_all(result) else None
                    self._finish_one(result, whole, own_memo, recurrent_states)
        for index, tensors in shared.items():
            self._check_unwritten(tensors, versions[index], index)

    def _finish_one(
        self,
        result: PressResult,
        whole: Callable[[int], LayerView],
        memo: Memo | None,
        recurrent_states: RecurrentStates,
    ) -> None:
        assert result.press is not None and self._occasion.tokens is not None

        def view(index: int) -> LayerView:
            stored = result.layers[index]
            if not isinstance(stored, Choice):
                return view_of(self._inputs[index], stored)
            kept = whole(index) if stored.keep_mask.all() else whole(index).keep(stored.keep_mask)
            blank, present = kept.positions * torch.nan, kept.positions >= 0
            notes = {name: blank.masked_scatter(present, x) for name, x in stored.notes.items()}
            return replace(kept, notes=notes)

        def run_replay(*arguments: Any) -> dict[int, Tensor]:
            row = Row(
                (self.stack_of(result),), self._seen, self._row.model_rope_offset,
                self._row.press_rope_offset, recurrent_states,
            )  # fmt: skip
            return replay(self._parts, self._backend, row, *arguments)

        indices, occasion = list(self._inputs), self._occasion
        context = ContextView(
            self._parts, indices, self._occasion.tokens, occasion.template,
            lambda: {index: view(index) for index in indices}, run_replay, memo,
        )  # fmt: skip
        result.press.finish(context)
        if context._next_position_id is not None:
            following = self._seen + self._row.model_rope_offset
            result.press_rope_offset = context._next_position_id - following
        if "layers" not in vars(context):  # the press never looked at them
            return
        for index in indices:
            kept = context.layers.pop(index, None)  # so that each is freed in turn
            if not isinstance(kept, LayerView):
                raise TypeError(
                    f"{type(result.press).__name__}.finish must leave a LayerView in "
                    f"context.layers[{index}]; got {type(kept).__name__}."
                )
            chosen = isinstance(result.layers[index], Choice)
            result.layers[index] = self._stored(kept, whole(index)) if chosen else kept._packed()

    @contextmanager
    def _running(self, result: PressResult, layer: int) -> Iterator[None]:
        try:
            with _seeded(self._occasion.seed, self._seen, layer):
                yield
        except Exception as error:
            if not self._isolates:
                raise
            result.failure = Failure.of(error)
            result.layers.clear()


def _keeps_all(result: PressResult) -> bool:
    return all(isinstance(x, Choice) and x.keep_mask.all() for x in result.layers.values())


@contextmanager
def _seeded(seed: int | None, seen: int, layer: int) -> Iterator[None]:
    """A press's draws then depend on no other row, and torch's generators are left as they were."""
    generators = [] if seed is None else [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(hash((seed, seen, layer)) % 2**63)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
