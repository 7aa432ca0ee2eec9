"""The pipeline takes its arguments as `**arguments`, so they are checked by calling it."""

import threading
from concurrent.futures import CancelledError

import pytest
import torch
import transformers

import kvcomp
from presses import KeyDiffPress
from tests.release.releases import each_promised
from tests.support.tiny import TEMPLATE, tiny_pipeline, tiny_tokenizer

CONTEXT = "The gate is red.<|im_end|> The dog is called Biscuit."
# For each argument, a value that changes the outcome, and the other arguments that this needs.
CHANGES = {
    "question": (" Who?", {}),
    "answer_prefix": ("It is", {}),
    "press": (KeyDiffPress(0.5), {}),
    "max_new_tokens": (49, {}),
    "max_context_length": (20, {}),
    "query_aware": (True, {"press": KeyDiffPress(0.5), "question": " Who?"}),
    "prefill_chunk_size": (8, {"press": KeyDiffPress(0.5)}),
    "bits": (4, {}),
    "enable_thinking": (True, {}),
    "use_chat_template": (False, {"question": " Who?"}),
    "split_special_tokens": (False, {}),
    "system_prompt": ("Be brief.", {}),
    "tools": ([{"name": "tide"}], {}),
    "chat_template_kwargs": ({"effort": "high"}, {}),
}


def thinking_pipeline(**defaults):
    template = "{% if tools %}{{ tools | tojson }}{% endif %}{{ effort }}" + TEMPLATE
    template += "{% if add_generation_prompt and enable_thinking %}Hm.{% endif %}"
    return tiny_pipeline(tokenizer=tiny_tokenizer(template), **defaults)


def outcome(pipe, **arguments):
    """The result, and the logits of each step, which show what a short answer might hide."""
    steps = []

    def note(ids, scores):
        steps.append(scores.tolist())
        return scores.index_fill(1, torch.tensor(pipe.tokenizer.eos_token_id), -torch.inf)

    processors = transformers.LogitsProcessorList([note])
    return pipe(CONTEXT, logits_processor=processors, **arguments), steps


@pytest.mark.filterwarnings("ignore:.*max_context_length")
@each_promised("pipeline")
def test_an_argument_keeps_its_default_and_its_effect(name, record):
    pipe = thinking_pipeline()
    if name in OTHER_CHECKS:
        OTHER_CHECKS[name](pipe, record)
        return
    value, others = CHANGES[name]
    others = others if name == "max_new_tokens" else {**others, "max_new_tokens": 2}
    by_default = outcome(pipe, **others)
    changed = outcome(pipe, **others, **{name: value})
    assert outcome(pipe, **others, **{name: record}) == by_default
    assert changed != by_default
    assert outcome(thinking_pipeline(**{name: value}), **others) == changed


def check_questions(pipe, default):
    questions = [default, " Who?"]
    alone = [pipe(CONTEXT, question=x, max_new_tokens=4)["answer"] for x in questions]
    assert pipe(CONTEXT, questions=questions, max_new_tokens=4)["answers"] == alone


def check_backend(pipe, default):
    arguments = {"press": KeyDiffPress(0.5), "max_new_tokens": 4}
    for backend in (default, "eager", "sdpa"):
        assert pipe(CONTEXT, backend=backend, **arguments) == pipe(CONTEXT, **arguments)
    with pytest.raises(ValueError, match="flash_attention_2"):
        pipe(CONTEXT, backend="unknown")


def check_cache(pipe, default):
    arguments = {"press": KeyDiffPress(budget=7), "max_new_tokens": 4}
    cache = transformers.DynamicCache(config=pipe.model.config)
    assert pipe(CONTEXT, cache=cache, **arguments) == pipe(CONTEXT, cache=default, **arguments)
    assert [len(head) for head in kvcomp.kept_positions(cache, 0)[0]] == [7, 7]


def check_batch_size(pipe, default):
    """The default may change, as no answer depends on it."""
    contexts = [CONTEXT, "A short one.", CONTEXT * 2]
    alone = [pipe(context, max_new_tokens=4) for context in contexts]
    for arguments in ({}, {"batch_size": default}, {"batch_size": 2}):
        assert pipe(contexts, max_new_tokens=4, **arguments) == alone


def check_cuda_graphs(pipe, default):
    """It does nothing on a CPU, so the tests of the pretend device show its effect."""
    assert "answer" in pipe(CONTEXT, max_new_tokens=1, cuda_graphs=default)
    with pytest.raises(TypeError, match="cuda_graphs must be"):
        pipe(CONTEXT, cuda_graphs="yes")


def check_cancel(pipe, default):
    event, arguments = threading.Event(), {"max_new_tokens": 2}
    assert pipe(CONTEXT, cancel=event, **arguments) == pipe(CONTEXT, cancel=default, **arguments)
    event.set()
    with pytest.raises(CancelledError):
        pipe(CONTEXT, cancel=event, **arguments)


OTHER_CHECKS = {
    "cancel": check_cancel,
    "cuda_graphs": check_cuda_graphs,
    "questions": check_questions,
    "backend": check_backend,
    "cache": check_cache,
    "batch_size": check_batch_size,
}


def test_the_task_keeps_its_name_and_passes_on_the_arguments_of_generate(model_folder):
    pipe = transformers.pipeline("kv-press-text-generation", model=str(model_folder), device="cpu")
    assert isinstance(pipe, kvcomp.KVPressPipeline)
    torch.manual_seed(0)
    result = pipe(CONTEXT, do_sample=True, temperature=2.0, num_return_sequences=3)
    assert len(set(result["answer"])) == 3
