"""Responses under a press, against the stock model with the evicted tokens masked."""

from dataclasses import dataclass, field

import pytest
import torch
from lm_eval.api.model import CachingLM

import kvcomp
from kvcomp.model.calls import CACHE_KEYWORD
from presses import DecodingPress, FinchPress, KnormPress, StreamingLLMPress
from tests.evaluation.harness.asking import ask, ours, responses, scores, within_tolerance
from tests.evaluation.harness.texts import PROMPT, QUESTIONS, STORY
from tests.support.engine import shapes_fed
from tests.support.reference import reference_greedy, reference_logits
from tests.support.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
SINKS, BUDGET = 4, 12
STREAMING = {"press": "streaming_llm", "budget": BUDGET}
SHORT_ANSWER = PROMPT, {"max_gen_toks": 2}


def ids_of(text):
    return torch.tensor(TOKENIZER.encode(text))


def streaming_eviction(length):
    """What StreamingLLM keeps after so many tokens, in each of the tiny model's heads."""
    kept = [*range(SINKS), *range(length - BUDGET + SINKS, length)]
    return length, [[kept] * 2] * 3


def reference_score(model, ids, count, evictions):
    """Of the last `count` tokens."""
    scored = reference_logits(model, ids[:-1], evictions).log_softmax(-1)
    return scored.gather(1, ids[1:, None])[-count:].sum().item()


@pytest.mark.parametrize(
    "arguments, context_length",
    [({}, len(PROMPT) - 1), ({"question_pattern": r"\nQuestion:"}, len(STORY))],
    ids=["query-aware", "question apart"],
)
def test_choices_and_answers_equal_the_reference(model, arguments, context_length):
    lm, evictions = ours(model, **STREAMING, **arguments), [streaming_eviction(context_length)]
    choices = ["A", "B", " pier three"]
    assert scores(lm, *((PROMPT, x) for x in choices)) == [
        within_tolerance(reference_score(model, ids_of(PROMPT + x), len(x), evictions), len(x))
        for x in choices
    ]
    expected = TOKENIZER.decode(reference_greedy(model, ids_of(PROMPT), evictions, 4))
    assert ask(lm, "generate_until", (PROMPT, {"max_gen_toks": 4})) == [expected]


def test_heads_that_keep_different_tokens_equal_the_reference(model):
    press = KnormPress(0.7)
    with press(model):
        cache = model(ids_of(STORY)[None], use_cache=True)[CACHE_KEYWORD]
    kept = [kvcomp.kept_positions(cache, layer)[0] for layer in range(3)]
    expected = reference_score(model, ids_of(PROMPT + " three"), 6, [(len(STORY), kept)])
    lm = ours(model, press=press, question_pattern="\nQ")
    assert scores(lm, (PROMPT, " three")) == [within_tolerance(expected, 6)]


def test_a_truncated_prompt_is_divided_at_the_same_place(model):
    lm = ours(model, **STREAMING, question_pattern="\nQ", max_length=60)
    ids = ids_of(PROMPT + "A")[-61:]
    evictions = [streaming_eviction(60 - len(PROMPT) + len(STORY))]
    expected = reference_score(model, ids, 1, evictions)
    assert scores(lm, (PROMPT, "A")) == [within_tolerance(expected, 1)]


@pytest.mark.parametrize(
    "arguments, first_eviction",
    [(STREAMING, 16), ({"press": DecodingPress(StreamingLLMPress(), target_size=BUDGET)}, 32)],
    ids=["prefill press", "decoding press"],
)
def test_a_rolling_window_is_compressed_after_each_chunk(model, arguments, first_eviction):
    lm = ours(model, **arguments, rolling_chunk_size=16, max_length=60)
    ids = torch.cat([torch.tensor([TOKENIZER.bos_token_id]), ids_of(STORY)])
    evictions = [streaming_eviction(length) for length in range(first_eviction, 60, 16)]
    first = reference_score(model, ids[:61], 60, evictions)
    second = reference_score(model, ids[-61:], len(STORY) - 60, evictions)
    [actual] = ask(lm, "loglikelihood_rolling", (STORY,))
    assert actual == within_tolerance(first + second, len(STORY))


def test_a_press_changes_a_single_letter_choice_and_the_results_say_so(evaluate, model):
    def run(**arguments):
        results = evaluate(ours(model, **arguments), ["letters"])
        found = torch.tensor([score for _, (score, _) in responses(results, "letters")])
        return found.view(4, 4), results["config"]["kvcomp"]

    plain, _ = run()
    pressed, record = run(press="snapkv", ratio=0.75, **{"press.window_size": 4})
    assert (plain - pressed).abs().min() > 1e-3
    assert plain.argmax(1).tolist() != pressed.argmax(1).tolist()
    assert (record["press"], record["ratio"], record["query_aware"]) == ("snapkv", 0.75, True)
    assert record["press_config"]["window_size"] == 4
    measured = record["measured"]["loglikelihood"]
    assert (measured["requests"], measured["contexts"]) == (16, 4)
    assert measured["kept_fraction"] == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("bits", [None, 8])
def test_the_recorded_sizes_are_those_of_the_pipeline(pipe, bits):
    press = KnormPress(0.5)
    lm = ours(pipe.model, press=press, bits=bits, question_pattern="\nQ")
    scores(lm, (PROMPT, "A"), (PROMPT, "B"))
    record = lm.get_model_info()["kvcomp"]
    context = pipe.compress(STORY, press=press, bits=bits, use_chat_template=False)
    measured, in_16_bits = record["measured"]["loglikelihood"], len(STORY) * 3 * 2 * 2 * 16 * 2
    assert not record["query_aware"] and record["press_config"] == repr(press)
    assert measured["context_tokens"] == context.num_tokens
    assert measured["kept_fraction"] == context.kept_fraction
    assert measured["cache_bytes"] == context.cache_bytes < measured["peak_cache_bytes"]
    assert measured["measured_byte_fraction"] == context.cache_bytes / in_16_bits


def test_each_context_is_read_once_and_all_share_the_calls(model):
    stories = [STORY, STORY[10:], STORY[20:]]
    questions = [f"\nQuestion: {x}" for x in QUESTIONS]
    pairs = [(story + x, letter) for x in questions for letter in "AB" for story in stories]
    lm, fed = ours(model, **STREAMING, question_pattern="\nQ"), shapes_fed(model)
    together = scores(lm, *pairs)
    tokens = [rows * width for rows, width in fed]
    assert tokens == [sum(map(len, stories)), 6 * sum(map(len, questions))]
    assert together == [within_tolerance(scores(lm, pair)[0], 1) for pair in pairs]


@pytest.mark.parametrize(
    "arguments", [{"batch_size": "2"}, {"batch_size": "auto:4", "max_batch_size": 2}]
)
def test_batch_size_counts_prompts_with_all_their_choices(model, arguments):
    lm, fed = ours(model, **arguments), shapes_fed(model)
    scores(lm, *((f"{number} text", letter) for number in range(4) for letter in "ABC"))
    assert fed == [(2, 5), (6, 1)] * 2


def test_a_press_that_needs_the_question_is_shown_it(model):
    asked = len(PROMPT) - len(STORY) - 1
    lm = ours(model, press=FinchPress(0.5), question_pattern="\nQ")
    with FinchPress(0.5, question_length=asked)(model):
        ids, keyword = ids_of(PROMPT)[None], CACHE_KEYWORD
        cache = model(ids[:, :-1], use_cache=True)[keyword]
        logits = model(ids[:, -1:], **{keyword: cache}).logits
    expected = logits[0, 0].log_softmax(-1)[ids_of("A")].item()
    assert scores(lm, (PROMPT, "A")) == [within_tolerance(expected, 1)]
    assert lm.get_model_info()["kvcomp"]["query_aware"]


@dataclass
class NotesTheTemplate(KnormPress):
    suffixes: list = field(default_factory=list)

    def finish(self, context):
        self.suffixes.append(TOKENIZER.decode(context.suffix_ids))


def test_a_press_replays_a_chat_as_a_chat_and_plain_text_as_text(model):
    lm = ours(model, press=(press := NotesTheTemplate(0.5)))
    scores(lm, (lm.apply_chat_template([{"role": "user", "content": PROMPT}]), "A"))
    scores(lm, (PROMPT, "A"))
    assert press.suffixes == ["<|im_end|>\n<|im_start|>assistant\n", "\n"]


@pytest.mark.parametrize(
    "arguments, kind, request_, cause",
    [
        (STREAMING, "loglikelihood", ("", STORY), "no context for a press"),
        (STREAMING, "loglikelihood_rolling", (STORY,), "fit into one chunk"),
        ({"bits": 4}, "loglikelihood_rolling", (STORY,), "fit into one chunk"),
        ({"press": "decoding_keydiff"}, "loglikelihood", (PROMPT, "A"), "changed nothing"),
        ({"press": "decoding_keydiff"}, "generate_until", SHORT_ANSWER, "changed nothing"),
        ({"press": "cam_streaming_llm"}, "loglikelihood", (PROMPT, "A"), "changed nothing"),
        (STREAMING | {"question_pattern": "The"}, "generate_until", SHORT_ANSWER, "too early"),
        (  # it evicts only after the last chunk, which no token reads
            {"press": "streaming_llm", "budget": 70, "rolling_chunk_size": 64},
            "loglikelihood_rolling",
            (STORY,),
            "changed nothing",
        ),
        ({"press": "decoding_keydiff"}, "loglikelihood_rolling", (STORY * 4,), "changed nothing"),
    ],
)
def test_a_score_that_the_press_cannot_reach_is_refused_and_not_stored(
    model, tmp_path, arguments, kind, request_, cause
):
    lm = CachingLM(ours(model, **arguments), str(tmp_path / "responses"))
    with pytest.raises(kvcomp.UnsupportedError, match=cause):
        ask(lm, kind, request_)
    assert len(lm.dbdict) == 0


@pytest.mark.parametrize(
    "arguments, changed",
    [({"press": "think"}, 1), ({"bits": 8}, 1), ({"press": "snapkv", "ratio": 0}, 0)],
)
def test_a_press_that_keeps_every_token_by_design_is_not_refused(model, arguments, changed):
    lm = ours(model, **arguments)
    scores(lm, (PROMPT, "A"))
    measured = lm.get_model_info()["kvcomp"]["measured"]["loglikelihood"]
    assert (measured["kept_fraction"], measured["changed_requests"]) == (1, {"None": changed})


@pytest.mark.slow
def test_a_few_requests_out_of_reach_are_scored_also_when_a_run_is_resumed(model, tmp_path):
    pairs, cache = [(PROMPT, "A"), (PROMPT, "B"), ("", "A")], str(tmp_path / "responses")
    expected = scores(ours(model, **STREAMING), *pairs)
    scores(CachingLM(ours(model, **STREAMING), cache), *pairs[:2])
    resumed = scores(CachingLM(ours(model, **STREAMING), cache), *pairs)
    assert resumed == [within_tolerance(score, 1) for score in expected]
