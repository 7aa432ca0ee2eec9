from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest
import torch
import transformers

import kvcomp
from presses import KnormPress, SnapKVPress
from tests.support.reference import reference_greedy
from tests.support.runs import MASKED_BACKENDS, generate, headwise, kept_sets, model_state
from tests.support.tiny import TEMPLATE, tiny_model, tiny_pipeline, tiny_tokenizer

CONTEXT = "The quick brown fox jumps over the lazy dog. "
QUESTIONS = ["Who?", "Over what does it jump?", ""]
SHORT = {"max_new_tokens": 6, "press": headwise()}


def prompt_ids(pipe, text, prefix=""):
    message = [{"role": "user", "content": text}]
    chat = pipe.tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
    return torch.tensor([pipe.tokenizer.encode(chat + prefix)])


def calls_into(module):
    shapes = []
    module.register_forward_hook(lambda _, args, __: shapes.append(tuple(args[0].shape[:2])))
    return shapes


@pytest.mark.parametrize("backend", MASKED_BACKENDS)
def test_each_answer_equals_the_reference_and_asking_it_alone(backend):
    pipe = tiny_pipeline(tiny_model(attention=backend), answer_prefix="It is")
    compressed = pipe.compress(CONTEXT, press=headwise())
    evictions = [(compressed.num_tokens, kept_sets(pipe.model, compressed.to_cache(pipe.model)))]
    answers = pipe(CONTEXT, questions=QUESTIONS, **SHORT)["answers"]
    assert len(set(answers)) == 3
    for question, answer in zip(QUESTIONS, answers, strict=True):
        ids = reference_greedy(
            pipe.model, prompt_ids(pipe, CONTEXT + question, "It is"), evictions, 6
        )
        assert answer == pipe.tokenizer.decode(ids, skip_special_tokens=True)
        assert pipe(compressed, question=question, max_new_tokens=6)["answer"] == answer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
    ],
)
def test_without_a_press_it_equals_the_stock_generate(pipe, options):
    answers = pipe([CONTEXT, "Hi"], questions=QUESTIONS, batch_size=2, max_new_tokens=6, **options)
    for context, result in zip([CONTEXT, "Hi"], answers, strict=True):
        for question, answer in zip(QUESTIONS, result["answers"], strict=True):
            ids = prompt_ids(pipe, context + question)
            stock = pipe.model.generate(ids, max_new_tokens=6, **options)[:, ids.shape[1] :]
            texts = pipe.tokenizer.batch_decode(stock, skip_special_tokens=True)
            assert answer == (texts if len(texts) > 1 else texts[0])


def test_it_loads_through_transformers_pipeline(model_folder, pipe):
    loaded = transformers.pipeline(
        "kv-press-text-generation", model=str(model_folder), device="cpu"
    )
    assert isinstance(loaded, kvcomp.KVPressPipeline)
    assert loaded(CONTEXT, question="?", **SHORT) == pipe(CONTEXT, question="?", **SHORT)


def test_one_prefill_no_context_logits(pipe):
    fed, logits = calls_into(pipe.model.model.embed_tokens), calls_into(pipe.model.lm_head)
    compressed = pipe.compress(CONTEXT, press=headwise())
    assert (fed, logits) == ([(1, 51)], [])
    pipe(compressed, questions=QUESTIONS, max_new_tokens=3)
    assert fed[1:] == [(1, 17 + 36 + 13), (3, 1), (3, 1)]  # the questions end to end
    assert logits == [(1, 3), (3, 1), (3, 1)]


@pytest.mark.parametrize("backend", MASKED_BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_batch_of_unequal_contexts_and_questions(backend, family):
    pipe = tiny_pipeline(tiny_model(family), backend=backend)
    items = [
        {"context": CONTEXT * 4, "question": "A long question?"},
        {"context": "Short.", "questions": QUESTIONS, "answer_prefix": "So"},
        {"context": pipe.compress(CONTEXT, press=KnormPress(0.3)), "question": "Eh"},
        "No question.",
    ]
    pipe = tiny_pipeline(pipe.model, backend=backend, **SHORT)
    alone = [pipe(item) for item in items]
    fed = calls_into(pipe.model.model.embed_tokens)
    assert pipe(items, batch_size=4) == alone
    lengths = [186, 12, 18]  # a recurrent model's rows can share a call only if equally long
    assert fed[0] == (1, lengths[0] if family == "qwen3_5_text" else sum(lengths))


def test_a_datasets_column_a_dataset_and_a_generator(pipe):
    contexts = [CONTEXT, "b", "cc"]
    data = datasets.Dataset.from_dict({"context": contexts, "question": ["?"] * 3, "id": [1, 2, 3]})
    expected = [pipe(context, question="?", **SHORT) for context in contexts]
    assert pipe(data["context"], question="?", batch_size=2, **SHORT) == expected
    assert pipe(data, batch_size=2, **SHORT) == expected
    assert list(pipe(iter(contexts), question="?", batch_size=2, **SHORT)) == expected
    assert pipe([], question="?") == []
    assert pipe(CONTEXT, questions=[])["answers"] == []


@pytest.mark.parametrize("template", [True, False])
@pytest.mark.parametrize("context", ["", "ab"])
def test_an_empty_or_tiny_context_gets_an_answer(pipe, context, template):
    compressed = pipe.compress(context, press=SnapKVPress(0.6), use_chat_template=template)
    assert all(
        all(heads) for heads in kept_sets(pipe.model, compressed.to_cache(pipe.model)).values()
    )
    assert pipe(compressed, question="?", min_new_tokens=9, use_chat_template=template)["answer"]


def test_end_tokens(pipe):
    ids = prompt_ids(pipe, CONTEXT)
    first, second, third = reference_greedy(pipe.model, ids, [], 3)
    assert pipe(CONTEXT, max_new_tokens=0)["answer"] == ""
    for ends, expected in [(first, []), ([2, third], [first, second]), ([second, 2], [first])]:
        pipe.model.generation_config.eos_token_id = ends
        assert pipe(CONTEXT)["answer"] == pipe.tokenizer.decode(expected)


def test_decoding_is_greedy_unless_sampling_is_asked_for(pipe):
    expected = pipe(CONTEXT, **SHORT)
    pipe.model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=9.0)
    assert pipe(CONTEXT, **SHORT) == expected
    torch.manual_seed(0)
    assert len(set(pipe(CONTEXT, do_sample=True, num_return_sequences=4, **SHORT)["answer"])) == 4
    config = transformers.GenerationConfig(max_new_tokens=2)
    assert pipe(CONTEXT, generation_config=config) == pipe(CONTEXT, max_new_tokens=2)


@pytest.mark.parametrize("skip_prompt", [False, True])
def test_a_streamer_gets_the_completion_only(pipe, skip_prompt):
    streamer = transformers.TextIteratorStreamer(pipe.tokenizer, skip_prompt, timeout=5)
    only_letters = [x for x in range(260) if not pipe.tokenizer.decode([x]).isalpha()]
    answer = pipe(CONTEXT, streamer=streamer, suppress_tokens=only_letters, **SHORT)["answer"]
    assert "".join(streamer) == answer != ""


def test_a_context_over_the_limit_is_an_error_unless_truncation_is_asked_for():
    pipe = tiny_pipeline(tiny_model(max_position_embeddings=100))
    with pytest.raises(ValueError, match=r"Context 1 has 206 tokens.*limit is 100"):
        pipe(["fine", "x" * 200])
    with pytest.warns(UserWarning, match="last 176 tokens"):
        result = pipe("x" * 200, max_context_length=30)
    assert result == {**pipe("x" * 24), "truncated_tokens": 176}


@pytest.mark.parametrize(
    "context, arguments, message",
    [
        (CONTEXT, {"max_tokens": 3}, "no argument 'max_tokens'. Did you mean 'max_new_tokens'"),
        (CONTEXT, {"question": "a", "questions": ["b"]}, "not both"),
        (CONTEXT, {"questions": "abc"}, "must be a list"),
        (CONTEXT, {"question": 3}, "Segment 0 of the question must be text"),
        (CONTEXT, {"press": SnapKVPress}, r"Build one: SnapKVPress\("),
        (CONTEXT, {"max_new_tokens": -1}, "max_new_tokens"),
        (CONTEXT, {"batch_size": 0}, "batch_size"),
        (CONTEXT, {"cache": "static"}, "Expected a DynamicCache"),
        (None, {}, "got NoneType"),
        ([CONTEXT, float("nan")], {}, "context 1 must be text"),
        ("a\ud800", {}, "surrogate"),
        ({"text": "a"}, {}, "no 'context'"),
    ],
)
def test_bad_input_is_refused_before_any_work(pipe, context, arguments, message):
    fed = calls_into(pipe.model.model.embed_tokens)
    with pytest.raises((TypeError, ValueError), match=message):
        pipe(context, **arguments)
    assert fed == []


def test_arguments_that_would_do_nothing_are_refused(pipe):
    with pytest.raises(TypeError, match="no argument 'question'"):
        pipe.compress(CONTEXT, question="?")
    with pytest.raises(ValueError, match="compressed already"):
        pipe(pipe.compress(CONTEXT), press=headwise())
    with pytest.raises(TypeError, match="no argument 'presss'"):
        tiny_pipeline(presss=None)


@pytest.mark.parametrize("static", [False, True])
def test_the_callers_cache_is_left_holding_the_compressed_context(pipe, static):
    def new(length):
        return (
            transformers.StaticCache(pipe.model.config, length)
            if static
            else transformers.DynamicCache()
        )

    cache = new(100)
    assert pipe(CONTEXT, questions=QUESTIONS, cache=cache, **SHORT) == pipe(
        CONTEXT, questions=QUESTIONS, **SHORT
    )
    assert [sum(map(len, heads)) for heads in kept_sets(pipe.model, cache).values()] == [40] * 3
    with pytest.raises(ValueError, match="already holds 51"):
        pipe(CONTEXT, cache=cache)
    if static:
        with pytest.raises(ValueError, match="max_cache_len of 60"):
            pipe(CONTEXT, cache=new(60))


def test_threads_take_turns_and_leave_the_model_as_found(pipe):
    def run(ratio):
        return pipe(CONTEXT, press=headwise(ratio), max_new_tokens=6)

    expected, before = list(map(run, [0.1, 0.5, 0.9])), model_state(pipe.model)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [0.1, 0.5, 0.9])) == expected
    assert model_state(pipe.model) == before


def test_a_context_remembers_how_it_was_framed(tmp_path):
    pipe = tiny_pipeline(
        tokenizer=tiny_tokenizer(TEMPLATE + "{{ 'T' if enable_thinking else 'N' }}"),
        max_new_tokens=4,
    )
    for options in ({"enable_thinking": True}, {"use_chat_template": False}):
        pipe.compress(CONTEXT, **options).save(tmp_path / "context")
        context = kvcomp.CompressedContext.load(tmp_path / "context")
        assert (
            pipe(context, question="?")
            == pipe(CONTEXT, question="?", **options)
            != pipe(CONTEXT, question="?")
        )
    with pytest.raises(ValueError, match="use_chat_template=False"):
        pipe(context, question="?", use_chat_template=True)


def test_generate_cannot_skip_a_question_on_a_pipeline_made_cache(pipe):
    context, whole = pipe.compress("Hi", press=headwise()), prompt_ids(pipe, "Hi there")
    with kvcomp.attach(pipe.model):
        with pytest.raises(ValueError, match="does not begin"):
            generate(pipe.model, context.to_cache(pipe.model), whole[:, 8:])
        output = generate(pipe.model, context.to_cache(pipe.model), whole)[0, -4:]
    assert (
        pipe.tokenizer.decode(output, skip_special_tokens=True)
        == pipe(context, question=" there", max_new_tokens=4)["answer"]
    )


def test_autocast(pipe):
    with torch.autocast("cpu", torch.bfloat16):
        context = pipe.compress(CONTEXT, press=KnormPress(0.5))
        assert pipe(
            context, min_new_tokens=9, cache=transformers.StaticCache(pipe.model.config, 200)
        )["answer"]
    assert context.cache_bytes < 0.6 * pipe.compress(CONTEXT, press=KnormPress(0.5)).cache_bytes


def test_decoding_is_greedy_where_the_model_asks_for_beams(pipe):
    asking = {"questions": ["Why?", "Who was it?"], "max_new_tokens": 8}
    greedy = pipe("Some text.", **asking)
    assert pipe("Some text.", num_beams=3, **asking) != greedy
    pipe.model.generation_config.num_beams = 3
    assert pipe("Some text.", **asking) == greedy


def test_many_contexts_share_steps_unless_batch_size_says_otherwise(pipe):
    logits, contexts = calls_into(pipe.model.lm_head), ["a", "bb", "ccc", "dddd"]
    asking = {"questions": ["Why?", "Who?"], "max_new_tokens": 2, "eos_token_id": 999}
    expected = [pipe(context, **asking) for context in contexts]
    for given, batch_size, rows in [(list, None, 8), (list, 2, 4), (iter, None, 2), (iter, 3, 6)]:
        logits.clear()
        assert list(pipe(given(contexts), batch_size=batch_size, **asking)) == expected
        assert max(a * b for a, b in logits) == rows


def test_a_callers_own_functions_see_each_question_as_a_row_of_one_batch(pipe):
    a, b = pipe.tokenizer.encode("ab")
    asking = {"questions": ["Why?", "Who was it?"], "max_new_tokens": 3}

    def by_row(ids, scores):
        return scores.scatter(1, torch.tensor([[a], [b]]), 1e9)

    allowed = pipe(CONTEXT, prefix_allowed_tokens_fn=lambda row, ids: [(a, b)[row]], **asking)
    assert allowed == pipe(CONTEXT, logits_processor=[by_row], **asking)
    assert allowed["answers"] == ["aaa", "bbb"]


def test_a_seed_repeats_sampled_answers_whatever_the_batch(pipe):
    def sampled(seed, batch_size):
        torch.manual_seed(seed)
        return pipe(["a", "bb", "c"], do_sample=True, max_new_tokens=5, batch_size=batch_size)

    assert sampled(0, 1) == sampled(0, None) != sampled(1, None)
