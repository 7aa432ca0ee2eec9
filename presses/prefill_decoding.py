"""One press for the prefill, and another for decoding."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from kvcomp import ContextView, LayerView, Press, Progress, SelectorPress
from presses._arguments import OtherwiseSized
from presses._wrappers import replaces
from presses.decoding import full_lookback, lookback_through, with_token_scores
from presses.shadowkv import check_keys_stay


@dataclass
class PrefillDecodingPress(OtherwiseSized):
    """Use one press for the context, and another while decoding.

    Args:
        prefilling_press: The press that acts on the context, or None. It may be a selector, or
            end with one, which then chooses among what the decoding press keeps.
        decoding_press: The press that acts on later calls, or None.
    """

    prefilling_press: Press | None = None
    decoding_press: Press | None = None
    _queries_read = 0
    in_bulk = True
    takes_any_length = True
    _sized_by = "that of its prefilling_press or decoding_press"

    def __post_init__(self) -> None:
        for name, decodes in (("prefilling_press", False), ("decoding_press", True)):
            press = getattr(self, name)
            if press is not None and not (isinstance(press, Press) and press.decodes == decodes):
                kind = "acts" if decodes else "does not act"
                raise TypeError(
                    f"{name} must be a Press that {kind} while decoding; got {press!r}."
                )
        check_keys_stay(self)

    @property
    def decodes(self) -> bool:
        return self.decoding_press is not None

    @property
    def lookback(self) -> int | None:
        return 0 if self.decoding_press is None else lookback_through(self, self.decoding_press)

    @property
    def _full_lookback(self) -> int | None:
        return 0 if self.decoding_press is None else full_lookback(self.decoding_press)

    @property
    def has_finish(self) -> bool:
        if replaces(self, "finish", PrefillDecodingPress):
            return True
        return self.prefilling_press is not None and self.prefilling_press.has_finish

    @property
    def query_selector(self) -> SelectorPress | None:
        return None if self.prefilling_press is None else self.prefilling_press.query_selector

    def compress(self, layer: LayerView) -> LayerView:
        if self.decoding_press is not None:
            layer = with_token_scores(self.decoding_press, layer)
        return self.prefilling_press.compress(layer) if self.prefilling_press else layer

    def finish(self, context: ContextView) -> None:
        if self.prefilling_press is not None:
            self.prefilling_press.finish(context)

    def planned_replays(self, context: ContextView) -> Iterable[Tensor]:
        return self.prefilling_press.planned_replays(context) if self.prefilling_press else ()

    def due(self, progress: Progress) -> bool:
        return self.decoding_press is not None and self.decoding_press.due(progress)

    def while_decoding(self, layer: LayerView) -> LayerView:
        return self.decoding_press.while_decoding(layer) if self.decoding_press else layer

    def finish_decoding(self, context: ContextView) -> None:
        if self.decoding_press is not None:
            self.decoding_press.finish_decoding(context)

    @property
    def has_finish_decoding(self) -> bool:
        if replaces(self, "finish_decoding", PrefillDecodingPress):
            return True
        return self.decoding_press is not None and self.decoding_press.has_finish_decoding

    def position_ids_in_use(self, seen: int, decoding: bool) -> int | None:
        acting = self.decoding_press if decoding else self.prefilling_press
        in_use = None if acting is None else acting.position_ids_in_use(seen, decoding)
        return super().position_ids_in_use(seen, decoding) if in_use is None else in_use
