"""Seeded random inputs for attention kernels, and what they should give, in float64."""

import torch

from kvcomp.attention.inputs import AttentionInput, AttentionRule, Layout
from kvcomp.attention.plan import AttentionPlan
from kvcomp.cache.codecs import MinMaxCodec, RotatedCodec, levels, rotation
from kvcomp.cache.coding import encode
from kvcomp.cache.segment import SIDES, Segment, on_device
from kvcomp.cache.stack import SegmentStack

PAST, LAYERS = 2000, (1, 3)


class Maker:
    """Makes tensors on the CPU, so that a seed gives the same on every device."""

    def __init__(self, seed, dtype, sizes, heads=2, group=2, device="cpu"):
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype, self.sizes, self.heads, self.group = dtype, sizes, heads, group
        self.device = torch.device(device)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator)

    def integer(self, least, most):
        return int(torch.randint(least, most + 1, (), generator=self.generator))

    def codec(self, name, size):
        """From a name such as "min_max4", "rotated3" or "rotated3_bare"; None for a float type."""
        if name.startswith("min_max"):
            return MinMaxCodec(int(name[7]), exact_ends=name.endswith("exact"))
        if name.endswith("bare"):
            return RotatedCodec(int(name[7]), center=False)
        if name.startswith("rotated"):
            return RotatedCodec(int(name[7]), balance=(self.normal(self.heads, size) / 3).exp())
        return None

    def segment(self, tokens, keys="plain", values="plain", bias=None, shares=None):
        """Each head keeps its share of `tokens`, which are spread over the past."""
        order = self.uniform(PAST).argsort()[:tokens].sort().values.expand(self.heads, -1)
        positions = order.to(torch.int16 if self.integer(0, 1) else torch.int32)
        names = keys, values
        vectors = [
            (self.normal(self.heads, tokens, size) + self.normal(self.heads, 1, size) / 2).to(
                getattr(torch, name, self.dtype)
            )
            for name, size in zip(names, self.sizes, strict=True)
        ]
        biases = None if bias is None else self.normal(self.heads, tokens).to(bias)
        segment = Segment.pack(*vectors, positions, bias=biases)
        for side, name, own in zip(SIDES, names, vectors, strict=True):
            if (codec := self.codec(name, own.shape[2])) is not None:
                coding, encoded = encode(codec, own, positions)
                codes, scales = encoded.codes.flatten(0, 1), encoded.scales.flatten(0, 1)
                segment = segment.with_codes(side, coding, codes, scales)
        shares = 0.6 + 0.4 * self.uniform(self.heads) if shares is None else torch.tensor(shares)
        kept = self.uniform(self.heads, tokens) < shares[:, None]
        return on_device((segment.select(kept.flatten()),), self.device)[0]

    def stack(self, tokens, *codings, **options):
        """The last layer has a segment for each pair of codings. The first has only the last."""
        codings = codings or [("plain", "plain")]
        layers = zip(LAYERS, (codings[-1:], codings), strict=True)
        return SegmentStack(
            {i: tuple(self.segment(tokens, *x, **options) for x in own) for i, own in layers}
        )

    def masked(self, stack, share):
        masks = {i: self.uniform(len(x.keys)) < share for i, (x,) in stack.layers.items()}
        return SegmentStack(stack.layers, {i: x.to(self.device) for i, x in masks.items()})

    def inputs(self, stacks, count=1, tail=40, padded=True, sinks=False, rows=None, **rule):
        """Padded rows differ in their queries and their tails. Those beyond `stacks` are idle.

        With `absorbed`, the values are latents, and a query is as long as a key and a value.
        """
        size = sum(self.sizes) if rule.pop("absorbed", False) else self.sizes[0]
        rows, room = rows or len(stacks), count + tail
        asking, held = torch.full((rows, count), -1), torch.full((rows, room), -1)
        for row in range(len(stacks)):
            asked = self.integer(1, count) if padded else count
            length = asked + (self.integer(0, tail) if padded else tail)
            held[row, :length] = PAST + torch.arange(length)
            asking[row, :asked] = held[row, length - asked : length]

        def normal(*shape):
            return self.normal(*shape).to(self.device, self.dtype)

        sinks = normal(self.heads, self.group) + 5 if sinks else None
        return AttentionInput(
            normal(rows, self.heads, self.group, count, size),
            *(normal(rows, self.heads, room + 5, size)[:, :, :room] for size in self.sizes),
            Layout(asking.to(self.device), held.to(self.device), PAST + room, padded),
            AttentionRule(2 * size**-0.5, self.group, sinks=sinks, **rule),
            AttentionPlan(stacks),
            LAYERS[-1],
        )


def worst_error(inputs, output):
    """The largest distance from float64 in any row and head, as a share of its norm."""
    errors = []
    for row in range(len(inputs.plan.stacks)):
        real = inputs.layout.query_positions[row].cpu() >= 0
        for head in range(output.shape[1]):
            expected = _by_hand(inputs, row, head)
            errors.append((output[row, head].cpu()[:, real] - expected).norm() / expected.norm())
    return float(torch.stack(errors).max())


def _by_hand(inputs, row, head):
    """`[G, real queries, D]`."""
    rule, positions = inputs.rule, inputs.layout.tail_positions[row].cpu()
    tails = (x[row, head].cpu().double() for x in (inputs.tail_keys, inputs.tail_values))
    parts = [[x[positions >= 0] for x in (*tails, positions, torch.zeros(len(positions)))]]
    for stack in inputs.plan.stacks[row]:
        for segment in on_device(stack.layers[inputs.layer], torch.device("cpu")):
            own = torch.arange(*segment.indptr[head : head + 2].tolist())
            if stack.keep_masks is not None:
                own = own[stack.keep_masks[inputs.layer].cpu()[own]]
            bias = torch.zeros(len(own)) if segment.bias is None else segment.bias[own].float()
            sides = (_decoded(segment, side, head, own) for side in SIDES)
            parts.append([*sides, segment.positions[own].long(), bias])
    keys, values, positions, bias = (torch.cat(x) for x in zip(*parts, strict=True))

    if inputs.queries.shape[4] > keys.shape[1]:
        keys = torch.cat([keys, values], dim=1)
    asking = inputs.layout.query_positions[row].cpu()
    logits = inputs.queries[row, head].cpu()[:, asking >= 0].double() @ keys.T * rule.scale
    logits = (logits / rule.softcap).tanh() * rule.softcap if rule.softcap else logits
    age = asking[asking >= 0, None] - positions
    weights = (logits + bias).exp() * ((age >= 0) & (age < (rule.window or 10**9)))
    if rule.chunked:
        weights *= asking[asking >= 0, None] // rule.window == positions // rule.window
    sink = 0 if rule.sinks is None else rule.sinks[head].cpu().double().exp()[:, None, None]
    return weights / (weights.sum(-1, keepdim=True) + sink) @ values


def _decoded(segment, side, head, entries):
    """From the layouts as they are documented, with none of the codecs' own decoding."""
    lines, coding = segment.columns[side][entries], segment.codings.get(side)
    if coding is None:
        return lines.double()
    bits, size, scales = coding.codec.bits, coding.size, segment.scales(side)[entries].double()
    channel, codes, first_byte, lowest_bit = torch.arange(size), 0, 0, 0
    for width in (x for x in (8, 4, 2, 1) if bits & x):
        count = -(-size * width // 8)
        byte = lines[:, first_byte + channel % count].long()
        codes = codes + byte // 2 ** (channel // count * width) % 2**width * 2**lowest_bit
        first_byte, lowest_bit = first_byte + count, lowest_bit + width
    if isinstance(coding.codec, MinMaxCodec):
        low, high = scales.repeat_interleave(size // scales.shape[1], dim=1).unbind(2)
        return low + codes * (high - low) / (2**bits - 1)
    tables, cpu = {k: x[head].double() for k, x in coding.tables.items()}, torch.device("cpu")
    gains = 2 ** (tables["gain_range"][0] + scales * tables["gain_range"][1])
    turned = (levels(bits, cpu).double()[codes] * gains[:, None]) @ rotation(size, cpu).double().T
    return tables.get("mean", 0) + turned / tables.get("balance", 1)
