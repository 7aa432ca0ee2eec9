"""Stop strings end an answer where `generate` does, and never end the reasoning before it."""

import random
from unittest import mock

import pytest
import torch
from transformers import StopStringCriteria

from kvcomp.engine.stop_strings import StopStrings, StopWatcher
from kvcomp.model.tokens import Span, Tokens
from tests.support.scripted import OPENS_REASONING, scripted
from tests.support.tiny import tiny_pipeline, tiny_tokenizer

NOTHING = Tokens.of([], Span.TEXT)


def written(reply, stops, added=(), prompt_end="", span=Span.TEMPLATE):
    """As much of the reply as the model gets to write."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(added))
    question = Tokens.of(tokenizer.encode(prompt_end), span)
    watcher = StopWatcher(StopStrings(tokenizer, stops), NOTHING, question)
    ids = tokenizer.encode(reply)
    count = next((i + 1 for i, token in enumerate(ids) if watcher.ends_at(token)), len(ids))
    return tokenizer.decode(ids[:count])


@pytest.mark.parametrize("stops", [["\n\n"], ["é漢", "ab a"], ["b", " \n"], ["a b"]])
def test_without_reasoning_it_stops_as_transformers_does(stops):
    tokenizer, draw = tiny_tokenizer(), random.Random(0)
    tokenizer.add_tokens(["ab", "aba", "bab"])
    ours, stock = StopStrings(tokenizer, stops), StopStringCriteria(tokenizer, stops)
    stopped = 0
    for _ in range(60):
        ids = tokenizer.encode("".join(draw.choices(["a", "b", " ", "\n", "é", "漢"], k=30)))
        watcher = StopWatcher(ours, Tokens.of(ids[:7], Span.TEXT), Tokens.of(ids[7:9], Span.TEXT))
        for end in range(10, len(ids) + 1):
            expected = bool(stock(torch.tensor([ids[:end]]), None))
            assert watcher.ends_at(ids[end - 1]) == expected
            if expected:
                stopped += 1
                break
    assert stopped > 3


@pytest.mark.parametrize(
    ("kept", "added", "prompt_end"),
    [
        ("<think>a\nb</think>\n\nCalais\n", [], ""),
        ("<think>a\nb</think>\n\nCalais\n", ["<think>", "</think>"], ""),
        ("<think>a\nb</think>\n\nCalais\n", ["k>\n\nC"], ""),
        ("\n<think>a\nb</think>Calais\n", ["<think>", "</think>"], ""),
        ("a\nb</think>\n<answer>\nCalais\n", [], "<think>\n"),
        ("◁think▷a\nb◁/think▷Calais\n", [], ""),
        ("<|channel|>analysis<|message|>a\nb<|channel|>final<|message|>Calais\n", [], ""),
        ("Use <think>\n", [], ""),
        ("<t\n", [], ""),
        ("\n", [], ""),
        ("\n", ["<think>", "</think>"], "<think></think>"),
    ],
)
def test_only_the_answer_is_searched(kept, added, prompt_end):
    assert written(kept + "Next\n", ["\n"], added, prompt_end) == kept


def test_a_question_cannot_open_the_reasoning():
    assert written("a\nb", ["\n"], prompt_end="<think>", span=Span.QUESTION) == "a\n"


def test_the_closing_mark_can_be_a_stop_string():
    assert written("<think>a</think>b", ["</think>"]) == "<think>a</think>"


def test_text_is_decoded_only_after_a_token_that_could_end_something():
    tokenizer = tiny_tokenizer()
    question = Tokens.of(tokenizer.encode("<think>"), Span.TEMPLATE)
    watcher = StopWatcher(StopStrings(tokenizer, ["\n"]), NOTHING, question)
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        assert not any(map(watcher.ends_at, tokenizer.encode("ab\n" * 100)))
    assert decode.call_count == 3  # each token, when it is first seen


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_the_pipeline_writes_on_to_the_answers_stop_string(options):
    chain = ["\n", "Dover. No.", "</think>", "Calais.", " Next", "<|im_end|>"]
    pipe = tiny_pipeline(*scripted(chain, OPENS_REASONING))
    answer = pipe("a", stop_strings=["."], max_new_tokens=5, **options)["answer"]
    assert answer == "Dover. No.</think>Calais."
