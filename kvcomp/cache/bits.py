"""Storing entries in the `bits` of a pipeline, a sweep or a QuantizedCache.

Min-max rounding spreads its steps over a vector's own range. One channel that is far larger than
the others, as under Qwen2.5's key bias, would leave all the others a single step. Such channels are
therefore taken down first, by a mean and a balance for each head. A model without them needs no
such tables, and gets none.

Later entries take the same tables, so that they join the same segment. But RoPE slowly turns a bias
into other channels. Once the tables no longer suit the new entries, those begin a new *run*, with
tables of its own. Within a row, the entries of one layer and run all have equal tables.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcomp.cache.codecs import BalancedMinMaxCodec, MinMaxCodec
from kvcomp.cache.layers import Layers, Slab
from kvcomp.cache.segment import SIDES, Segment
from kvcomp.cache.transfer import upload

_SAMPLE = 128  # of a head's new entries, evenly spaced
_SHORTEST_CHUNK, _MOST_CHUNKS = 256, 16  # of a long context, each of which may begin a run
_ENOUGH = 16  # with fewer, a head's mean cannot be told from its noise
_WORTH_A_RUN = 3  # new tables must make some head's largest channel this many times smaller
# A channel is an outlier if it is so many times its head's median channel. SmolLM2 reaches 14
# without harm. The ratio is far noisier if it comes from a few entries.
_OUTLIER, _OUTLIER_OF_FEW = 16, 48
_AFTER_BALANCE = 3  # times the median channel
# The kernels divide queries by the balance, in the model's dtype.
_LEAST_BALANCE = {torch.float16: 2.0**-6, None: 2.0**-40}


class _Tables(NamedTuple):
    """Each is `[heads, D]` in bfloat16. What is rounded is `(vector - mean) * balance`."""

    mean: Tensor
    balance: Tensor


class _Run:
    """The tables that one side of a row's layers has under one codec."""

    def __init__(self, codec: MinMaxCodec, side: str) -> None:
        self.codec, self.side = codec, side
        self._known: dict[tuple[int, int], tuple[Slab, _Tables]] = {}

    def add(self, slab: Slab, tables: _Tables) -> None:
        self._known |= {self._key(slab, layer): (slab, tables) for layer in slab.layers}

    def tables_for(self, slab: Slab) -> _Tables:
        """A copy. A layer that has no entry in this run gets tables that change nothing."""
        data, coding = slab.segment.columns[self.side], slab.segment.codings.get(self.side)
        shape = slab.segment.heads, data.shape[1] if coding is None else coding.size
        mean = data.new_zeros(shape, dtype=torch.bfloat16)
        found = _Tables(mean, mean + 1)
        for place, layer in enumerate(slab.layers if self._known else ()):
            if (known := self._known.get(self._key(slab, layer))) is not None:
                owner, tables = known
                if owner.layers == slab.layers:
                    return _Tables(*(table.clone() for table in tables))
                for new, old in zip(found, tables, strict=True):
                    own = old.unflatten(0, (-1, slab.heads))[owner.layers.index(layer)]
                    new.unflatten(0, (-1, slab.heads))[place] = own
        return found

    def _key(self, slab: Slab, layer: int) -> tuple[int, int]:
        coding = slab.segment.codings.get(self.side)
        return layer, id(None if coding is None else coding.channels)


def in_bits(slabs: Sequence[Slab], codec: MinMaxCodec, earlier: Sequence[Slab] = ()) -> Layers:
    """With all that no codec has rounded yet in these bits.

    `earlier` has the slabs of the same row that lie in other stacks. It takes one wait for the
    device, or one for each chunk if a long context needs tables.
    """
    _warn_of_other_codecs(slabs, codec)
    plain = [x.segment for x in slabs if not x.segment.is_encoded("keys")]
    per_head = sum(len(x.keys) for x in plain) // max(1, sum(x.heads for x in plain))
    return _in_chunks(slabs, codec, earlier, min(per_head // _SHORTEST_CHUNK, _MOST_CHUNKS))


def _in_chunks(
    slabs: Sequence[Slab], codec: MinMaxCodec, earlier: Sequence[Slab], chunks: int
) -> Layers:
    known = [*earlier, *slabs]
    runs = {side: {codec: _Run(codec, side)} | _stored_runs(known, side) for side in SIDES}
    newest = {side: own[max(own, key=_run_number)] for side, own in runs.items()}
    renewed = _renewed(slabs, list(newest.values()))
    if renewed and chunks > 1:  # the oldest entries first, as if they had come in chunks
        done = Layers(x for x in slabs if x.segment.is_encoded("keys"))
        plain = [x for x in slabs if not x.segment.is_encoded("keys")]
        for number in range(chunks):
            own = (Slab(layers, segment.chunk(number, chunks)) for layers, segment in plain)
            done = _in_chunks([*done.slabs, *own], codec, earlier, 1)
        return done
    for run in renewed:
        newest[run.side] = runs[run.side][run.codec] = run
    return _joined([Slab(x.layers, _rounded(x, list(newest.values()))) for x in slabs], runs)


def joined_within_runs(slabs: Sequence[Slab]) -> Layers:
    """As `Layers.joined`, but also the slabs of one run, which each have a copy of its tables."""
    return _joined(slabs, {side: _stored_runs(slabs, side) for side in SIDES})


def _joined(slabs: Sequence[Slab], runs: dict[str, dict[MinMaxCodec, _Run]]) -> Layers:
    """Segments are joined without their tables, as slabs may differ in their layers."""
    bare = Layers(Slab(x.layers, without_tables(x.segment)) for x in slabs)
    return Layers(_with_tables(slab, runs) for slab in bare.joined().slabs)


def _warn_of_other_codecs(slabs: Sequence[Slab], own: MinMaxCodec) -> None:
    codecs = (x.codec for slab in slabs for x in slab.segment.codings.values() if x.codec)
    if other := next(
        (x for x in codecs if not isinstance(x, MinMaxCodec) or x.bits != own.bits), None
    ):
        warnings.warn(
            f"bits={own.bits} applies only to the entries that the press left as they were. "
            f"Those that it encoded by {other} stay so, as no entry is rounded twice.",
            stacklevel=1,
        )


def _run_number(codec: MinMaxCodec) -> int:
    return codec.run if isinstance(codec, BalancedMinMaxCodec) else 0


def _stored_runs(slabs: Sequence[Slab], side: str) -> dict[MinMaxCodec, _Run]:
    runs: dict[MinMaxCodec, _Run] = {}
    for slab in slabs:
        coding = slab.segment.codings.get(side)
        if coding is not None and isinstance(codec := coding.codec, BalancedMinMaxCodec):
            runs.setdefault(codec, _Run(codec, side)).add(slab, _Tables(**coding.tables))
    return runs


def _renewed(slabs: Sequence[Slab], runs: Sequence[_Run]) -> list[_Run]:
    """A new run in place of each one whose tables do not suit the entries to be rounded."""
    proposals, gains = [], []
    for run in runs:
        codec = BalancedMinMaxCodec(
            run.codec.bits, exact_ends=run.codec.exact_ends, run=_run_number(run.codec) + 1
        )
        proposal = _Run(codec, run.side)
        # Where slabs have a layer in common, the largest decides.
        for slab in sorted(slabs, key=lambda x: len(x.segment.keys) // len(x.layers)):
            if len(slab.segment.keys) and not slab.segment.is_encoded(run.side):
                tables, gain = _fitted(slab.segment, run.side, run.tables_for(slab))
                proposal.add(slab, tables)
                proposals.append(proposal)
                gains.append(gain)
    found = torch.stack([gain.to(gains[0].device) for gain in gains]).tolist() if gains else []
    return [*{run: None for run, gain in zip(proposals, found, strict=True) if gain > _WORTH_A_RUN}]


def _fitted(segment: Segment, side: str, old: _Tables) -> tuple[_Tables, Tensor]:
    """Tables for these entries, and the most by which they shrink an outlier."""
    vectors, lengths = segment.columns[side].detach(), np.array(segment.lengths)[:, None]
    entries = lengths.cumsum(0) - lengths + np.arange(_SAMPLE) * lengths // _SAMPLE
    index = upload(entries.clip(max=len(vectors) - 1).ravel(), vectors.device)
    counts = upload(lengths, vectors.device)
    sample = vectors.index_select(0, index).unflatten(0, (-1, _SAMPLE)).float()
    sample = sample.where(counts[..., None] > 0, 0)
    enough = counts >= _ENOUGH

    def sizes(tables: _Tables) -> Tensor:
        """`[heads, D]`: the root mean square of each channel."""
        return ((sample - tables.mean[:, None]) * tables.balance[:, None]).square().mean(1).sqrt()

    # Only a channel that stays far from 0 is centred. In the others, that would spoil the attention
    # sink, which lies near 0 and far from the other entries.
    low, high = sample.aminmax(dim=1)
    middle = ((low + high) / 2).where((low + high).abs() > 2 * (high - low), 0)
    centred = _Tables(middle.bfloat16().where(enough, old.mean), old.balance.masked_fill(enough, 1))
    size = sizes(centred)
    median = size.median(1, keepdim=True).values
    is_outlier = (size > median * torch.where(enough, _OUTLIER, _OUTLIER_OF_FEW)) & (median > 0)
    factors = (_AFTER_BALANCE * median / size).log2().round().exp2().where(is_outlier, 1)
    least = _LEAST_BALANCE.get(vectors.dtype, _LEAST_BALANCE[None])
    new = _Tables(centred.mean, (centred.balance * factors).clamp(min=least).bfloat16())
    before, after = sizes(old).amax(1, keepdim=True), sizes(new).amax(1, keepdim=True)
    return new, (before / after).where((before > _OUTLIER * median) & (median > 0), 1).max()


def _rounded(slab: Slab, runs: Sequence[_Run]) -> Segment:
    segment = slab.segment
    for run in (x for x in runs if not segment.is_encoded(x.side)):
        vectors = segment.columns[run.side]
        if isinstance(run.codec, BalancedMinMaxCodec):
            mean, balance = map(segment.per_entry, run.tables_for(slab))
            vectors = (vectors - mean.to(vectors.dtype)) * balance.to(vectors.dtype)
        segment = segment.encoded(run.side, run.codec, vectors)
    return segment


def without_tables(segment: Segment) -> Segment:
    """Without those of its runs. It is then stored like every other segment of these runs."""
    codings = {
        side: replace(x, tables={}) if isinstance(x.codec, BalancedMinMaxCodec) else x
        for side, x in segment.codings.items()
    }
    return replace(segment, codings=codings)


def _with_tables(slab: Slab, runs: dict[str, dict[MinMaxCodec, _Run]]) -> Slab:
    codings = dict(slab.segment.codings)
    for side, coding in codings.items():
        if isinstance(coding.codec, BalancedMinMaxCodec):
            tables = runs[side][coding.codec].tables_for(slab)
            codings[side] = replace(coding, tables=tables._asdict())
    return Slab(slab.layers, replace(slab.segment, codings=codings))
