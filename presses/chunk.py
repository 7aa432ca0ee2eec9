"""Chunk-wise compression, after FINCH (doi 10.1162/tacl_a_00716)."""

from dataclasses import dataclass

import torch

from kvcomp import LayerView, check_count
from presses._wrappers import Wrapper


@dataclass
class ChunkPress(Wrapper):
    """Compress each chunk as if it were the whole text, so that every part keeps its share.

    Args:
        press: A press that only evicts, with the ratio or the budget.
        chunk_length: The number of tokens in a chunk.
    """

    chunk_length: int = 1024
    prefill_only = True
    in_bulk = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("chunk_length", self.chunk_length, least=1)
        self.press.resized()  # it must have a size to share out
        if editor := self.press.having("edits"):
            raise TypeError(
                f"ChunkPress only selects, so wrap it in {type(editor).__name__} instead."
            )

    def compress(self, layer: LayerView) -> LayerView:
        keep = torch.zeros_like(layer.positions, dtype=torch.bool)
        tokens, done = layer.seen - layer.protected_count, 0
        for start in range(0, layer.seen, self.chunk_length):
            chunk, press = layer.section(start, start + self.chunk_length), self.press
            if not chunk.length:  # all of it is protected
                continue
            if self.budget is not None:
                before, after = (self.budget * x // tokens for x in (done, done + chunk.length))
                done += chunk.length
                if before == after:
                    continue
                press = press.resized(budget=after - before)
            elif layer.length < tokens:  # a share of another press's survivors
                chunk = chunk.with_length(chunk.entries_per_head - chunk.protected_count)
            kept = press.compress(chunk)
            self._check_only_selected(chunk, kept)
            keep |= layer.mask_of(kept)
        return layer.keep(keep & ~layer.protected)

    def _check_only_selected(self, chunk: LayerView, kept: LayerView) -> None:
        if not kept.is_edited:  # the comparison below waits for a GPU several times
            return
        chosen, present = chunk.mask_of(kept), kept.positions >= 0
        names = ("keys", "values", "bias", "encoded")
        pairs = [(getattr(chunk, name), getattr(kept, name)) for name in names]
        if not all(
            torch.equal(old[chosen].nan_to_num(), new[present].nan_to_num()) for old, new in pairs
        ):
            raise TypeError(
                f"ChunkPress only selects, and {type(self.press).__name__} changed keys or values, "
                "or their bias or codec. Make that change in a press around ChunkPress, or after "
                "it in a ComposedPress."
            )
