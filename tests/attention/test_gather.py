"""The Triton kernels against attention worked out row by row in float64."""

import copy
import random

import pytest
import torch

from kvcomp.attention import gather
from kvcomp.attention.interface import AttentionInput, Layout
from kvcomp.attention.rule import AttentionRule
from kvcomp.cache.reads import Reads
from kvcomp.cache.segment import Segment
from kvcomp.cache.stack import SegmentStack
from tests.support.runs import ask, compress, headwise
from tests.support.tiny import random_ids, tiny_model

pytestmark = pytest.mark.gpu
PAST, HEADS, LAYER = 2000, 2, 3


def random_input(seed, dtype, size, group, count, rule, device="cuda"):
    """Rows that share segments, mask them, have a second one or none; some heads are empty."""
    chance = random.Random(seed)
    torch.manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, device=device).to(dtype)

    def segment(tokens, shares, first=0):
        positions = torch.arange(first, first + tokens, device=device).expand(HEADS, -1)
        keep = (
            torch.rand(HEADS, tokens, device=device) < torch.tensor(shares, device=device)[:, None]
        )
        return Segment.pack(
            normal(HEADS, tokens, size), normal(HEADS, tokens, size), positions, keep
        )

    def stack(*arguments):
        return SegmentStack({layer: segment(*arguments) for layer in (1, LAYER)})

    whole, uneven, own = stack(1500, [1, 1]), stack(900, [0.9, 0]), stack(70, [1, 1], PAST - 70)
    masked = [
        SegmentStack(whole.layers, {i: torch.rand(3000, device=device) < x for i in whole.layers})
        for x in (0.5, 0.01, 0)
    ]
    stacks = [(whole,), *((x,) for x in masked), (uneven,), (uneven, own), (stack(3, [0, 0]),), ()]
    chance.shuffle(stacks)
    rows, room = len(stacks), count + 70
    query_positions, tail_positions = torch.full((rows, count), -1), torch.full((rows, room), -1)
    for row in range(rows):
        asked = chance.randint(1, count)
        held = asked + chance.randint(0, 70)
        tail_positions[row, :held] = PAST + torch.arange(held)
        query_positions[row, :asked] = tail_positions[row, held - asked : held]
    layout = Layout(query_positions.to(device), tail_positions.to(device), PAST + room, True)
    sinks = normal(HEADS, group) + 5 if rule.pop("sinks", False) else None
    tails = [normal(rows, HEADS, room + 5, size)[:, :, :room] for _ in range(2)]
    rule = AttentionRule(2 * size**-0.5, group, sinks=sinks, **rule)
    return AttentionInput(
        normal(rows, HEADS, group, count, size), *tails, layout, rule, Reads(stacks), LAYER
    )


def by_hand(inputs, row, head):
    """`[G, real queries, D]`."""
    rule, held = inputs.rule, inputs.layout.tail_positions[row] >= 0
    parts = [(inputs.tail_keys[row, head, held], inputs.tail_values[row, head, held])]
    positions = [inputs.layout.tail_positions[row, held]]
    for stack in inputs.reads.stacks[row]:
        segment = stack.layers[LAYER]
        own = torch.arange(*segment.indptr[head : head + 2].tolist(), device=held.device)
        own = own if stack.keep_masks is None else own[stack.keep_masks[LAYER][own]]
        parts.append((segment.keys[own], segment.values[own]))
        positions.append(segment.positions[own])
    keys, values = (torch.cat(x).double() for x in zip(*parts, strict=True))
    asking = inputs.layout.query_positions[row]
    logits = inputs.queries[row, head][:, asking >= 0].double() @ keys.T * rule.scale
    logits = (logits / rule.softcap).tanh() * rule.softcap if rule.softcap else logits
    age = asking[asking >= 0, None] - torch.cat(positions)
    weights = logits.exp() * ((age >= 0) & (age < (rule.window or 10**9)))
    sink = 0 if rule.sinks is None else rule.sinks[head].double().exp()[:, None, None]
    return weights / (weights.sum(-1, keepdim=True) + sink) @ values


@pytest.mark.parametrize(
    "dtype, size, group, count, rule",
    [
        (torch.bfloat16, 128, 4, 1, {}),
        (torch.bfloat16, 128, 4, 37, {}),
        (torch.float16, 72, 3, 1, {"window": 1300, "sinks": True}),
        (torch.float16, 256, 1, 9, {"softcap": 2.0, "window": 40}),
    ],
)
def test_equals_float64(dtype, size, group, count, rule):
    for seed in range(3):
        inputs = random_input(seed, dtype, size, group, count, dict(rule))
        assert gather.handles(inputs)
        output = gather.attend(inputs)
        for row, asking in enumerate(inputs.layout.query_positions):
            for head in range(HEADS):
                expected = by_hand(inputs, row, head)
                error = (output[row, head][:, asking >= 0] - expected).norm() / expected.norm()
                assert error < torch.finfo(dtype).eps


def test_a_kernel_that_disagrees_is_an_error_and_one_that_cannot_run_is_logged(monkeypatch, caplog):
    inputs, real = random_input(0, torch.bfloat16, 128, 4, 1, {}), gather.attend
    monkeypatch.setattr(gather, "_usable", {})
    monkeypatch.setattr(gather, "attend", lambda inputs: 1.1 * real(inputs))
    with pytest.raises(RuntimeError, match='backend="sdpa"'):
        gather.handles(inputs)
    monkeypatch.setattr(gather, "attend", lambda inputs: 1 / 0)
    assert not gather.handles(inputs)
    assert "Triton cannot run" in caplog.text


def test_a_deep_copy_of_a_cache_reads_its_own_entries():
    model, ids = tiny_model(attention="sdpa").to("cuda", torch.float16), random_ids(2, 42).cuda()
    cache = compress(model, headwise(), ids[:, :40])
    ask(model, cache, ids[:, 40:41])
    twin = copy.deepcopy(cache)
    expected = ask(model, cache, ids[:, 41:])
    cache.layers[0].segment(0).values.zero_()
    assert torch.equal(ask(model, twin, ids[:, 41:]), expected)
