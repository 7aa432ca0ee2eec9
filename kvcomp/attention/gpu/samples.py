"""Small made-up inputs, on which a GPU kernel is compared with plain products on first use.

The caller's own input would not do: it may be too long to decode, and takes only some of the paths.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.attention import tiled
from kvcomp.attention.inputs import AttentionInput, AttentionRule, Layout
from kvcomp.attention.plan import AttentionPlan
from kvcomp.attention.selected import SelectedInput, StoredEntries
from kvcomp.cache.addresses import (
    FLOAT_TYPES,
    Format,
    bias_type,
    bits_of,
    float_type,
    format_of,
    is_masked,
    key_coding,
    value_coding,
)
from kvcomp.cache.codecs import BalancedMinMaxCodec, Codec, RotatedCodec
from kvcomp.cache.coding import encode
from kvcomp.cache.segment import SIDES, Segment, on_device
from kvcomp.cache.stack import SegmentStack

_TOKENS = 330  # of a segment and of a tail: enough for the kernels to split them


def ours_and_expected(
    attend: Callable[[AttentionInput], Tensor],
    like: AttentionInput,
    storages: Sequence[int],
    count: int,
    padded: bool = False,
    sharers: int = 1,
) -> tuple[Tensor, Tensor]:
    """The real queries' outputs `[queries, H, G, D]`, on the CPU.

    Heads, dtypes and kind of rule are as in `like`. Each storage has `sharers` rows of `count`
    queries. With no storage, there are as many rows that have only a tail.
    """
    sample = _sample(like, storages, count, padded, sharers)
    ours, expected = attend(_moved(sample, like.queries.device)).cpu(), tiled.attend(sample)
    real = sample.layout.query_positions >= 0
    return ours.movedim(3, 1)[real], expected.movedim(3, 1)[real]


def _sample(
    like: AttentionInput, storages: Sequence[int], count: int, padded: bool, sharers: int
) -> AttentionInput:
    generator, (_, heads, group, _, size) = torch.Generator().manual_seed(0), like.queries.shape
    sizes = like.tail_keys.shape[3], like.tail_values.shape[3]

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(like.queries.dtype)

    stacks: list[tuple[SegmentStack, ...]]
    stacks = [(_random_stack(x, heads, _TOKENS, sizes, generator),) for x in storages]
    stacks = sharers * (stacks or [()])
    positions = torch.arange(_TOKENS, 2 * _TOKENS, device="cpu").repeat(len(stacks), 1)
    if padded:
        positions[0, -1], positions[-1, : _TOKENS // 2] = -1, -1
    rule = _rule_like(like.rule, size, normal(heads, group))
    if like.windowed:  # it ends inside the oldest entries
        rule = replace(rule, window=_TOKENS // 2 + (_TOKENS if storages else 0))
        if rule.chunked:  # only the first row's last query lies in a new chunk
            positions[0] += (positions[0] >= 0) * (2 * _TOKENS - positions[0].max())
            rule = replace(rule, window=2 * _TOKENS)
    keys, values = (normal(len(stacks), heads, _TOKENS, x) for x in sizes)
    layout = Layout(positions[:, -count:], positions, 2 * _TOKENS + 1, padded)
    queries = normal(len(stacks), heads, group, count, size)
    return AttentionInput(queries, keys, values, layout, rule, AttentionPlan(stacks), layer=0)


def _rule_like(rule: AttentionRule, size: int, noise: Tensor) -> AttentionRule:
    """With no window. Its cap and its sinks, if it has any, make a difference to a sample."""
    return replace(
        rule,
        scale=size**-0.5,
        window=None,
        softcap=None if rule.softcap is None else 3.0,
        sinks=None if rule.sinks is None else noise + 5,
    )


def _moved(sample: AttentionInput, device: torch.device) -> AttentionInput:
    moved = {
        stack: SegmentStack(
            {0: on_device(stack.layers[0], device)},
            None if stack.keep_masks is None else {0: stack.keep_masks[0].to(device)},
        )
        for own in sample.plan.stacks
        for stack in own
    }
    sinks = None if sample.rule.sinks is None else sample.rule.sinks.to(device)
    return AttentionInput(
        sample.queries.to(device),
        sample.tail_keys.to(device),
        sample.tail_values.to(device),
        sample.layout.to(device),
        replace(sample.rule, sinks=sinks),
        AttentionPlan([tuple(moved[stack] for stack in own) for own in sample.plan.stacks]),
        layer=0,
    )


def selected_ours_and_expected(
    like: SelectedInput,
    storages: Sequence[int],
    kernel: Callable[[SelectedInput], Tensor],
    reference: Callable[[SelectedInput], Tensor],
) -> tuple[Tensor, Tensor]:
    """Of a row that has a segment in each storage, on the CPU. A logit of -inf comes as 0."""
    devices = like.queries.device, torch.device("cpu")
    ours, expected = (
        way(_selected_sample(like, storages, device)).cpu()
        for way, device in zip((kernel, reference), devices, strict=True)
    )
    return ours.masked_fill(ours.isneginf(), 0), expected.masked_fill(expected.isneginf(), 0)


def _selected_sample(
    like: SelectedInput, storages: Sequence[int], device: torch.device
) -> SelectedInput:
    """The same on any device. The segments' entries are numbered in a random order."""
    generator, (_, heads, group, _, size) = torch.Generator().manual_seed(0), like.queries.shape
    sizes, dtype = (size, like.tail_values.shape[3]), like.queries.dtype

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu")

    parts = [_random_stack(x, heads, _TOKENS, sizes, generator).layers[0][0] for x in storages]
    owners = torch.cat([x.per_entry(torch.arange(heads, device="cpu")) for x in parts])
    is_own = owners == torch.arange(heads, device="cpu")[:, None]
    counts = is_own.sum(1)[None]
    places = F.pad(normal(*is_own.shape).where(is_own, torch.inf).argsort(1), (0, _TOKENS))
    stack = SegmentStack({0: on_device(tuple(parts), device)})
    table = stack.addresses
    assert table is not None
    stored = StoredEntries(
        counts.to(device),
        places[None].int().to(device),
        torch.from_numpy(table.lines).transpose(0, 1).contiguous().to(device),
        frozenset(storages),
        lambda _: stack.layers[0],
    )

    # The first query's recent entries begin in the segments, and the second's pages reach the tail.
    seen = counts[..., None] + torch.tensor([30, _TOKENS], device="cpu")
    page_size, listed = 3, _TOKENS // 3
    all_pages = int(seen.max()) // page_size
    pages = normal(1, heads, like.pages.shape[2], 2, all_pages).argsort(4)[..., :listed] - 1
    added, products = normal(*pages.shape), normal(1, heads, group, 2, listed * page_size)
    return SelectedInput(
        normal(1, heads, group, 2, size).to(device, dtype),
        _rule_like(like.rule, size, normal(heads, group).to(device, dtype)),
        stored,
        normal(2, heads, _TOKENS, sizes[0]).to(device, like.tail_keys.dtype),
        normal(2, heads, _TOKENS, sizes[1]).to(device, like.tail_values.dtype),
        torch.ones(1, dtype=torch.int64, device=device),
        normal(1, _TOKENS).argsort(1).to(device),
        seen.to(device),
        (seen - 50).to(device),
        pages.to(device),
        page_size,
        None if like.added is None else added.to(device),
        None if like.products is None else products.to(device),
    )


def _random_stack(
    storage: int, heads: int, tokens: int, sizes: tuple[int, int], generator: torch.Generator
) -> SegmentStack:
    """Layer 0 in this storage, on the CPU. Its heads have evicted different entries."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(heads, *shape, generator=generator, device="cpu")

    codings = key_coding(storage), value_coding(storage)
    keys, values = (
        (normal(tokens, size) + normal(1, size)).to(FLOAT_TYPES[float_type(coding)])
        for coding, size in zip(codings, sizes, strict=True)
    )
    positions = torch.arange(tokens, device="cpu").expand(heads, -1)
    bias = normal(tokens).to(FLOAT_TYPES[bias_type(storage)]) if bias_type(storage) >= 0 else None
    segment = Segment.pack(keys, values, positions, bias=bias)
    for side, coding, vectors in zip(SIDES, codings, (keys, values), strict=True):
        if (codec := _codec(coding, balance=(normal(vectors.shape[2]) / 4).exp())) is not None:
            stored_as, encoded = encode(codec, vectors, positions)
            assert encoded.scales is not None
            if format_of(coding) == Format.MIN_MAX:
                mean, octaves = normal(2, vectors.shape[2]).bfloat16().unbind(1)
                tables = {"mean": mean.contiguous(), "balance": (octaves / 2).round().exp2()}
                stored_as = replace(stored_as, tables=tables)
            codes, scales = encoded.codes.flatten(0, 1), encoded.scales.flatten(0, 1)
            segment = segment.with_codes(side, stored_as, codes, scales)
    segment = segment.select(normal(tokens).flatten() > -1.5)
    keep_mask = normal(tokens).flatten()[: len(segment.keys)] > 0
    return SegmentStack({0: (segment,)}, {0: keep_mask} if is_masked(storage) else None)


def _codec(coding: int, balance: Tensor) -> Codec | None:
    if format_of(coding) == Format.MIN_MAX:
        return BalancedMinMaxCodec(bits_of(coding), exact_ends=True)
    if format_of(coding) == Format.ROTATED:
        return RotatedCodec(bits_of(coding), balance=balance)
    return None
