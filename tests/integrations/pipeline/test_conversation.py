import pytest
import torch

import kvcomp
from presses import (
    AdaKVPress,
    DecodingPress,
    KnormPress,
    PrefillDecodingPress,
    SnapKVPress,
    StreamingLLMPress,
)
from tests.support.reference import reference_greedy
from tests.support.runs import MASKED_BACKENDS, headwise, kept_sets
from tests.support.tiny import tiny_model, tiny_pipeline

CONTEXT = "The quick brown fox jumps over the lazy dog. "


def letters_pipeline(model):
    """Its answers are letters, so that their text gives their tokens back."""
    pipe = tiny_pipeline(model, max_new_tokens=3)
    others = [x for x in range(260) if not pipe.tokenizer.decode([x]).isalpha()]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[others] = 0
    return pipe


@pytest.mark.parametrize("backend", MASKED_BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("recompress", [False, True])
def test_three_turns_equal_the_reference(backend, family, recompress):
    pipe = letters_pipeline(tiny_model(family, backend))
    chat = pipe.chat(
        CONTEXT, press=AdaKVPress(SnapKVPress(0.6, window_size=4)), recompress=recompress
    )
    messages, evictions = [], []
    for turn, question in enumerate(["Who?", "And then?", "Why?"]):
        kept = kept_sets(pipe.model, chat.context.to_cache(pipe.model))
        evictions.append((chat.context.num_tokens, kept))
        messages.append({"role": "user", "content": ("" if turn else CONTEXT) + question})
        ids = pipe.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = pipe.tokenizer.decode(
            reference_greedy(pipe.model, torch.tensor(ids), evictions, 3)
        )
        assert chat.ask(question) == expected
        messages.append({"role": "assistant", "content": expected})
    if family == "llama":
        tokens = chat.context.num_tokens
        count = tokens * 4 // 10 if recompress else tokens - 31
        assert chat.context.kept_fraction == count / tokens


def assert_each_turn_keeps_the_newest(pipe, chat, count):
    for _ in range(2):
        chat.ask("Well?", max_new_tokens=2)
        newest = list(range(chat.context.num_tokens))[-count:]
        assert kept_sets(pipe.model, chat.context.to_cache(pipe.model))[1] == [newest] * 2


def test_recompressing_holds_a_budget_and_recent_means_recent_in_the_text(pipe):
    chat = pipe.chat(
        pipe.compress(CONTEXT, press=headwise(0.3)),
        press=StreamingLLMPress(budget=9, n_sink=0),
        recompress=True,
    )
    assert_each_turn_keeps_the_newest(pipe, chat, 9)


@pytest.mark.parametrize("has_prefill_press", [False, True])
def test_a_decoding_press_holds_its_budget_under_recompress_too(pipe, has_prefill_press):
    press = DecodingPress(StreamingLLMPress(n_sink=0), target_size=9)
    if has_prefill_press:
        press = PrefillDecodingPress(KnormPress(0.5), press)
    chat = pipe.chat(CONTEXT, press=press, recompress=True)
    assert_each_turn_keeps_the_newest(pipe, chat, 9)


@pytest.mark.parametrize("splits", [True, False])
def test_no_later_turn_changes_which_text_is_a_special_token(pipe, splits):
    chat = pipe.chat("a<|im_start|>b", split_special_tokens=splits, max_new_tokens=1)
    with pytest.raises(ValueError, match="split_special_tokens is for the whole conversation"):
        chat.ask("Well?", split_special_tokens=not splits)
    chat.ask("Well?", split_special_tokens=splits)
    start = pipe.tokenizer.convert_tokens_to_ids("<|im_start|>")
    assert (chat.context._context.prompt.tokens.ids == start).sum() == (2 if splits else 3)


def test_a_fork_goes_its_own_way_and_a_saved_chat_goes_on(pipe, tmp_path):
    def started():
        chat = pipe.chat(CONTEXT, press=KnormPress(0.5), max_new_tokens=5)
        chat.ask("Who?")
        return chat

    chat = started()
    fork = chat.fork()
    chat.context.save(tmp_path / "chat")
    left, right = chat.ask("Left?"), fork.ask("Right?")
    assert (left, right) == (started().ask("Left?"), started().ask("Right?"))
    assert (
        pipe.chat(kvcomp.CompressedContext.load(tmp_path / "chat"), max_new_tokens=5).ask("Left?")
        == left
    )


def test_a_failed_turn_changes_nothing():
    chat = tiny_pipeline(tiny_model(max_position_embeddings=100)).chat(CONTEXT)
    before = chat.context
    with pytest.raises(ValueError, match="limit is 100"):
        chat.ask("x" * 60)
    assert chat.context is before
