"""Ctrl-C and threads leave a model, a cache and a conversation right, or the user is told."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count

import pytest
import torch
from transformers import DynamicCache, StaticCache, TextIteratorStreamer

import kvcomp
from tests.support.runs import ask, compress, feed, generate, headwise, model_state
from tests.support.tiny import random_ids, tiny_tokenizer

IDS, QUESTION = random_ids(1, 30), random_ids(1, 5, seed=1)
WHOLE = torch.cat([IDS, QUESTION], 1)


def in_call(model, number, action):
    """Run `action` halfway through the model's call of that number."""
    calls = count(1)

    def hook(*_):
        if next(calls) == number:
            action()

    return model.model.layers[1].mlp.register_forward_hook(hook)


@contextmanager
def interrupted(model, number):
    def interrupt():
        raise KeyboardInterrupt

    with in_call(model, number, interrupt), pytest.raises(KeyboardInterrupt):
        yield


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("caught_in_the_block", [False, True])
def test_ctrl_c_in_generate_leaves_the_cache_as_it_was(model, static, caught_in_the_block):
    cache = compress(model, headwise(), IDS, StaticCache(model.config, 64) if static else None)
    expected = ask(model, compress(model, headwise(), IDS), QUESTION)
    with kvcomp.attach(model) if caught_in_the_block else nullcontext():
        with interrupted(model, 3), kvcomp.attach(model):
            generate(model, cache, WHOLE)
        assert cache.get_seq_length() == 30
        torch.testing.assert_close(ask(model, cache, QUESTION), expected, atol=1e-4, rtol=0)


def test_generate_starts_afresh_after_ctrl_c_in_the_prefill(model):
    cache = DynamicCache()
    with headwise()(model):
        with interrupted(model, 1):
            feed(model, cache, QUESTION)
        with interrupted(model, 2):
            generate(model, cache, IDS)
        assert torch.equal(generate(model, cache, IDS), generate(model, None, IDS))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
@pytest.mark.parametrize("call", [2, 4])  # in the answer, and as the turn is stored
def test_ctrl_c_leaves_a_conversation_and_its_model_as_they_were(pipe, options, call):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, **options}
    chat = pipe.chat("The gate is red.", press=headwise(), recompress=True, **options)
    context, before = chat.context, model_state(pipe.model)
    expected = chat.fork().ask(" Who?")
    with interrupted(pipe.model, call):
        chat.ask(" Who?")
    assert chat.context is context and model_state(pipe.model) == before
    assert chat.ask(" Who?") == expected


def test_two_threads_in_one_conversation_lose_no_turn(pipe):
    chat = pipe.chat("The gate is red.", max_new_tokens=3)
    alone = chat.fork()
    expected = {alone.ask("Who?"), alone.ask("Who?")}
    both_asking = threading.Barrier(2)

    def ask_at_once(_):
        both_asking.wait(10)
        return chat.ask("Who?")

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(ask_at_once, range(2))) == expected
    assert chat.context.num_tokens == alone.context.num_tokens


def test_a_thread_streams_inside_the_block(model, caplog):
    streamer = TextIteratorStreamer(tiny_tokenizer(), skip_prompt=True, timeout=10)
    with headwise()(model), ThreadPoolExecutor(1) as pool:
        expected = generate(model, None, IDS)[0, 30:]
        pool.submit(generate, model, None, IDS, streamer=streamer)
        assert "".join(streamer) == tiny_tokenizer().decode(expected)
    assert "still calling" not in caplog.text


@pytest.mark.parametrize("call", [generate, feed])
def test_a_block_waits_for_a_call_that_another_thread_has_begun(model, caplog, call):
    with headwise()(model):
        expected = call(model, wanted := DynamicCache(), IDS)
    begun, cache, before = threading.Event(), DynamicCache(), model_state(model)

    def linger():
        begun.set()
        threading.Event().wait(0.3)

    with in_call(model, 1, linger), ThreadPoolExecutor(1) as pool, headwise()(model):
        result = pool.submit(call, model, cache, IDS)
        begun.wait(10)
    assert torch.equal(result.result(), expected) and "still calling" in caplog.text
    assert kvcomp.kept_positions(cache, 2) == kvcomp.kept_positions(wanted, 2)
    assert model_state(model) == before


@pytest.mark.parametrize("outer", [nullcontext, kvcomp.attach])
def test_a_blocks_generate_never_runs_without_its_press(model, outer):
    press, streamer = headwise(), TextIteratorStreamer(tiny_tokenizer(), timeout=1)
    with outer(model):
        with press(model):
            late = model.generate
            expected = late(IDS, max_new_tokens=4)
        with pytest.raises(RuntimeError, match="which has ended"):
            late(IDS, max_new_tokens=4, streamer=streamer)
        assert "".join(streamer) == ""
        with press(model):
            assert torch.equal(late(IDS, max_new_tokens=4), expected)


def test_a_block_outlasts_one_that_was_opened_before_it(model):
    """As the blocks of two threads may."""
    before, expected = model_state(model), compress(model, headwise(), IDS)
    earlier = ExitStack()
    earlier.enter_context(kvcomp.attach(model))
    with headwise()(model):
        earlier.close()
        feed(model, cache := DynamicCache(), IDS)
    assert kvcomp.kept_positions(cache, 0) == kvcomp.kept_positions(expected, 0)
    assert model_state(model) == before
