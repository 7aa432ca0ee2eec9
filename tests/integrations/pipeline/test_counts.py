"""The token counts and the reason for stopping that a result gives beside each answer."""

import pytest
from transformers import StoppingCriteria

from tests.support.scripted import scripted
from tests.support.tiny import tiny_pipeline

# The prefix decides where in the chain an answer starts.
ASKED = {"use_chat_template": False, "questions": ["a", "d"], "max_new_tokens": 4}
ANY_TOKEN = {"prefix_allowed_tokens_fn": lambda *_: list(range(200))}
LOOPS = {"engine": {}, "stock": ANY_TOKEN, "beams": {"num_beams": 2, "length_penalty": 3.0}}


class At(StoppingCriteria):
    def __init__(self, token):
        self.token = token

    def __call__(self, input_ids, scores, **_):
        return input_ids[:, -1] == self.token


@pytest.fixture(scope="module")
def pipe():
    return tiny_pipeline(scripted("abcdefg")[0])


def ends(result):
    keys = ("answers", "completion_tokens", "stop_reason")
    return list(zip(*(result[key] for key in keys), strict=True))


@pytest.mark.parametrize("loop", LOOPS)
def test_every_loop_says_why_each_answer_stopped(pipe, loop):
    [c], [g] = map(pipe.tokenizer.encode, "cg")
    options = {**ASKED, **LOOPS[loop], "eos_token_id": g}
    result, ended = pipe("xyz", **options), ("ef", 3, "end_token")
    assert result["prompt_tokens"] == [len(pipe.tokenizer.encode("xyza"))] * 2
    assert ends(result) == [("bcde", 4, "max_new_tokens"), ended]
    if loop == "beams":  # a longer beam would win
        options["max_new_tokens"], ended = 2, ("ef", 2, "max_new_tokens")
    assert ends(pipe("xyz", **options, stop_strings="c")) == [("bc", 2, "stop_string"), ended]
    halted = pipe("xyz", **options, stopping_criteria=[At(c)])
    assert ends(halted) == [("bc", 2, "stopping_criteria"), ended]


def test_the_counts_are_shaped_like_the_answers(pipe):
    chat = [{"role": "user", "content": "xyza"}]
    length = len(pipe.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    nothing = {"answer": "", "completion_tokens": 0, "stop_reason": "max_new_tokens"}
    for context in ("xyz", pipe.compress("xyz")):
        assert pipe(context, question="a", max_new_tokens=0) == nothing | {"prompt_tokens": length}
    several = {"do_sample": True, "num_return_sequences": 2, "min_new_tokens": 2}
    result = pipe("xyz", questions=["a", "ab"], max_new_tokens=2, **several)
    assert result["prompt_tokens"] == [[length] * 2, [length + 1] * 2]
    assert result["completion_tokens"] == [[2, 2]] * 2
    assert result["stop_reason"] == [["max_new_tokens"] * 2] * 2
