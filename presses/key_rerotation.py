"""Key re-rotation, after StreamingLLM (arXiv 2309.17453) and FINCH."""

import torch

from kvcomp import ContextView, LayerView, Press, Progress, UnsupportedError
from presses._wrappers import Wrapper
from presses.composed import declared_size
from presses.decoding import DecodingPress, full_lookback, lookback_through
from presses.prefill_decoding import PrefillDecodingPress
from presses.think import ThinKPress

_POSITION_ID = "position id"


class KeyRerotationPress(Wrapper):
    """Close the gaps that `press` leaves: keys are turned to consecutive positions.

    The next token follows the kept ones, so the model's limit no longer bounds the tokens seen.
    Around a press that evicts while decoding, or inside `DecodingPress`, it does so after each
    eviction. Under `bits`, a chunked prefill rounds the turned keys again after each chunk, so
    their error adds up. See docs/streams.md.

    Args:
        press: The press that chooses what to keep, with the ratio or the budget.
    """

    edits = True
    _queries_read = 0

    def __post_init__(self) -> None:
        inner = self.press
        if not (isinstance(inner, Press) and inner.decodes):
            super().__post_init__()
        elif inner.has_finish or inner.has_finish_decoding:
            raise TypeError(
                f"{type(inner).__name__} has a step of its own over all layers, which "
                "KeyRerotationPress would not run. Wrap only the parts that have none."
            )
        if any(isinstance(press, ThinKPress) for press in inner.walk()):
            raise TypeError("KeyRerotationPress would fill the channels that ThinKPress removes.")

    def compress(self, layer: LayerView) -> LayerView:
        return self.press.compress(layer)

    def finish(self, context: ContextView) -> None:
        rerotate(context)

    @property
    def decodes(self) -> bool:
        return self.press.decodes

    @property
    def lookback(self) -> int | None:
        return lookback_through(self, self.press)

    @property
    def _full_lookback(self) -> int | None:
        return full_lookback(self.press)

    def due(self, progress: Progress) -> bool:
        return self.press.due(progress)

    def while_decoding(self, layer: LayerView) -> LayerView:
        return self.press.while_decoding(layer)

    def finish_decoding(self, context: ContextView) -> None:
        if context.has_encoded_keys:
            raise UnsupportedError(
                "KeyRerotationPress turns the keys after each eviction while decoding, and encoded "
                "keys would be rounded again each time. Leave out `bits`, and any codec."
            )
        self.finish(context)

    def position_ids_in_use(self, seen: int, decoding: bool) -> int | None:
        if decoding and not self.decodes:
            return None
        return _kept_by(self.press, seen, decoding)


def _kept_by(press: Press | None, seen: int, decoding: bool) -> int:
    if isinstance(press, PrefillDecodingPress):
        return _kept_by(
            press.decoding_press if decoding else press.prefilling_press, seen, decoding
        )
    if isinstance(press, DecodingPress):
        return press.target(seen) if decoding else seen
    return seen if press is None else declared_size(press, seen)


def rerotate(context: ContextView) -> None:
    """Every head ends where the longest does, and the next token follows."""
    layers = context.layers.values()
    longest = max(layer.keys.shape[1] for layer in layers)
    if longest == next(iter(layers)).seen and all(map(_has_no_gap, layers)):
        return
    if context.was_moved and not any(_POSITION_ID in layer.notes for layer in layers):
        raise UnsupportedError(
            "An earlier press has moved this context's position ids in its own way, so there is "
            "no telling where RoPE has put its keys, and they cannot be re-rotated."
        )
    for index, layer in context.layers.items():
        old = layer.positions + (layer.next_position_id - layer.seen)
        if (noted := layer.notes.get(_POSITION_ID)) is not None:  # turned by an earlier round
            old = torch.where(noted.isnan(), old, noted.long())
        new = torch.arange(longest - old.shape[1], longest, device=old.device).expand_as(old)
        keys = layer.rotated_keys(old.clamp(min=0), new, repeated=noted is not None)
        context.layers[index] = layer.edit(keys=keys)
        context.layers[index].notes[_POSITION_ID] = new.float()
    context.continue_at(longest)


def _has_no_gap(layer: LayerView) -> bool:
    newest = torch.arange(layer.seen - layer.keys.shape[1], layer.seen, device=layer.keys.device)
    return bool(((layer.positions == newest) | (layer.positions < 0)).all())
