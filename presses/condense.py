"""Condense: fewer entries, fewer bits, and a fit that repairs both. See docs/condense.md."""

import math
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from kvcomp import ContextView, LayerView, check_count
from presses._sizes import OtherwiseSized
from presses.fitting.draft import Draft, check_bits, fit_chunk
from presses.fitting.references import Chunk, chunks, measure, replays
from presses.fitting.sizes import coded_counts

_DEFAULT_FRACTION = 1 / 32


@dataclass
class CondensePress(OtherwiseSized):
    """Store a context in a given share of a 16-bit cache's bytes, side information included.

    It keeps the entries that reference queries attend to most, in a few bits each. It then fits
    their bias and values to what the whole cache answered.

    Args:
        byte_fraction: The share of a 16-bit cache's bytes to keep. The default is 1/32.
        key_bits: The bits for each channel of a key. By default they follow from `byte_fraction`.
        value_bits: The same for a value.
        fit: Whether the bias and the values are fitted.
        questions: If false, the reference queries come from repeating the context alone.
        chunk_size: The number of tokens that are measured and fitted together.
    """

    byte_fraction: float | None = _DEFAULT_FRACTION  # None is the default too
    _: KW_ONLY
    key_bits: int | None = None
    value_bits: int | None = None
    fit: bool = True
    questions: bool = True
    chunk_size: int = 2048
    prefill_only = True
    edits = True
    in_bulk = True
    _sized_by = "its byte_fraction"

    def __post_init__(self) -> None:
        self._target()
        check_bits(key_bits=self.key_bits, value_bits=self.value_bits)
        check_count("chunk_size", self.chunk_size, least=1)

    def compress(self, layer: LayerView) -> LayerView:
        return layer

    def finish(self, context: ContextView) -> None:
        own_chunks, bits = list(chunks(context, self.chunk_size, self.questions)), self._bits()
        counts = coded_counts(context.layers, own_chunks, self._target(), bits)
        drafts = {index: Draft(layer, *bits) for index, layer in context.layers.items()}
        for chunk, count in zip(own_chunks, counts, strict=True):
            references, scores = measure(context, chunk)
            masks = _most_attended(context, chunk, scores, count)
            for index, draft in drafts.items():
                draft.keep(masks[index])
            if self.fit:
                fit_chunk(drafts, masks, references)
            del references  # before the next chunk's are made
        for index in list(drafts):
            context.layers[index] = drafts.pop(index).result()

    def planned_replays(self, context: ContextView) -> list[Tensor]:
        return replays(context, self.chunk_size, self.questions)

    def _target(self) -> float:
        target = _DEFAULT_FRACTION if self.byte_fraction is None else self.byte_fraction
        if isinstance(target, bool) or not isinstance(target, int | float) or not 0 < target <= 1:
            raise ValueError(
                f"byte_fraction must be above 0 and at most 1, such as 1/32; got {target!r}."
            )
        return target

    def _bits(self) -> tuple[int, int]:
        """For keys and for values: 3 at 1/32, and one more each time that the bytes double."""
        bits = 8 + round(math.log2(self._target()))
        return self.key_bits or max(3, bits), self.value_bits or max(2, bits)


def _most_attended(
    context: ContextView, chunk: Chunk, scores: dict[int, Tensor], count: int
) -> dict[int, Tensor]:
    """The chunk's `count` best entries of all layers and heads, and any of the first token."""
    own = {index: chunk.holds(layer.positions) for index, layer in context.layers.items()}
    firsts = {index: layer.positions == 0 for index, layer in context.layers.items()}
    ranks = context.rank(scores, {index: own[index] & ~firsts[index] for index in own})
    least = sum(rank.numel() for rank in ranks.values()) - count
    return {index: own[index] & (firsts[index] | (rank >= least)) for index, rank in ranks.items()}
