"""Key re-rotation, after StreamingLLM (arXiv 2309.17453) and FINCH."""

import torch

from kvcomp import ContextView, LayerView
from presses._wrappers import Wrapper
from presses.think import ThinKPress

_POSITION_ID = "position id"


class KeyRerotationPress(Wrapper):
    """Close the gaps that `press` leaves: keys are turned to consecutive positions."""

    edits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(isinstance(press, ThinKPress) for press in self.press.walk()):
            raise TypeError("KeyRerotationPress would fill the channels that ThinKPress removes.")

    def compress(self, layer: LayerView) -> LayerView:
        return self.press.compress(layer)

    def finish(self, context: ContextView) -> None:
        rerotate(context)


def rerotate(context: ContextView) -> None:
    """Every head ends where the longest does, and the next token follows."""
    longest = max(layer.keys.shape[1] for layer in context.layers.values())
    if longest == next(iter(context.layers.values())).seen and all(
        map(_has_no_gap, context.layers.values())
    ):
        return
    for index, layer in context.layers.items():
        old = layer.positions + (layer.next_position_id - layer.seen)
        if (noted := layer.notes.get(_POSITION_ID)) is not None:  # turned by an earlier round
            old = torch.where(noted.isnan(), old, noted.long())
        new = torch.arange(longest - old.shape[1], longest, device=old.device).expand_as(old)
        context.layers[index] = layer.edit(keys=layer.rotated_keys(old.clamp(min=0), new))
        context.layers[index].notes[_POSITION_ID] = new.float()
    context.continue_at(longest)


def _has_no_gap(layer: LayerView) -> bool:
    newest = torch.arange(layer.seen - layer.keys.shape[1], layer.seen, device=layer.keys.device)
    return bool(((layer.positions == newest) | (layer.positions < 0)).all())
