"""`pipe.log_likelihood` against the stock model under a mask."""

import pandas as pd
import pytest
import torch

from kvcomp.engine import decode
from presses import DecodingPress, KnormPress, SnapKVPress, StreamingLLMPress
from tests.support.engine import limit_tails, shapes_fed
from tests.support.reference import reference_logits
from tests.support.runs import MASKED_BACKENDS, headwise, kept_sets
from tests.support.tiny import tiny_model, tiny_pipeline

CONTEXT = "The quick brown fox jumps over the lazy dog. "
CONTINUATIONS = ["A", " yes", " it jumps over the dog, which is lazy"]
OPEN, CLOSE = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"


def evictions_of(pipe, context, **arguments):
    compressed = pipe.compress(context, **arguments)
    return [(compressed.num_tokens, kept_sets(pipe.model, compressed.to_cache(pipe.model)))]


def expected(pipe, before, continuation, evictions=()):
    """The tiny tokenizer has a token for each byte."""
    ids, count = torch.tensor(pipe.tokenizer.encode(before + continuation)), len(continuation)
    scores = reference_logits(pipe.model, ids, evictions).log_softmax(-1)[-count - 1 : -1]
    return pytest.approx(scores.gather(1, ids[-count:, None]).sum().item(), abs=1e-4 * count)


@pytest.mark.parametrize("backend", [*MASKED_BACKENDS, None])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_each_equals_the_masked_reference(family, backend):
    pipe = tiny_pipeline(tiny_model(family), backend=backend)
    asked = {"question": "Who?", "answer_prefix": "So", "press": headwise()}
    evictions, before = (
        evictions_of(pipe, CONTEXT, press=headwise()),
        f"{OPEN}{CONTEXT}Who?{CLOSE}So",
    )
    found = pipe.log_likelihood(CONTEXT, CONTINUATIONS, **asked)
    assert found == [expected(pipe, before, x, evictions) for x in CONTINUATIONS]
    assert found[0] != expected(pipe, before, "A")


def test_with_nothing_between_even_the_first_token_feels_the_press(pipe):
    plain = {"use_chat_template": False, "press": KnormPress(0.5)}
    evictions = evictions_of(pipe, CONTEXT[:-1], **plain)
    found = pipe.log_likelihood(CONTEXT, CONTINUATIONS, **plain)
    assert found == [expected(pipe, CONTEXT, x, evictions) for x in CONTINUATIONS]
    assert found[0] != expected(pipe, CONTEXT, "A")


def test_a_press_that_sees_the_question(pipe):
    press = SnapKVPress(0.5, window_size=4)
    evictions = evictions_of(pipe, CONTEXT + "Who?", press=press)
    found = pipe.log_likelihood(CONTEXT, ["A", "B"], question="Who?", press=press, query_aware=True)
    assert found == [expected(pipe, f"{OPEN}{CONTEXT}Who?{CLOSE}", x, evictions) for x in "AB"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_continuation_longer_than_a_step(family, monkeypatch):
    limit_tails(monkeypatch, 4)
    monkeypatch.setattr(decode, "FORCED_AT_ONCE", 8)
    pipe = tiny_pipeline(tiny_model(family))
    found = pipe.log_likelihood(CONTEXT, CONTINUATIONS)
    assert found == [expected(pipe, OPEN + CONTEXT + CLOSE, x) for x in CONTINUATIONS]


def test_a_decoding_press_evicts_between_the_tokens(pipe):
    """It keeps the first token and the five latest, after every token."""
    press = DecodingPress(StreamingLLMPress(n_sink=1), compression_interval=1, target_size=6)
    [found] = pipe.log_likelihood("abcd", ["efghijklmn"], press=press, use_chat_template=False)
    windows = [(n, {x: [[0, *range(n - 5, n)]] for x in range(3)}) for n in range(7, 14)]
    assert found == expected(pipe, "abcd", "efghijklmn", windows)


def test_the_context_is_read_once_and_the_continuations_together(pipe):
    fed = shapes_fed(pipe.model)
    pipe.log_likelihood(CONTEXT, ["A", "BC", "DEF"], question="?", press=KnormPress(0.5))
    assert fed == [(1, 6 + len(CONTEXT)), (1, 3 * 14 + 0 + 1 + 2)]


def test_many_contexts_each_with_its_own_and_one_that_is_compressed(pipe):
    pipe = tiny_pipeline(pipe.model, press=headwise())
    items = [
        CONTEXT,
        {"context": "Short.", "question": "Eh?", "continuations": ["x"]},
        pipe.compress(CONTEXT),
    ]
    first = pytest.approx(pipe.log_likelihood(CONTEXT, CONTINUATIONS), abs=1e-4)
    second = pytest.approx(pipe.log_likelihood("Short.", ["x"], question="Eh?"), abs=1e-4)
    assert pipe.log_likelihood(items, CONTINUATIONS) == [first, second, first]
    assert pipe.log_likelihood(CONTEXT, []) == []


def test_a_continuation_that_spells_a_special_token_is_text(pipe):
    fed = shapes_fed(pipe.model)
    pipe.log_likelihood("ab", ["<|im_end|>"], use_chat_template=False)
    assert fed[-1] == (1, len("<|im_end|>"))


@pytest.mark.parametrize(
    "continuations, arguments, message",
    [
        ("yes", {}, "continuations must be a list of texts"),
        (None, {}, "continuations must be a list of texts"),
        (["a", ""], {}, "Continuation 1 of the context is empty"),
        (["a", 3], {}, "Continuation 1 of the context must be"),
        (["a" * 8192], {}, "8192|8,192"),
        (["a"], {"max_new_tokens": 3}, "max_new_tokens"),
        (["a"], {"questions": ["x"]}, "questions"),
    ],
)
def test_bad_input_is_refused_before_the_prefill(pipe, continuations, arguments, message):
    fed = shapes_fed(pipe.model)
    with pytest.raises((TypeError, ValueError), match=message):
        pipe.log_likelihood(CONTEXT, continuations, **arguments)
    assert not fed


def test_a_dataframe_is_not_taken_for_the_names_of_its_columns(pipe):
    for call in (pipe, pipe.log_likelihood):
        with pytest.raises(TypeError, match="to_dict"):
            call(pd.DataFrame({"context": [CONTEXT]}))


def test_a_compressed_text_needs_a_token_before_the_continuation(pipe):
    compressed = pipe.compress(CONTEXT, press=KnormPress(0.5), use_chat_template=False)
    with pytest.raises(ValueError, match="no token lies between it and a continuation"):
        pipe.log_likelihood(compressed, ["A"])
