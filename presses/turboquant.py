"""TurboQuant (arXiv 2504.19874), in its form for the least squared error."""

from dataclasses import dataclass

from kvcomp import AnswerRounding, LayerView, RotatedCodec
from presses._arguments import OtherwiseSized


@dataclass
class TurboQuantPress(OtherwiseSized):
    """Evict nothing, but store each key and value as its length and its rotated direction.

    Each channel of the direction is rounded to the 2^bits levels that suit a Gaussian best.

    Args:
        bits: The bits for each channel, from 2 to 8.
    """

    bits: int = 4
    edits = True
    in_bulk = True
    differs_from_paper = "MSE only, answers in blocks"
    skips_encoded = True
    _sized_by = "its bits"

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 8:
            raise ValueError(f"bits must be a whole number from 2 to 8; got {self.bits!r}.")

    @property
    def answer_rounding(self) -> AnswerRounding:
        return AnswerRounding(self._codec, self._codec)

    @property
    def _codec(self) -> RotatedCodec:
        return RotatedCodec(self.bits, center=False, unbiased=False)

    def compress(self, layer: LayerView) -> LayerView:
        codec = self._codec
        return layer.encode(keys=codec, values=codec, where=layer.reachable & ~layer.encoded)
