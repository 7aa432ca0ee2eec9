"""FINCH (doi 10.1162/tacl_a_00716)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from kvcomp import ContextView, LayerView, SizedPress, check_count, shared
from presses._maths import decimal
from presses.key_rerotation import rerotate


@dataclass
class FinchPress(SizedPress):
    """Keep the question, and the tokens that it attends to.

    Args:
        chunk_length: If given, each chunk of this many tokens keeps its own share.
        normalize_scores: Whether each query's attention is multiplied by its position, to make up
            for the number of keys that it is spread over.
        rerotate_keys: Whether the kept keys are turned to consecutive positions.
        question_length: The number of tokens in the question. The pipeline knows this itself. Under
            `with press(model)`, give it here, and end the input with the question.
    """

    chunk_length: int | None = None
    normalize_scores: bool = True
    rerotate_keys: bool = True
    question_length: int | None = field(default=None, kw_only=True)
    prefill_only = needs_question = True
    differs_from_paper = "dense prefill"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("chunk_length", "question_length"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least=1)

    @property
    def edits(self) -> bool:  # type: ignore[override]
        return self.rerotate_keys

    @shared
    def rank(self, layer: LayerView) -> Tensor:
        asked = self._question(layer)
        weights = layer.query_positions[-asked:].float() if self.normalize_scores else None
        scores = layer.attention_sums(asked, weights).mean(1)
        return layer.rank(scores, layer.positions >= layer.seen - asked)

    @torch.no_grad()  # it only chooses
    def compress(self, layer: LayerView) -> LayerView:
        if layer.fits_in(self.quota(layer)):
            return layer
        ranks, size = self.rank(layer), self.chunk_length or layer.keys.shape[1]
        share = (
            decimal(self.quota(layer)) / layer.length
            if self.budget
            else 1 - decimal(self.compression_ratio)
        )
        lengths = [x.shape[1] for x in ranks.split(size, dim=1)]
        if layer.protected_count:  # counting the others waits for a GPU
            lengths = torch.stack([x.sum() for x in (~layer.protected[0]).split(size)]).tolist()
        counts = [min(length, max(1, int(length * share))) for length in lengths]
        chunks = list(map(layer.top, ranks.split(size, dim=1), counts))
        question = layer.positions >= layer.seen - self._question(layer)
        return layer.keep(torch.cat(chunks, dim=1) | question)

    def finish(self, context: ContextView) -> None:
        if self.rerotate_keys:
            rerotate(context)

    def _question(self, layer: LayerView) -> int:
        asked = layer.positions[layer.span("question")]
        if len(asked):
            return layer.seen - int(asked.min())
        if self.question_length is None:
            raise ValueError(
                "FinchPress found no question. Give the pipeline one or, under "
                "`with press(model)`, give the press a question_length."
            )
        return min(self.question_length, layer.seen)
