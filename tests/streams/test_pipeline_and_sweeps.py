"""Streams past the model's limit in the engine, and what is still refused there."""

import itertools

import pytest
import torch

import kvcomp
import presses as p
from kvcomp.engine.position_span import PositionSpan
from kvcomp.press.base import Progress
from tests.streams.dense import DenseStream
from tests.support.engine import shapes_fed
from tests.support.reference import assert_equal_logits
from tests.support.runs import ask
from tests.support.tiny import tiny_model, tiny_pipeline

TEXT = "The ferry leaves at 7:40 from pier 3, and the gulls follow it to the island. "


def endless(size=12, interval=1):
    streaming = p.StreamingLLMPress(budget=size)
    return p.KeyRerotationPress(
        p.PrefillDecodingPress(streaming, p.DecodingPress(streaming, interval, size))
    )


@pytest.fixture
def pipe():
    model = tiny_model(attention="sdpa", max_position_embeddings=24, num_hidden_layers=2)
    return tiny_pipeline(model, use_chat_template=False, eos_token_id=[])


def after(pipe, calls):
    dense = DenseStream(pipe.model)
    for call in calls:
        dense.feed(pipe.tokenizer.encode(call) if isinstance(call, str) else call)
        dense.keep_window(12)
    return dense


def chunks(text, size=8):
    return [text[start : start + size] for start in range(0, len(text), size)]


def greedy(dense, question, count):
    ids, fed = [], question
    for _ in range(count):
        ids.append(int(dense.feed(fed)[-1].argmax()))
        dense.keep_window(12)
        fed = ids[-1:]
    return ids


def test_long_contexts_get_long_answers_in_one_batch(pipe):
    texts = [TEXT[:41], TEXT[45:]]
    found = pipe(texts, question="Why", press=endless(), prefill_chunk_size=8, max_new_tokens=26)
    for text, result in zip(texts, found, strict=True):
        ids = greedy(after(pipe, chunks(text)), pipe.tokenizer.encode("Why"), 26)
        assert result["answer"] == pipe._encoder.decode(ids)


def test_a_long_continuation_is_scored(pipe):
    [found] = pipe.log_likelihood("abc", [TEXT[:30]], question="d", press=endless())
    ids, dense, total = pipe.tokenizer.encode("d" + TEXT[:30]), after(pipe, ["abc"]), 0
    for fed, following in itertools.pairwise(ids):
        total += float(dense.feed([fed])[0].log_softmax(-1)[following])
        dense.keep_window(12)
    assert found == pytest.approx(total, abs=1e-3)


def test_a_conversation_goes_on_and_a_turn_may_pass_the_limit(pipe, tmp_path):
    chat, said = pipe.chat(TEXT[:16], press=endless(), max_new_tokens=24), 16
    for question in ("Why", "How"):
        chat.ask(question)
    chat.context.save(tmp_path / "chat")
    context = kvcomp.CompressedContext.load(tmp_path / "chat")
    ids = context._context.prompt.tokens.ids
    turn = (len(ids) - said) // 2
    assert turn > 24
    dense = after(pipe, [ids[:said], *ids[said:-turn].split(12), *ids[-turn:].split(12)])
    logits = ask(pipe.model, context.to_cache(pipe.model), ids[None, :3])
    assert_equal_logits(logits[0], dense.feed(ids[:3]))


def test_recompressing_makes_room_for_more_turns(pipe):
    press = p.KeyRerotationPress(p.KnormPress(budget=10))
    chat = pipe.chat(TEXT[:20], press=press, recompress=True, max_new_tokens=3)
    for _ in range(3):
        chat.ask("Why")
    assert chat.context._context.length > 36
    with pytest.raises(ValueError, match="Although the press re-rotates"):
        chat.ask("Why", max_new_tokens=12)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"press": endless()}, "takes 77 positions"),
        ({"press": endless(), "prefill_chunk_size": 13}, "takes 25 positions"),
        ({"press": endless(), "prefill_chunk_size": 8, "question": "x" * 13}, "takes 25 positions"),
        (
            {"press": endless(interval=13), "prefill_chunk_size": 8, "max_new_tokens": 10**9},
            "takes 27",
        ),
        ({"press": p.KeyRerotationPress(p.KnormPress(0.5)), "prefill_chunk_size": 8}, "Although"),
        ({"press": p.StreamingLLMPress(budget=12), "prefill_chunk_size": 8}, "Shorten it"),
    ],
)
def test_what_would_pass_the_limit_is_refused_before_any_call(pipe, arguments, message):
    fed = shapes_fed(pipe.model)
    with pytest.raises(ValueError, match=message):
        pipe(TEXT, **{"question": "Why", "max_new_tokens": 2, **arguments})
    assert not fed


def test_the_forecast_follows_presses_in_sequence(pipe):
    halving = p.KeyRerotationPress(p.KnormPress(0.5))
    budgets = p.ComposedPress([p.KeyDiffPress(budget=14), p.KnormPress(budget=9)])
    for press in (p.ComposedPress([budgets, halving]), p.KeyRerotationPress(budgets)):
        assert pipe.compress(TEXT, press=press, prefill_chunk_size=15).kept_fraction < 0.2


def test_a_head_that_outgrows_the_budget_is_refused_at_its_call(pipe):
    class FirstHead(kvcomp.ScorerPress):
        def score(self, layer):
            return layer.positions - 1000 * torch.arange(2)[layer.heads, None]

    press = p.KeyRerotationPress(p.AdaKVPress(FirstHead(budget=12), alpha_safeguard=0.1))
    with pytest.raises(ValueError, match="23 positions in its longest head"):
        pipe.compress(TEXT, press=press, prefill_chunk_size=8)
    with pytest.raises(ValueError, match="positions in its longest head"):
        pipe("abc", question="d", press=p.DecodingPress(press, 4, 12), max_new_tokens=40)


def test_keys_in_fewer_bits_are_not_turned_at_every_step(pipe):
    with pytest.raises(kvcomp.UnsupportedError, match="Leave out `bits`"):
        pipe("abc", question="d", press=endless(), bits=8, max_new_tokens=3)


@pytest.mark.parametrize("interval", [1, 5, 40])
@pytest.mark.parametrize("by_ratio", [False, True])
def test_the_forecast_equals_counting_call_by_call(interval, by_ratio):
    base = p.KeyRerotationPress(p.KnormPress())
    press = p.DecodingPress(base, interval, 12)
    if by_ratio:
        press = p.CompressionRatioDecodingPress(base, interval, 0, 0.75)
    for context, question, answer in itertools.product((2, 30), (1, 14), (0, 3, 4, 5, 39, 90)):
        seen = next_id = needed = context
        calls = tokens = 0
        for new in [question] + [1] * answer:
            seen, next_id, calls, tokens = seen + new, next_id + new, calls + 1, tokens + new
            needed = max(needed, next_id)
            if press.due(Progress(calls, tokens, new, seen)):
                next_id, calls, tokens = min(next_id, press.target(seen)), 0, 0
        forecast = (
            PositionSpan(context, context, context).after_answer(question, answer, press).needed
        )
        # Under a ratio a round may come early, while the target is still one token.
        assert forecast == needed or (by_ratio and context == 2 and forecast <= needed + interval)
