"""Presses in sequence."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp import ContextView, LayerView, Press, SelectorPress, kept_count
from presses._arguments import OtherwiseSized
from presses._wrappers import Wrapper, check_layerwise, replaces
from presses.shadowkv import check_keys_stay
from presses.think import ThinKPress

_LENGTH = "composed length"


@dataclass
class ComposedPress(OtherwiseSized):
    """Apply each press to the survivors of the one before.

    Args:
        presses: The presses in order, each with its own size. Only the last may be one that acts
            after the whole prefill, and none may act while decoding. A selector may follow them
            all, and chooses among the entries that they have stored.
    """

    presses: Sequence[Press]
    _sized_by = "that of one of its presses"

    def __post_init__(self) -> None:
        if not isinstance(self.presses, Sequence) or not self.presses:
            raise TypeError(f"ComposedPress takes a list of presses; got {self.presses!r}.")
        self.presses = list(self.presses)
        *earlier, last = self._storing
        if len(self._storing) < len(self.presses) and isinstance(last, Press) and last.decodes:
            raise TypeError(
                f"{type(last).__name__} acts while decoding. To select among what it keeps, use "
                "PrefillDecodingPress(selector, decoding_press)."
            )
        for press in earlier if isinstance(last, Press) and not last.decodes else self._storing:
            check_layerwise(self, press)  # only the last may wait for the whole prefill
        check_keys_stay(self)

    @property
    def _storing(self) -> Sequence[Press]:
        """The presses that decide what is stored."""
        *earlier, last = self.presses
        only_selects = isinstance(last, SelectorPress) and last.only_selects
        return earlier if earlier and only_selects else self.presses

    @property
    def query_selector(self) -> SelectorPress | None:
        return self.presses[-1].query_selector

    @property
    def in_bulk(self) -> bool:  # type: ignore[override]
        return len(self._storing) == 1  # a second one's length would differ from layer to layer

    @property
    def compression_ratio(self) -> float:
        """The nominal ratio of all the presses together. The cache shows what was really saved."""
        evicting = (x for x in self.presses if not isinstance(x, SelectorPress))
        return 1 - math.prod(1 - getattr(x, "compression_ratio", 0) for x in evicting)

    @property
    def has_finish(self) -> bool:
        return replaces(self, "finish", ComposedPress) or self._storing[-1].has_finish

    def compress(self, layer: LayerView) -> LayerView:
        *earlier, last = self._storing
        for press in earlier:
            whole = _survivors(layer) >= layer.length
            layer = press.compress(layer)
            # Where an earlier call has evicted, a share of the survivors would compound.
            layer = layer.with_length(
                max(_survivors(layer), 0 if whole else _nominal(press, layer.length))
            )
        if earlier and last.has_finish:
            layer.notes[_LENGTH] = torch.full_like(layer.positions, layer.length).float()
        return last.compress(layer)

    def finish(self, context: ContextView) -> None:
        *earlier, last = self._storing
        if not last.has_finish:
            return
        for index, layer in context.layers.items() if earlier else ():
            noted = layer.notes.pop(_LENGTH, None) if context.complete else layer.notes.get(_LENGTH)
            context.layers[index] = layer.with_length(
                0 if noted is None else int(noted.nan_to_num().max())
            )
        last.finish(context)

    def planned_replays(self, context: ContextView) -> Iterable[Tensor]:
        return self._storing[-1].planned_replays(context)

    def position_ids_in_use(self, seen: int, decoding: bool) -> int | None:
        *earlier, last = self._storing
        if last.position_ids_in_use(seen, decoding) is None:
            return None
        for press in earlier:
            seen = declared_size(press, seen)
        return last.position_ids_in_use(seen, decoding)


def _survivors(layer: LayerView) -> int:
    """Of a head on average. Where all are protected, a ratio still needs a length above 0."""
    return max(layer.entries_per_head - layer.protected_count, min(1, layer.protected_count))


def declared_size(press: Press, tokens: int) -> int:
    """What a head keeps of so many tokens, by the press's size; 0 if it declares none."""
    if isinstance(press, ComposedPress):
        for part in press.presses:
            tokens = declared_size(part, tokens)
        return tokens
    if isinstance(press, SelectorPress):  # its size is of what is read
        return tokens if press.only_selects else 0
    if isinstance(press, Wrapper) and isinstance(press.press, ComposedPress):
        return declared_size(press.press, tokens)
    is_sized = any(getattr(press, x, None) is not None for x in ("compression_ratio", "budget"))
    return _nominal(press, tokens) if is_sized and tokens else 0


def _nominal(press: Press, length: int) -> int:
    """The tokens per head that a press would leave of a whole layer."""
    if isinstance(press, ThinKPress | SelectorPress):  # the size is of channels, or of reads
        return length
    if (budget := getattr(press, "budget", None)) is not None:
        return min(budget, length)
    return kept_count(length, getattr(press, "compression_ratio", 0))
