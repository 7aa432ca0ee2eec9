"""A turn on which no press runs refers to the entries before it, and copies none."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import kvcomp
import presses as p
from kvcomp.cache.appending import MOST_TURN_SEGMENTS, appended
from kvcomp.cache.dense import unpack
from kvcomp.cache.segment import Segment
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.context import PlannedContext
from kvcomp.engine.request import Request
from kvcomp.model.tokens import Role, Span, Tokens
from kvcomp.prompt.builder import Prompt
from tests.cache.test_outliers import with_outlier
from tests.support.engine import Bench, shapes_fed, slow
from tests.support.reference import assert_equal_logits, reference_logits, reference_logits_over
from tests.support.tiny import random_ids, tiny_model

OPENING, TURN, TURNS = 40, 5, MOST_TURN_SEGMENTS + 2
IDS = random_ids(200)


def part(start, stop=None):
    return Prompt(Tokens.of(IDS[start:stop].tolist(), Span.TEXT, Role.USER))


def conversation(bench, press, turns=TURNS, recompress=False, **options):
    """The context after the opening, and after each turn."""
    plans = [PlannedContext(part(0, OPENING), press, **options)]
    for start in range(OPENING, OPENING + TURN * turns, TURN):
        turn = part(start, start + TURN)
        plans.append(PlannedContext(turn, press, past=plans[-1], recompress=recompress, **options))
    return [answer.context for answer in bench.run(map(Request, plans))]


def next_logits(bench, context):
    question = part(context.length, context.length + 3).tokens
    return bench.run([Request(context, question, given_answer=[])])[0].logits[0]


def addresses(context, layer):
    return {segment.keys.data_ptr() for segment in context.stack.layers[layer]}


def kept_positions(context):
    layers = {i: unpack(context.stack.segments(i)).positions for i in context.stack.layers}
    return {i: [head[head >= 0].tolist() for head in own] for i, own in layers.items()}


@pytest.mark.parametrize(
    "family, backend",
    [
        ("llama", "sdpa"),
        ("gemma3_text", "eager"),
        *slow(("llama", "fastest"), ("mistral", "sdpa"), ("llama4_text", "eager")),
    ],
)
def test_turns_leave_the_past_where_it_lies_and_answer_as_the_reference(family, backend):
    model = tiny_model(family)
    bench = Bench(model, backend=backend)
    contexts = conversation(bench, p.AdaKVPress(p.KnormPress(0.5)))
    first, last = contexts[0], contexts[-1]
    evictions = [(OPENING, kept_positions(first))]
    expected = reference_logits(model, IDS[: last.length + 3], evictions)
    assert_equal_logits(next_logits(bench, last), expected[-1])
    for layer, heads in kept_positions(last).items():
        if layer in bench.parts.windowed_layers:
            assert heads[0] == list(range(last.length - last.reachable[layer], last.length))
            continue
        for before, after in pairwise(contexts[: MOST_TURN_SEGMENTS + 1]):
            assert addresses(before, layer) < addresses(after, layer)
        assert addresses(first, layer) < addresses(last, layer)
        assert len(last.stack.layers[layer]) == 3  # the opening, the joined turns, and the last


@pytest.mark.parametrize(
    "press, options",
    [
        (None, {"bits": 4}),
        (p.KIVIPress(4, group_size=4, residual_length=4), {}),
        *slow(
            (p.TurboQuantPress(), {}),
            (p.ThinKPress(0.5, window_size=4), {}),
            (None, {"bits": 8, "in_16_bits": True}),
            (None, {"in_16_bits": True, "chunk_size": 3}),
        ),
    ],
)
def test_stored_codes_stay_where_they_lie_and_as_they_are(model, press, options):
    bench = Bench(model, backend="sdpa")
    contexts = conversation(bench, press, **options)
    first, last = contexts[0], contexts[-1]
    for layer in last.stack.layers:
        coded = [x for x in first.stack.layers[layer] if x.codings]
        assert coded and {x.keys.data_ptr() for x in coded} <= addresses(last, layer)
        plain = [x for x in last.stack.layers[layer] if not x.codings]
        if not isinstance(press, p.ThinKPress):  # which leaves later entries as they are
            assert sum(x.lengths[0] for x in plain) <= 8
    stored = {i: unpack(last.stack.segments(i)) for i in last.stack.layers}
    assert all(x.positions[0].tolist() == list(range(last.length)) for x in stored.values())
    stored = {i: replace(x, bias=torch.zeros_like(x.positions)) for i, x in stored.items()}
    expected = reference_logits_over(model, stored, last.length, IDS[last.length :][:3])
    assert_equal_logits(next_logits(bench, last), expected[-1])


@pytest.mark.slow
def test_turns_that_take_the_openings_tables_are_joined_and_decode_as_before():
    bench = Bench(with_outlier("key bias", 200), backend="sdpa")
    before, after = conversation(bench, None, MOST_TURN_SEGMENTS + 1, bits=4)[-2:]
    assert all(x.codings["keys"].tables for x in after.stack.layers[0])
    assert [len(x.stack.layers[0]) for x in (before, after)] == [MOST_TURN_SEGMENTS + 1, 2]
    old, new = (unpack(x.stack.segments(0)).keys for x in (before, after))
    assert torch.equal(new[:, : before.length], old)


@pytest.mark.slow
def test_a_selector_that_runs_at_each_turn_copies_nothing_either(model):
    bench = Bench(model, backend="sdpa")
    press = kvcomp.ProtectedPress(p.QuestPress(0.5, page_size=4, dense_layers=0))
    first, _, last = conversation(bench, press, turns=2, recompress=True)
    assert addresses(first, 1) < addresses(last, 1)
    [at_once] = bench.engine.compress(part(0, last.length), [press])
    assert_equal_logits(next_logits(bench, last), next_logits(bench, at_once))


@pytest.mark.slow
def test_a_thousand_turns_make_few_segments_and_few_copies():
    def stack_of(start, count):
        positions = torch.arange(start, start + count)[None]
        return SegmentStack({0: (Segment.pack(*[positions[..., None].float()] * 2, positions),)})

    stack, copied = stack_of(0, 10), 0
    [opening] = stack.layers[0]
    for position in range(10, 1010):
        turn = stack_of(position, 1)
        known = {*stack.layers[0], *turn.layers[0]}
        stack = appended(stack.layers.slabs, turn)
        copied += sum(len(x.keys) for x in stack.layers[0] if x not in known)
        assert stack.layers[0][0] is opening and len(stack.layers[0]) <= MOST_TURN_SEGMENTS + 1
    assert unpack(stack.segments(0)).keys.flatten().tolist() == list(range(1010))
    assert copied < 6 * 1000


@pytest.mark.slow
def test_a_conversation_is_saved_and_handed_to_the_model_whole(pipe, tmp_path):
    chat = pipe.chat("A fox jumps over a dog.", press=p.KnormPress(0.5), max_new_tokens=2)
    for _ in range(2):
        chat.ask("Who?")
    chat.context.save(tmp_path / "chat")
    loaded = kvcomp.CompressedContext.load(tmp_path / "chat")
    assert loaded.cache_bytes == chat.context.cache_bytes
    assert torch.equal(loaded.kept_mask(1), chat.context.kept_mask(1))
    context = chat.context._context
    assert len(context.stack.layers[1]) == 3
    expected = next_logits(Bench(pipe.model), context)
    ids = IDS[None, context.length : context.length + 3]
    for each in (chat.context, loaded):
        with torch.no_grad(), kvcomp.attach(pipe.model):
            output = pipe.model(ids, past_key_values=each.to_cache(pipe.model))
        assert_equal_logits(output.logits[0, -1], expected)


@pytest.mark.parametrize(
    "press", [None, p.KnormPress(budget=16), p.KeyRerotationPress(p.KnormPress(budget=16))]
)
def test_a_long_turn_is_fed_in_chunks(model, press):
    """It then equals a context that is read in the same chunks."""
    bench = Bench(model, backend="sdpa")
    [past] = bench.engine.compress(part(0, 20), [press])
    [expected] = bench.engine.compress(part(0, 70), [press], chunk_size=20)
    shapes = shapes_fed(model)
    plan = PlannedContext(part(20, 70), press, chunk_size=20, past=past, recompress=True)
    [answer] = bench.run([Request(plan)])
    assert shapes == [(1, 20), (1, 20), (1, 10)]
    assert_equal_logits(next_logits(bench, answer.context), next_logits(bench, expected))
