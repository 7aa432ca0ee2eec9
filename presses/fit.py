"""The fit of `CondensePress`, for the entries that any other press keeps."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from kvcomp import ContextView, LayerView, Press, check_count
from presses._fitting import Draft, check_bits, chunks, fit_chunk, measure, replays
from presses._wrappers import InnerSize

_CHOICE = "kept for the fit"


@dataclass
class FitPress(InnerSize, Press):
    """Keep what `press` keeps, with a bias and values that make up for what it evicts.

    Nothing is freed until the whole context has been read. If `press` evicts in each layer and
    again after the whole prefill, the fit makes up for the second eviction only.

    Args:
        press: A press that only evicts, and does so once, with the ratio or the budget.
        key_bits: If given, keys are stored by [`RotatedCodec`][kvcomp.RotatedCodec] in this many
            bits. The fit then also makes up for their rounding.
        value_bits: If given, values are stored by that codec in this many bits.
        questions: If false, the reference queries come from repeating the context alone.
        chunk_size: The number of tokens that are fitted together.
    """

    press: Press
    _: KW_ONLY
    key_bits: int | None = None
    value_bits: int | None = None
    questions: bool = True
    chunk_size: int = 2048
    prefill_only = True
    edits = True
    in_bulk = True

    def __post_init__(self) -> None:
        if not isinstance(self.press, Press):
            raise TypeError(f"FitPress wraps a Press; got {self.press!r}.")
        for flag, what in (
            ("edits", "changes entries"),
            ("decodes", "acts while decoding"),
            ("cascades", "evicts again after each layer"),
        ):
            if (inner := self.press.having(flag)) is not None:
                raise TypeError(
                    f"FitPress wraps a press that only evicts, once; {type(inner).__name__} {what}."
                )
        check_bits(key_bits=self.key_bits, value_bits=self.value_bits)
        check_count("chunk_size", self.chunk_size, least=1)

    def compress(self, layer: LayerView) -> LayerView:
        kept = self.press.compress(layer)
        if self.press.has_finish:
            return kept
        layer.notes[_CHOICE] = layer.mask_of(kept).float()  # the fit needs the evicted entries too
        return layer

    def finish(self, context: ContextView) -> None:
        choices = self._choices(context)
        drafts = {i: Draft(x, self.key_bits, self.value_bits) for i, x in context.layers.items()}
        for chunk in chunks(context, self.chunk_size, self.questions):
            masks = {i: choices[i] & chunk.holds(x.positions) for i, x in context.layers.items()}
            fit_chunk(drafts, masks, measure(context, chunk)[0])
        for index in list(drafts):
            drafts[index].keep(choices[index])
            context.layers[index] = drafts.pop(index).result()

    def planned_replays(self, context: ContextView) -> list[Tensor]:
        own = replays(context, self.chunk_size, self.questions)
        return [*self.press.planned_replays(context), *own]

    def _choices(self, context: ContextView) -> dict[int, Tensor]:
        """`[H, T]` for each layer. The context's layers are left with all their entries."""
        if not self.press.has_finish:
            return {
                index: (layer.notes.pop(_CHOICE) == 1) & (layer.positions >= 0)
                for index, layer in context.layers.items()
            }
        whole = dict(context.layers)
        self.press.finish(context)
        choices = {}
        for index, layer in whole.items():
            kept = context.layers[index]
            choices[index] = layer.mask_of(kept)
            for name in layer.notes.keys() - kept.notes.keys():  # the press is done with them
                del layer.notes[name]
        context.layers.update(whole)
        return choices
