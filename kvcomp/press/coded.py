"""Any press with any codecs, so that methods can be compared in the same storage."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvcomp.cache.codecs import Codec, HalfCodec, in_16_bits, suits_any_heads
from kvcomp.press.base import Press, check_is_press
from kvcomp.press.context_view import ContextView
from kvcomp.press.layer_view import LayerView


@dataclass
class CodedPress(Press):
    """Run a press to its end, and then store what it has kept by these codecs.

    The first token stays in 16 bits, and any bias is stored in 16 bits. The ratio or the budget is
    that of `press`.

    Args:
        press: A press that encodes nothing itself, and does not act while decoding. With None, all
            entries are kept.
        key_codec: The codec for keys. With None, they stay as they are.
        value_codec: The same for values.
    """

    press: Press | None = None
    key_codec: Codec | None = None
    value_codec: Codec | None = None
    edits = True

    def __post_init__(self) -> None:
        check_is_press(self.press)
        for name, codec in (("key_codec", self.key_codec), ("value_codec", self.value_codec)):
            if codec is not None and not isinstance(codec, Codec):
                raise TypeError(f"{name} must be a kvcomp.Codec or None; got {codec!r}.")
        if (inner := self.having("decodes")) is not None:
            raise TypeError(
                f"{type(inner).__name__} acts while decoding, and codecs are applied once, after "
                "the prefill. Use `bits` with it."
            )
        if (self.key_codec or self.value_codec) and (inner := self.having("answer_rounding")):
            raise TypeError(f"{type(inner).__name__} has codecs of its own, and takes no others.")

    @staticmethod
    def encode(
        layer: LayerView, keys: Codec | None = None, values: Codec | None = None
    ) -> LayerView:
        """Return the view as this press stores it, for a press that applies its codecs itself."""
        if layer._bias is not None and layer._bias.element_size() > 2:
            layer = layer.edit(bias=in_16_bits(layer.bias))
        # The first token takes so much attention that its rounding would cost more than its bytes.
        halves = [None if codec is None else HalfCodec() for codec in (keys, values)]
        layer = layer.encode(halves[0], halves[1], where=layer.reachable & (layer.positions == 0))
        return layer.encode(keys, values, where=layer.reachable & (layer.positions > 0))

    def compress(self, layer: LayerView) -> LayerView:
        return layer if self.press is None else self.press.compress(layer)

    def finish(self, context: ContextView) -> None:
        if self.press is not None and self.press.has_finish:
            self.press.finish(context)
        if context.complete and (self.key_codec or self.value_codec):
            for index, layer in context.layers.items():
                context.layers[index] = self.encode(layer, self.key_codec, self.value_codec)

    # All else is the inner press's.

    @property
    def in_bulk(self) -> bool:  # type: ignore[override]
        """Other codecs, and a balance, may have tables that are for one layer."""
        return all(x is None or suits_any_heads(x) for x in (self.key_codec, self.value_codec))

    @property
    def compression_ratio(self) -> float:
        """This is the ratio of `press`."""
        return self.press.compression_ratio  # type: ignore[union-attr]

    @property
    def budget(self) -> int | None:
        """This is the budget of `press`."""
        return self.press.budget  # type: ignore[union-attr]

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> Press:
        if self.press is None:
            return super().resized(compression_ratio, budget)
        twin = copy(self)
        twin.press = self.press.resized(compression_ratio, budget)
        return twin

    def with_room_for(self, tokens: int) -> Press:
        return self._with_room_inside(tokens)

    def planned_replays(self, context: ContextView) -> Iterable[Tensor]:
        return () if self.press is None else self.press.planned_replays(context)

    def position_ids_in_use(self, seen: int, decoding: bool) -> int | None:
        return None if self.press is None else self.press.position_ids_in_use(seen, decoding)

    @property
    def query_selector(self) -> Any:
        return None if self.press is None else self.press.query_selector

    def _check_inside(self, outermost: Press) -> None:
        """This press's `finish` does not reach a part whose own wrapper has none."""
        super()._check_inside(outermost)
        if self.press is not None:
            for part in self.press.walk():
                part._check_inside(self.press)
