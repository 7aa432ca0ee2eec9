"""Conversations that a sweep compresses turn by turn, against `pipe.chat` and counts by hand."""

import weakref

import pytest

import kvcomp
from kvcomp.engine import prefill
from kvcomp.evaluation.results.summary import summary
from presses import DecodingPress, KeyDiffPress
from tests.evaluation.command import samples
from tests.prompt.test_messages import say
from tests.support.tiny import tiny_model, tiny_pipeline

SYSTEM = say("system", "Be brief.")
TURNS = [
    *(say("user", "Which pier does the ferry leave from?"), say("assistant", "From pier 3.")),
    *(say("user", "And when? " * 9), say("assistant", "At noon, but not on Sundays.")),
    *(say("user", "Thanks."), say("assistant", "Good day.")),
]
BUDGET = 40
TURN_BY_TURN = "turn_by_turn=true", f"budget={BUDGET}"


def chat_answer(pipe, question, press, **options):
    chat = pipe.chat([SYSTEM, TURNS[0]], press=press, max_new_tokens=5, **options)
    return chat.ask([*TURNS[1:], say("user", question)]), chat.context


def test_answers_and_bytes_are_those_of_a_chat(command, pipe, compressed):
    command.use(samples(1, 2, context="", messages=[SYSTEM, *TURNS]))
    results = command("press=keydiff", "protect=none,system", *TURN_BY_TURN)
    # The baseline is read at once. The cells share the opening, and their questions all turns.
    assert sorted(len(presses) for _, presses in compressed) == [1, 2, 2, 2, 2]

    config, plain = pipe.model.config, KeyDiffPress(budget=BUDGET)
    per_token = config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2 * 4
    rendered = (pipe.tokenizer.apply_chat_template(TURNS[:n], return_dict=False) for n in (2, 4))
    longest_turn = -len(next(rendered)) + len(next(rendered))
    presses = {"": plain, "protect=system": kvcomp.ProtectedPress(plain)}
    pressed = results[results["press"] == "keydiff"]
    for row in pressed.itertuples():
        answer, context = chat_answer(
            pipe, row.question, presses[row.press_options], recompress=True
        )
        assert (row.prediction, row.cache_bytes) == (answer, context.cache_bytes)
        assert row.peak_cache_bytes == row.cache_bytes + longest_turn * per_token
    assert len(pressed) == pressed["prediction"].nunique() == 4

    cells = summary(results)
    assert cells["at_peak"].all() and cells["compared_bytes"].equals(cells["peak_cache_bytes"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "press", "options"),
    [
        (["press=keydiff", "bits=8"], KeyDiffPress(budget=BUDGET), {"recompress": True, "bits": 8}),
        (
            ["press=keydiff", "prefill_chunk_size=16"],
            KeyDiffPress(budget=BUDGET),
            {"recompress": True, "prefill_chunk_size": 16},
        ),
        (["press=none", "bits=4"], None, {"bits": 4}),
        (
            ["press=decoding_keydiff", "press.compression_interval=8"],
            DecodingPress(KeyDiffPress(), compression_interval=8, target_size=BUDGET),
            {},
        ),
    ],
)
def test_other_ways_to_compress_answer_as_a_chat(command, pipe, words, press, options):
    command.use(samples(1, 1, context="", messages=[SYSTEM, *TURNS]))
    rows = command(*words, *TURN_BY_TURN, "fidelity=true", "diagnostics=true")
    baseline, row = rows.itertuples()
    assert row.prediction == chat_answer(pipe, row.question, press, **options)[0]
    assert row.context_tokens == baseline.context_tokens
    assert row.peak_cache_bytes < baseline.peak_cache_bytes
    assert row.kl_divergence > baseline.kl_divergence and row.attention_error > 0


def test_what_follows_the_last_reply_is_read_whole(command, pipe):
    result = say("tool", "It leaves at noon, but not on Sundays or in a storm.")
    command.use(samples(1, 1, context="", question="", messages=[SYSTEM, *TURNS, result]))
    _, row = command("press=keydiff", *TURN_BY_TURN).itertuples()
    chat = pipe.chat([SYSTEM, TURNS[0]], press=KeyDiffPress(budget=BUDGET), recompress=True)
    assert row.prediction == chat.ask([*TURNS[1:], result], max_new_tokens=5)


@pytest.mark.parametrize("family", ["gemma3_text", "mistral"])
def test_a_peak_counts_no_entry_that_a_window_has_left(family):
    chat = tiny_pipeline(tiny_model(family)).chat(
        TURNS[:1], press=KeyDiffPress(budget=1000), recompress=True, max_new_tokens=1
    )
    chat.ask(TURNS[1:3])
    context = chat.context._context  # nothing is evicted, so it has never been larger
    assert 0.9 * context.cache_bytes < context.peak_bytes <= context.cache_bytes


@pytest.mark.slow
def test_a_history_is_recompressed_only_turn_by_turn(command, pipe):
    history = [("First?", "Yes, the first."), ("Second?", "No.")]
    command.use(samples(1, 1, history=history))
    results = command("press=keydiff", f"budget={BUDGET}", "turn_by_turn=false,true")
    once, in_turns = results[results["press"] == "keydiff"].itertuples()
    assert (once.turn_by_turn, in_turns.turn_by_turn) == (False, True)
    assert in_turns.kept_fraction * in_turns.context_tokens == pytest.approx(BUDGET)
    assert once.kept_fraction > in_turns.kept_fraction

    [sample] = command.samples
    chat = pipe.chat(sample["context"], press=KeyDiffPress(budget=BUDGET), recompress=True)
    for question, reply in history:
        chat.ask(question, answer_prefix=reply, max_new_tokens=0)
    assert in_turns.prediction == chat.ask(sample["question"], max_new_tokens=5)


@pytest.mark.slow
def test_a_long_conversation_holds_no_context_of_a_past_turn(command, monkeypatch):
    contexts, alive, compress = weakref.WeakSet(), [], prefill.compress

    def counting(runtime, plans):
        alive.append(len(contexts))
        contexts.update(made := compress(runtime, plans))
        return made

    monkeypatch.setattr(prefill, "compress", counting)
    command.use(samples(1, 1, context="", messages=TURNS[-2:] * 20))
    command("press=keydiff", *TURN_BY_TURN)
    assert len(alive) > 20 and max(alive) <= 2  # the turn's past, and perhaps the baseline's


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["press=kvzip"], "kvzip needs the whole context in one call.*turn_by_turn=false"),
        (["byte_fraction=1/8"], "byte_fraction is a share of a context that does not grow"),
        (["query_aware=true"], "query_aware shows a press the question"),
        (["cost=true"], "cost times one prefill"),
    ],
)
def test_what_cannot_go_turn_by_turn_is_refused_in_the_plan(command, words, message):
    with pytest.raises(ValueError, match=message):
        command.plan("benchmark=tool_use", *words)
