"""Seeded random inputs for attention over selected entries, and what they should give, in float64.

maker = SelectedMaker(0, torch.float32, (64, 64))
rows = [[maker.segment(90), maker.segment(50, "min_max4", "rotated3")], []]
inputs = maker.selected(rows, count=3, page_size=4, added=True)
assert attention_error(inputs, kernel.attend(poisoned(inputs))) < 1e-5
assert logits_error(inputs, kernel.logits(poisoned(inputs, for_logits=True))) < 1e-4
"""

from dataclasses import replace
from itertools import accumulate, product

import torch

from kvcomp.attention.inputs import AttentionRule
from kvcomp.attention.selected import SelectedInput, StoredEntries
from kvcomp.cache.addresses import FIELD_COUNT, Field, address_table
from kvcomp.cache.codecs import BalancedMinMaxCodec
from kvcomp.cache.layers import Slab
from kvcomp.cache.segment import SIDES, on_device
from tests.support.ragged import Maker, _decoded

CPU = torch.device("cpu")


class SelectedMaker(Maker):
    def selected(
        self,
        rows,
        count=1,
        page_size=4,
        pages=6,
        shared=False,
        tail=20,
        recent=6,
        interleaved=False,
        padded=True,
        added=False,
        products=False,
        sinks=False,
        softcap=None,
    ):
        """Each of `rows` is a list of segments, perhaps empty, and has `count` queries.

        A query lists so many `pages`, `shared` by its group or not, and reads up to `recent` of its
        newest entries. A row's segments follow each other, unless they are `interleaved` by their
        positions. If `padded`, rows differ in their queries and tails, and some pages are out of
        range. `products` are random, so a kernel that ignores them is wrong.
        """
        batch, room = len(rows), count + tail
        places = [[self._places(x, head, interleaved) for head in range(self.heads)] for x in rows]
        counts = torch.tensor([[len(x) for x in row] for row in places])
        width = int(counts.max()) + room
        table = torch.full((batch, self.heads, width), 2**30, dtype=torch.int32)
        seen = torch.zeros(batch, self.heads, count, dtype=torch.int64)
        for row in range(batch):
            asked = self.integer(1, count) if padded else count
            earlier = self.integer(0, tail) if padded else tail
            seen[row, :, :asked] = counts[row, :, None] + earlier + 1 + torch.arange(asked)
            for head, own in enumerate(places[row]):
                table[row, head, : len(own)] = own
        newest = (self.uniform(*seen.shape) * (recent + 1)).long()

        shape = batch, self.heads, 1 if shared else self.group, count
        order = self.uniform(*shape, max(pages, -(-width // page_size))).argsort()[..., :pages]
        if padded:
            wrong = torch.tensor([-1, -1, -1, -9, width, 2**32, 2**62, 2**63 - 1, -(2**63)])
            wrong = wrong[(self.uniform(*order.shape) * len(wrong)).long()]
            order = order.where(self.uniform(*order.shape) < 0.8, wrong)

        def normal(*shape, dtype=self.dtype):
            return self.normal(*shape).to(self.device, dtype)

        lines, storages = _lines(rows, self.device)
        stored = StoredEntries(
            counts.to(self.device), table.to(self.device), lines, storages, lambda x: tuple(rows[x])
        )
        sinks = normal(self.heads, self.group) + 3 if sinks else None
        tails = (normal(batch + 1, self.heads, room + 9, x)[:, :, : room + 4] for x in self.sizes)
        columns = self.uniform(batch, room + 4).argsort()[:, :room].sort().values
        per_query = batch, self.heads, self.group, count
        return SelectedInput(
            normal(batch, count, self.heads, self.group, self.sizes[0]).movedim(1, 3),
            AttentionRule(2 * self.sizes[0] ** -0.5, self.group, softcap=softcap, sinks=sinks),
            stored,
            *tails,
            self.uniform(batch + 1).argsort()[:batch].to(self.device),
            columns.contiguous().to(self.device),
            seen.to(self.device),
            (seen - newest).clamp(min=0).to(self.device),
            order.to(self.device),
            page_size,
            normal(*order.shape, dtype=torch.float32) if added else None,
            2 * normal(*per_query, pages * page_size, dtype=torch.float32) if products else None,
        )

    def balanced(self, segment, side="keys"):
        """With a mean and a balance for a side that has min-max codes."""
        coding = segment.codings[side]
        mean, spread = self.normal(2, self.heads, coding.size).to(self.device, torch.bfloat16)
        codec, tables = (
            BalancedMinMaxCodec(coding.codec.bits),
            {"mean": mean, "balance": (spread / 3).exp()},
        )
        return replace(
            segment, codings={**segment.codings, side: replace(coding, codec=codec, tables=tables)}
        )

    def _places(self, segments, head, interleaved):
        if not segments:
            return torch.zeros(0, dtype=torch.int64)
        starts = accumulate((len(x.keys) for x in segments), initial=0)
        own = (_entries(x, head) + start for x, start in zip(segments, starts, strict=False))
        places = torch.cat(list(own))
        positions = torch.cat([x.positions.cpu().long() for x in segments])[places]
        return places[positions.argsort(stable=True)] if interleaved else places


def _entries(segment, head):
    return torch.arange(*segment.indptr[head : head + 2].tolist())


def _lines(rows, device):
    """Every other row begins with a line of zeros."""
    lines = torch.zeros(len(rows), max(map(len, rows)) + 1, FIELD_COUNT, dtype=torch.int64)
    for row, segments in enumerate(rows):
        for place, segment in enumerate(segments, start=row % 2):
            lines[row, place] = torch.tensor(
                address_table([Slab(layers=(0,), segment=segment)]).lines
            )
    storages = lines[..., Field.STORAGE][lines[..., Field.ENTRIES] > 0]
    return lines.to(device), frozenset(storages.tolist())


def attention_error(inputs, output):
    """The largest distance from float64 of any query's output, as a share of its norm.

    A query that reads nothing must give zeros.
    """
    expected = expected_attention(inputs)
    assert output.shape == expected.shape and output.dtype == inputs.queries.dtype
    distances = (output.cpu() - expected).norm(dim=4)
    return float((distances / expected.norm(dim=4).clamp(min=1e-30)).max())


def logits_error(inputs, logits):
    """The largest distance from float64. It is infinite or NaN if -inf is in the wrong place."""
    expected = expected_logits(inputs)
    assert logits.shape == expected.shape and logits.dtype == torch.float32
    return float((logits.cpu() - expected).where(logits.cpu() != expected, 0).abs().max())


def expected_attention(inputs):
    """`[B, H, G, Q, D]`."""
    rule, size = inputs.rule, inputs.page_size
    output = torch.zeros(*inputs.queries.shape[:4], inputs.tail_values.shape[3]).double()
    for at, (keys, values, bias), slots, paged, recent in _queries(inputs):
        products = keys[paged + recent] @ inputs.queries[at].cpu().double() * rule.scale
        if inputs.products is not None:
            products[: len(paged)] = inputs.products[at].cpu()[slots]
        logits = _capped(products, rule) + bias[paged + recent]
        if inputs.added is not None:
            added = _of_query(inputs.added, inputs, at).cpu()
            logits[: len(paged)] += added[[slot // size for slot in slots]]
        sink = 0 if rule.sinks is None else rule.sinks[at[1:3]].cpu().double().exp()
        output[at] = logits.exp() / (logits.exp().sum() + sink) @ values[paged + recent]
    return output


def expected_logits(inputs):
    """`[B, H, G, Q, K * page_size]`."""
    shape = *inputs.queries.shape[:4], inputs.pages.shape[4] * inputs.page_size
    logits = torch.full(shape, -torch.inf).double()
    for at, (keys, _, bias), slots, paged, _ in _queries(inputs):
        products = keys[paged] @ inputs.queries[at].cpu().double() * inputs.rule.scale
        logits[at][slots] = _capped(products, inputs.rule) + bias[paged]
    return logits


def poisoned(inputs, for_logits=False):
    """A copy with NaN for each key, value, bias, product and `added` that no query may load.

    Min-max codes get NaN for their ends. Rotated codes cannot stand for NaN, and stay as they are.
    """
    stored, size = inputs.stored, inputs.page_size
    shape = stored.places.shape
    is_read = {name: torch.zeros(shape, dtype=torch.bool) for name in (*SIDES, "bias")}
    is_listed = torch.zeros(*inputs.queries.shape[:4], inputs.pages.shape[4] * size).bool()
    for at, _, slots, paged, recent in _queries(inputs):
        numbers = paged if for_logits else paged + recent
        has_products = inputs.products is not None and not for_logits
        is_read["keys"][at[:2]][recent if has_products else numbers] = True
        is_read["values"][at[:2]][[] if for_logits else numbers] = True
        is_read["bias"][at[:2]][numbers] = is_listed[at][slots] = True

    def only(tensor, kept):
        kept = kept.view(*kept.shape, *[1] * (tensor.ndim - kept.ndim)).to(tensor.device)
        return tensor.clone().masked_fill_(~kept, torch.nan)

    rows, counts, places = [], stored.counts.cpu(), stored.places.cpu().long()
    tails = {side: torch.zeros(inputs.tail_keys.shape[:3], dtype=torch.bool) for side in SIDES}
    for row in range(shape[0]):
        sizes = [len(x.keys) for x in stored.segments(row)]
        lines = {name: torch.zeros(sum(sizes), dtype=torch.bool) for name in is_read}
        columns = inputs.tail_columns[row].cpu()
        for name, head in product(is_read, range(shape[1])):
            count, own = int(counts[row, head]), is_read[name][row, head]
            lines[name][places[row, head, :count]] = own[:count]
            if name in tails:
                in_tail = own[count : count + len(columns)].nonzero()[:, 0]
                tails[name][int(inputs.tail_rows[row]), head, columns[in_tail]] = True
        rows.append([])
        for place, segment in enumerate(stored.segments(row)):
            changed = {
                name: only(x, lines[name.removesuffix(".scales")].split(sizes)[place])
                for name, x in segment.columns.items()
                if x.is_floating_point()
            }
            rows[-1].append(replace(segment, columns=segment.columns | changed))
    pages_listed = is_listed.unflatten(4, (-1, size)).any(5)[:, :, : inputs.pages.shape[2]]
    lines = _lines(rows, inputs.queries.device)[0]
    return replace(
        inputs,
        stored=replace(stored, lines=lines, segments=lambda row: tuple(rows[row])),
        tail_keys=torch.cat([only(inputs.tail_keys, tails["keys"])] * 2, 2).chunk(2, 2)[0],
        tail_values=only(inputs.tail_values, tails["values"]),
        added=None if inputs.added is None else only(inputs.added, pages_listed),
        products=None if inputs.products is None else only(inputs.products, is_listed),
    )


def _queries(inputs):
    """For each query: its index, its head's entries by number, and three lists. They are the slots
    of its pages that it reads, their numbers, and the numbers of its recent entries.
    """
    (batch, heads, group, count, _), size = inputs.queries.shape, inputs.page_size
    for row, head in product(range(batch), range(heads)):
        entries = _by_number(inputs, row, head)
        for member, token in product(range(group), range(count)):
            at = row, head, member, token
            recent, seen = (int(x[row, head, token]) for x in (inputs.recent, inputs.seen))
            pages = _of_query(inputs.pages, inputs, at).tolist()
            numbers = [page * size + offset for page in pages for offset in range(size)]
            slots = [slot for slot, number in enumerate(numbers) if 0 <= number < recent]
            yield at, entries, slots, [numbers[x] for x in slots], list(range(recent, seen))


def _of_query(tensor, inputs, at):
    return tensor.expand(*inputs.queries.shape[:4], -1)[at]


def _by_number(inputs, row, head):
    """The keys, values and bias of one head."""
    stored, parts = inputs.stored, []
    for segment in on_device(stored.segments(row), CPU):
        every = torch.arange(len(segment.keys))
        bias = torch.zeros(len(every)) if segment.bias is None else segment.bias
        parts.append([*(_vectors(segment, side, head, every) for side in SIDES), bias.double()])
    places = stored.places[row, head, : stored.counts[row, head]].cpu().long()
    found = [[torch.cat(x)[places] for x in zip(*parts, strict=True)]] if parts else []
    columns = inputs.tail_columns[row]
    tails = (
        x[inputs.tail_rows[row], head, columns] for x in (inputs.tail_keys, inputs.tail_values)
    )
    found.append([x.cpu().double() for x in (*tails, torch.zeros(len(columns)))])
    return [torch.cat(x) for x in zip(*found, strict=True)]


def _vectors(segment, side, head, entries):
    vectors, coding = _decoded(segment, side, head, entries), segment.codings.get(side)
    if coding is None or not isinstance(coding.codec, BalancedMinMaxCodec):
        return vectors
    return vectors / coding.tables["balance"][head] + coding.tables["mean"][head]


def _capped(products, rule):
    return (products / rule.softcap).tanh() * rule.softcap if rule.softcap else products
