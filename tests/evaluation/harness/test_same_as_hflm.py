"""With no press, every response is that of the harness's own `HFLM`."""

import pytest
import torch
from lm_eval.models.huggingface import HFLM

from kvcomp.evaluation.harness.model import KVCompLM
from tests.evaluation.harness.asking import ask, ours, responses, stock, within_tolerance
from tests.evaluation.harness.texts import PROMPT, STORY
from tests.support.tiny import tiny_model, tiny_tokenizer


def assert_same_responses(actual, expected, tokenizer):
    def tokens(text):
        return len(tokenizer.encode(text))

    for task in expected["samples"]:
        pairs = zip(responses(actual, task), responses(expected, task), strict=True)
        for (arguments, response), (same_arguments, right) in pairs:
            assert arguments == same_arguments
            if task == "writing":
                assert response == right
            elif task == "text":
                assert response == within_tolerance(right, tokens(arguments[0]))
            else:
                assert response == (within_tolerance(right[0], tokens(arguments[1])), right[1])
        for name, value in expected["results"][task].items():
            close = pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
            assert actual["results"][task][name] == close


@pytest.mark.parametrize(
    "shared, own, run",
    [
        ({}, {}, {}),
        ({"max_length": 50}, {"question_pattern": "Question:", "rolling_chunk_size": 16}, {}),
        (
            {},
            {"question_pattern": "Question:", "prefill_chunk_size": 100, "batch_size": 2},
            {"apply_chat_template": True, "num_fewshot": 1, "system_instruction": "Be brief."},
        ),
    ],
    ids=["plain", "truncated", "chat"],
)
@pytest.mark.slow
def test_the_harness_gives_the_same_scores(evaluate, model, shared, own, run):
    expected = evaluate(stock(model, **shared), **run)
    actual = evaluate(ours(model, **shared, **own), **run)
    assert len(expected["samples"]) == 4
    assert_same_responses(actual, expected, tiny_tokenizer())


@pytest.mark.real
def test_the_harness_gives_the_same_scores_for_a_published_model(evaluate, smollm):
    arguments = {"pretrained": smollm.model, "tokenizer": smollm.tokenizer}
    run = {"apply_chat_template": True, "limit": 2}
    expected = evaluate(HFLM(**arguments), **run)
    lm = KVCompLM(**arguments, question_pattern="Question:", rolling_chunk_size=8)
    assert_same_responses(evaluate(lm, **run), expected, smollm.tokenizer)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_requests_that_take_every_position_of_the_model(family):
    model = tiny_model(family, max_position_embeddings=32)
    actual, expected = ours(model, rolling_chunk_size=10), stock(model)
    pairs = [(PROMPT, "A"), (PROMPT, " pier 3"), (PROMPT, STORY[:32]), ("", "Gulls"), ("A", "B")]
    assert ask(actual, "loglikelihood", *pairs) == [
        (within_tolerance(score, len(text)), is_greedy)
        for (_, text), (score, is_greedy) in zip(
            pairs, ask(expected, "loglikelihood", *pairs), strict=True
        )
    ]
    texts = [(STORY[:length],) for length in (0, 1, 31, 32, 33, 70)]
    assert ask(actual, "loglikelihood_rolling", *texts) == [
        within_tolerance(score, len(text))
        for (text,), score in zip(
            texts, ask(expected, "loglikelihood_rolling", *texts), strict=True
        )
    ]
    request = PROMPT, {"until": [], "max_gen_toks": 6}
    assert ask(actual, "generate_until", request) == ask(expected, "generate_until", request)


@pytest.mark.parametrize(
    "context, continuation, lead, scored",
    [
        ("To the i", "sland", "To the ", "island"),
        ("To the i", "sland now", "To the ", "island now"),
        ("i", "sland", "", "island"),
        ("Where?", "\nHere", "Where?", "Here"),  # as in `HFLM`, which loses only the line break
    ],
)
def test_a_token_across_the_join_is_scored(context, continuation, lead, scored):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["island", "?\n"])
    model = tiny_model(vocab_size=len(tokenizer))
    lm = KVCompLM(model, tokenizer=tokenizer)
    before, last = tokenizer.encode(lead) or [lm.prefix_token_id], tokenizer.encode(scored)
    ids = torch.tensor([before + last])
    chances = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    [(found, _)] = ask(lm, "loglikelihood", (context, continuation))
    assert found == within_tolerance(chances[-len(last) :].sum().item(), len(last))


# The tiny model then writes only small letters, which survive being decoded and encoded.
_TOKENIZER = tiny_tokenizer()
_LETTERS = _TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz")
_WRITING = {"max_gen_toks": 12, "suppress_tokens": sorted({*range(len(_TOKENIZER))} - {*_LETTERS})}


@pytest.fixture
def written(model):
    [text] = ask(stock(model), "generate_until", (PROMPT, _WRITING))
    assert len(text) == 12
    return text


def test_only_a_continuation_of_first_choices_is_greedy(model):
    model.lm_head.weight.data[_WRITING["suppress_tokens"]] = 0
    [text] = ask(stock(model), "generate_until", (PROMPT, {"max_gen_toks": 3}))
    found = ask(ours(model), "loglikelihood", (PROMPT, text), (PROMPT, text[:2] + "!"))
    assert [is_greedy for _, is_greedy in found] == [True, False]


def test_generation_settings_mean_the_same(model, written):
    settings = [
        {"until": written[5:7]},
        {"until": ["", written[8], written[3:6]]},
        {"until": [PROMPT[-1] + written[0]]},  # a stop string cannot begin in the prompt
        {"max_length": len(PROMPT) + 4},
        {"do_sample": True, "temperature": 0.7, "top_k": 1},
        {"do_sample": False, "temperature": 5.0},
        {"repetition_penalty": 4.0},
    ]
    requests = [(PROMPT, _WRITING | own) for own in settings]
    expected = [ask(stock(model), "generate_until", request)[0] for request in requests]
    # `HFLM` stops at once at an empty stop string, though it does not cut the answer there.
    expected[1] = written.split(written[8])[0].split(written[3:6])[0]
    assert ask(ours(model), "generate_until", *requests) == expected
    assert expected[2] == written and len(set(expected)) > 3


def test_the_models_own_repetition_penalty_holds(model, written):
    model.generation_config.repetition_penalty = 4.0
    expected = ask(stock(model), "generate_until", (PROMPT, _WRITING))
    assert ask(ours(model), "generate_until", (PROMPT, _WRITING)) == expected != [written]


@pytest.mark.parametrize("as_id", [False, True])
def test_reasoning_is_left_out(model, written, as_id):
    end = _TOKENIZER.encode(written[2])[0] if as_id else written[2]
    expected = ask(stock(model, think_end_token=end), "generate_until", (PROMPT, _WRITING))
    actual = ask(ours(model, think_end_token=end), "generate_until", (PROMPT, _WRITING))
    assert actual == expected == [written.rpartition(written[2])[2]]


def test_samples_differ_and_follow_the_seed_in_any_batch(model):
    requests = [(PROMPT, _WRITING | {"temperature": 1.5})] * 3

    def sampled(seed, **arguments):
        lm = ours(model, **arguments)
        torch.manual_seed(seed)
        return ask(lm, "generate_until", *requests)

    assert len(set(sampled(0))) == 3
    assert sampled(0) == sampled(0, batch_size=1) != sampled(1)


def test_a_lora_adapter_is_used(model):
    peft = pytest.importorskip("peft")
    [(plain, _)] = ask(stock(model), "loglikelihood", (PROMPT, "A"))
    tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    [(expected, _)] = ask(stock(tuned), "loglikelihood", (PROMPT, "A"))
    [(actual, _)] = ask(ours(tuned), "loglikelihood", (PROMPT, "A"))
    assert actual == within_tolerance(expected, 1) != plain


def test_virtual_tokens_are_used_and_leave_less_room(model):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    tuned = peft.get_peft_model(model, config).eval()
    lm, theirs = ours(tuned, rolling_chunk_size=16), stock(tuned)
    for request in ((PROMPT, "A"), ("", "Yes")):
        [(expected, _)] = ask(theirs, "loglikelihood", request)
        assert ask(lm, "loglikelihood", request)[0][0] == within_tolerance(expected, 3)
    [expected] = ask(theirs, "loglikelihood_rolling", (STORY,))
    assert ask(lm, "loglikelihood_rolling", (STORY,)) == [within_tolerance(expected, len(STORY))]
    request = PROMPT, {"until": ["\n\n"], "max_gen_toks": 4}
    assert ask(lm, "generate_until", request) == ask(theirs, "generate_until", request)
    assert lm.max_length == theirs.max_length - 5
    with pytest.raises(ValueError, match="less its 5 virtual tokens"):
        ours(tuned, max_length=theirs.max_length)
