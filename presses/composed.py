"""Presses in sequence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvcomp import ContextView, LayerView, Press, kept_count
from presses._maths import decimal
from presses._wrappers import check_layerwise, finishes
from presses.think import ThinKPress


@dataclass
class ComposedPress(Press):
    """Apply each press to the survivors of the one before."""

    presses: Sequence[Press]

    def __post_init__(self) -> None:
        self.presses = list(self.presses)
        if not self.presses:
            raise ValueError("ComposedPress needs at least one press.")
        last = self.presses[-1]
        for press in self.presses:
            if press is not last or not isinstance(last, Press) or last.decodes:
                check_layerwise(self, press)  # only the last may wait for the whole prefill

    @property
    def compression_ratio(self) -> float:
        """Nominal. What was saved is measured from the cache."""
        return 1 - math.prod(1 - getattr(x, "compression_ratio", 0) for x in self.presses)

    def compress(self, layer: LayerView) -> LayerView:
        for press in self.presses:
            whole = _stored(layer) >= layer.length
            layer = press.compress(layer)
            # Where an earlier call has evicted, a share of the survivors would compound.
            nominal = 0 if whole else kept_count(layer.length, _token_ratio(press))
            layer = layer.with_length(max(_stored(layer), nominal))
        return layer

    def finish(self, context: ContextView) -> None:
        if not finishes(self.presses[-1]):
            return
        share = math.prod(1 - decimal(_token_ratio(x)) for x in self.presses[:-1])
        for index, layer in context.layers.items():
            context.layers[index] = layer.with_length(max(1, int(layer.length * share)))
        self.presses[-1].finish(context)


def _token_ratio(press: Press) -> float:
    """The share of tokens that a press removes, where it has one. ThinK's ratio is of channels."""
    return 0 if isinstance(press, ThinKPress) else getattr(press, "compression_ratio", 0)


def _stored(layer: LayerView) -> int:
    """Entries per head, on average."""
    return int((layer.positions >= 0).sum()) // len(layer.positions)
