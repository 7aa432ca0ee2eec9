"""The steps that `CondensePress` and `FitPress` share. docs/condense.md describes them.

The two differ only in which entries they keep. For each chunk in turn, the model reads passes
about it, the press chooses, and each layer's `_Draft` fits what was chosen.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice, pairwise
from typing import NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import Codec, CodedPress, ContextView, LayerView, Press, RotatedCodec, check_count
from presses._least_squares import fitted, values_to_round
from presses._maths import head_tiles
from presses._references import Chunk, References, measure
from presses._self_study import cues, own_questions

# Given a chunk and the entries' scores, it marks those of the chunk to keep, `[H, T]` by layer.
Choose = Callable[[Chunk, dict[int, Tensor]], dict[int, Tensor]]


class _Effort(NamedTuple):
    cue_stride: int
    cue_overlap: int
    tokens_per_question: int | None  # of the context, for each that the model writes
    refines: bool  # the bias for the outputs, and each value for the rounding of the others
    tokens_per_step: int | None  # of the context, for each step that trains the biases


_EFFORTS = {
    "low": _Effort(64, 2, None, False, None),
    "medium": _Effort(12, 8, 64, True, None),
    "high": _Effort(12, 8, 32, True, 50),
}
_METRIC_FLOOR = 0.01  # as a share of the queries' variance, for directions that none of them takes
_PASSES_IN_A_STEP, _LEARNING_RATE = 8, 0.05


@dataclass
class FittingPress(Press):
    """The base class of a press that fits what it keeps. `CondensePress` explains the options."""

    _: KW_ONLY
    effort: str = "medium"
    key_bits: int | None = None
    value_bits: int | None = None
    key_codec: Codec | None = None
    value_codec: Codec | None = None
    questions: bool = True
    chunk_size: int = 2048
    seed: int = 0
    prefill_only = True
    edits = True

    def __post_init__(self) -> None:
        if not isinstance(self.effort, str) or self.effort not in _EFFORTS:
            raise ValueError(f"effort must be one of {list(_EFFORTS)}; got {self.effort!r}.")
        CodedPress(None, *self._codecs())  # it checks them
        check_count("chunk_size", self.chunk_size, least=1)
        check_count("seed", self.seed)

    def _codecs(self) -> tuple[Codec | None, Codec | None]:
        """For keys and for values. A side with none stays as it is."""
        keys = _codec("key", self.key_codec, self.key_bits)
        return keys, _codec("value", self.value_codec, self.value_bits)

    def _bounds(self, context: ContextView) -> list[int]:
        """Where the chunks begin and end. The chat template's opening belongs to the first."""
        seen = len(context.token_ids)
        return [0, *range(context.prefix_length + self.chunk_size, seen, self.chunk_size), seen]

    def _chunks(self, context: ContextView) -> list[Chunk]:
        effort, start, bounds = _EFFORTS[self.effort], context.prefix_length, self._bounds(context)
        length, asked = bounds[-1] - start, []
        if self.questions and effort.tokens_per_question and length:
            count = -(-length // effort.tokens_per_question)
            asked = own_questions(context, start, bounds[-1], count, self.seed)  # in one batch
        worded, chunks = self.questions and self.effort != "low", []
        for first, stop in pairwise(bounds):
            own = max(first, start), stop
            passes = cues(context, *own, effort.cue_stride, effort.cue_overlap, worded)
            numbers = (-(-(place - start) * len(asked) // max(1, length)) for place in own)
            passes += map(torch.cat, asked[slice(*numbers)])
            chunks.append(Chunk(first, stop, passes or [context.suffix_ids]))
        return chunks

    def _store(self, context: ContextView, choose: Choose, fit: bool = True) -> None:
        """Leave the chosen entries in `context.layers`, fitted and encoded."""
        effort, chunks = _EFFORTS[self.effort], self._chunks(context)
        drafts: dict[int, _Draft] = {}
        for chunk in chunks:
            references, scores = measure(context, chunk)
            drafts = drafts or {
                index: _Draft(layer, *self._codecs(), references[index].queries, effort.refines)
                for index, layer in context.layers.items()
            }
            masks = {i: x & ~context.layers[i].protected for i, x in choose(chunk, scores).items()}
            for index, draft in drafts.items():
                draft.keep(masks[index])
            if fit:
                _fit_chunk(drafts, masks, references)
            del references  # before the next chunk's are made
        for index in list(drafts):
            context.layers[index] = drafts.pop(index).result()
        if fit and effort.tokens_per_step:
            passes = [ids for chunk in chunks for ids in chunk.passes]
            _train_biases(context, passes, -(-chunks[-1].stop // effort.tokens_per_step), self.seed)


def codecs_suit_any_heads(press: FittingPress) -> bool:
    """Whether it can run in bulk, which each subclass has to declare for itself."""
    return CodedPress(None, press.key_codec, press.value_codec).in_bulk


def _codec(side: str, codec: Codec | None, bits: int | None) -> Codec | None:
    if bits is None:
        return codec
    if type(bits) is not int or not 2 <= bits <= 8:
        raise ValueError(f"{side}_bits must be None, or a whole number from 2 to 8; got {bits!r}.")
    if codec is not None:
        raise ValueError(f"Give {side}_bits or {side}_codec, but not both.")
    return RotatedCodec(bits)


def _can_steer(codec: Codec | None) -> TypeGuard[RotatedCodec]:
    """Whether it is a plain `RotatedCodec`, whose rounding can be foreseen and weighted."""
    is_plain = type(codec) is RotatedCodec and codec.unbiased
    return is_plain and CodedPress(key_codec=codec).in_bulk


class _Draft:
    """One view on its way to being stored, as its chunks are chosen from in turn."""

    def __init__(
        self,
        layer: LayerView,
        key_codec: Codec | None,
        value_codec: Codec | None,
        queries: Tensor,
        refines: bool,
    ) -> None:
        """All keys are coded first, for the `queries` of one chunk, so that each fit sees that."""
        if _can_steer(key_codec):
            key_codec = replace(key_codec, metric=_metric(queries))
        self._layer, self._refines = CodedPress.encode(layer, keys=key_codec), refines
        self._foresees_rounding = refines and _can_steer(value_codec)
        if refines and _can_steer(value_codec) and value_codec.center:
            coded = (layer.positions > 0)[..., None]
            sums = layer.values.detach().where(coded, 0).sum(1, dtype=torch.float32)
            value_codec = replace(value_codec, mean=sums / coded.sum(1).clamp(min=1))
        self._value_codec = value_codec
        self._keep_mask = torch.zeros_like(layer.positions, dtype=torch.bool)
        # Of each fit: the heads, the slots, the bias to add, and the values.
        self._fits: list[tuple[slice, Tensor, Tensor, Tensor]] = []

    def keep(self, mask: Tensor) -> None:
        self._keep_mask |= mask

    def fit(self, mask: Tensor, counts: Sequence[int], references: References) -> None:
        """Fit the entries that `mask` marks, of which each head has `counts`."""
        layer, marked_first = self._layer, (~mask).argsort(dim=1, stable=True)
        queries, bias = references.queries.shape[1:3].numel(), layer.bias
        for heads in head_tiles(len(mask), queries * max(counts), mask.device):
            if not (longest := max(counts[heads])):
                continue
            slots, own = marked_first[heads, :longest], References(*(x[heads] for x in references))
            present = mask[heads].gather(1, slots)
            keys, values = (
                x[heads].take_along_dim(slots[..., None], 1) for x in (layer.keys, layer.values)
            )
            positions = layer.positions[heads].gather(1, slots).where(present, -1)
            logits = layer.logits(own.queries, keys) + bias[heads].gather(1, slots)[:, None, None]
            logits = logits.float().masked_fill_(positions[:, None, None] < own.oldest, -torch.inf)
            fit = fitted(own, logits, values, self._refines)
            values = fit.values
            if self._foresees_rounding:
                values = values_to_round(fit, positions > 0, self._rounding(heads, positions))
            slots = slots.where(present, mask.shape[1])
            self._fits.append((heads, slots, fit.bias, values.to(keys.dtype)))

    def _rounding(self, heads: slice, positions: Tensor) -> Callable[[Tensor], Tensor]:
        """What the codec will make of these entries' values, but for the rounding of a gain."""
        codec, dtype = self._value_codec, self._layer.values.dtype
        assert isinstance(codec, RotatedCodec)
        own = replace(codec, mean=None if codec.mean is None else codec.mean[heads])
        positions = positions.masked_fill(positions == 0, -1)
        return lambda x: own.decode(own.encode(x.to(dtype), positions), positions, x.shape[2])

    def result(self) -> LayerView:
        layer = self._layer
        # One more slot takes what was fitted for no entry.
        bias, values = F.pad(layer.bias.float(), (0, 1)), F.pad(layer.values, (0, 0, 0, 1))
        for heads, slots, added_bias, own in self._fits:
            bias[heads].scatter_add_(1, slots, added_bias)
            values[heads].scatter_(1, slots[..., None].expand_as(own), own)
        values, bias = values[:, :-1], bias[:, :-1].half()
        # A fit has no gradient. Storing it without one has a backward pass through it refused.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._fits):
            values, bias = (x.detach() if self._fits else x for x in (values, bias))
            layer = layer.edit(values=values, bias=bias)
        return CodedPress.encode(layer.keep(self._keep_mask), values=self._value_codec)


def _metric(queries: Tensor) -> Tensor:
    """`[H, D, D]`: a key with an error e has logits whose squared error is `e @ metric @ e`."""
    queries = queries.flatten(1, 2).float()
    mean = queries.mean(1, keepdim=True)
    centred = queries - mean
    covariance = (centred.mT @ centred).double() / queries.shape[1]
    floor = _METRIC_FLOOR * covariance.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
    return covariance + floor.expand_as(mean[:, 0]).diag_embed() + mean.double().mT * mean


@torch.no_grad()
def _fit_chunk(
    drafts: Mapping[int, _Draft], masks: Mapping[int, Tensor], references: Mapping[int, References]
) -> None:
    """Fit the entries that `masks` mark in each layer, with one wait for the device."""
    sums = [masks[index].sum(1) for index in drafts]
    counts = iter(torch.cat([own.to(sums[0].device) for own in sums]).tolist())
    for index, draft in drafts.items():
        draft.fit(masks[index], list(islice(counts, len(masks[index]))), references[index])


def _train_biases(context: ContextView, passes: list[Tensor], steps: int, seed: int) -> None:
    """With all codes frozen, lower the KL from the whole cache's predictions along the passes."""
    draws, order = random.Random(seed), list[Tensor]()
    with context.training():
        biases = {i: x.bias.float().requires_grad_() for i, x in context.layers.items()}
        optimiser = torch.optim.Adam(biases.values(), _LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
        for _ in range(steps):
            order = order or draws.sample(passes, len(passes))
            batch, order = order[:_PASSES_IN_A_STEP], order[_PASSES_IN_A_STEP:]
            wanted = context.logits(batch).float().softmax(1)
            layers = {i: x.edit(bias=biases[i]) for i, x in context.layers.items()}
            optimiser.zero_grad()
            F.cross_entropy(context.logits(batch, layers=layers).float(), wanted).backward()
            optimiser.step()
            schedule.step()
    with torch.no_grad():
        for index, bias in biases.items():
            context.layers[index] = context.layers[index].edit(bias=bias.detach().half())
