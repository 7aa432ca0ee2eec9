import subprocess
import sys

import pytest
import torch
from transformers import DynamicCache

import kvcomp
from presses import KnormPress
from tests.support.reference import assert_equal_logits
from tests.support.runs import CACHE, ask, compress, feed, headwise, kept_sets, model_state
from tests.support.tiny import random_ids, tiny_model

IDS, QUESTION = random_ids(1, 30), random_ids(1, 5, seed=1)


@pytest.mark.slow
def test_importing_registers_the_task_and_patches_nothing():
    script = """
import kvcomp, sys
assert "torch" not in sys.modules
from transformers import AttentionInterface, pipelines
assert pipelines.check_task("kv-press-text-generation")[1]["impl"] is kvcomp.KVPressPipeline
assert all(f.__module__.startswith("transformers") for f in AttentionInterface().values())
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_an_exception_in_the_block_leaves_nothing_on_the_model(model):
    logits = feed(model, None, IDS)
    before = model_state(model)
    with pytest.raises(ZeroDivisionError), headwise()(model):
        feed(model, None, IDS)
        raise ZeroDivisionError
    assert model_state(model) == before
    assert torch.equal(feed(model, None, IDS), logits)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["model.layers.2", "lm_head"])
def test_a_call_that_fails_halfway_leaves_the_cache_as_it_was(family, error, where):
    def fail(*_):
        raise error

    model = tiny_model(family)
    cache, untouched = DynamicCache(config=model.config), compress(model, headwise(), IDS)
    with model.get_submodule(where).register_forward_pre_hook(fail), pytest.raises(error):
        compress(model, headwise(), IDS, cache)
    assert cache.get_seq_length() == 0
    compress(model, headwise(), IDS, cache)
    with kvcomp.attach(model):
        with model.get_submodule(where).register_forward_pre_hook(fail), pytest.raises(error):
            feed(model, cache, IDS)
        assert torch.equal(feed(model, cache, QUESTION), feed(model, untouched, QUESTION))


def test_two_compressed_caches_and_a_plain_one_do_not_affect_each_other(model):
    def three():
        plain = DynamicCache()
        feed(model, plain, IDS)
        return [
            compress(model, headwise(), IDS),
            compress(model, KnormPress(0.2), IDS[:, :9]),
            plain,
        ]

    alone = [ask(model, cache, QUESTION) for cache in three()]
    caches = three()
    with kvcomp.attach(model):
        turns = [[feed(model, cache, x) for cache in caches] for x in QUESTION.split(2, dim=1)]
    for expected, pieces in zip(alone, zip(*turns, strict=True), strict=True):
        assert_equal_logits(torch.cat(pieces, 1), expected)
    whole = feed(model, None, torch.cat([IDS, QUESTION, QUESTION], 1))
    assert_equal_logits(feed(model, caches[2], QUESTION), whole[:, -5:])  # still plain


def test_the_bare_model_refuses_a_compressed_cache(model):
    cache = compress(model, headwise(), IDS)
    with pytest.raises(RuntimeError, match=r"kvcomp\.attach"):
        feed(model, cache, QUESTION)
    assert cache.get_seq_length() == 30


def test_any_way_of_calling_the_model_compresses(model):
    expected = kept_sets(model, compress(model, headwise(), IDS))
    with kvcomp.attach(model), headwise()(model), torch.no_grad():
        outputs = [model(IDS), model.forward(IDS), model.model(IDS), model(IDS, None, None, None)]
        outputs += [model(IDS, cache=DynamicCache()), model(IDS, past_key_values=DynamicCache())]
    assert [kept_sets(model, output[CACHE]) for output in outputs] == [expected] * 6


def test_a_press_that_would_not_run_is_an_error(model):
    filled = DynamicCache()
    feed(model, filled, IDS)
    with pytest.raises(ValueError, match="holds 30 uncompressed"):
        compress(model, headwise(), QUESTION, filled)
    with pytest.raises(ValueError, match="AdaKVPress has compressed this cache"):
        compress(model, KnormPress(0.9), QUESTION, compress(model, headwise(), IDS))
    with pytest.raises(ValueError, match="use_cache=False"):
        compress(model, headwise(), IDS, use_cache=False)
    with pytest.raises(RuntimeError, match="already on"), headwise()(model), KnormPress()(model):
        pass


@pytest.mark.parametrize(
    "inputs, message",
    [
        ({"attention_mask": torch.ones(1, 17)}, r"expected \(1, 35\)"),
        ({"attention_mask": torch.ones(1, 1, 5, 35)}, "2D padding mask"),
        ({"attention_mask": (torch.arange(35) > 3)[None]}, "marks 26 cached tokens"),
        ({"position_ids": torch.arange(12, 17)[None]}, "go back to 12.*goes on from 30"),
        ({"output_attentions": True}, "attention_weights"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(model, inputs, message):
    cache = compress(model, headwise(), IDS)
    with pytest.raises((ValueError, kvcomp.UnsupportedError), match=message):
        ask(model, cache, QUESTION, **inputs)
    expected = ask(model, compress(model, headwise(), IDS), QUESTION)
    assert torch.equal(ask(model, cache, QUESTION), expected)


def test_bad_embeddings_name_their_row(model):
    embeddings = torch.randn(2, 9, 64)
    embeddings[1, 4, 0] = torch.nan
    with pytest.raises(ValueError, match=r"inputs_embeds\[1\] has a NaN .* row 4"):
        compress(model, headwise(), inputs_embeds=embeddings)
    mask = (torch.arange(9) > 4).expand(2, -1)
    cache = compress(model, headwise(), inputs_embeds=embeddings, attention_mask=mask)
    assert ask(model, cache, QUESTION.expand(2, -1)).isfinite().all()  # it was only padding


def test_the_callers_position_ids_carry_on(model):
    learned = tiny_model("gpt2")  # absolute positions, so that an offset shows
    cache = compress(learned, KnormPress(), IDS, position_ids=torch.arange(100, 130)[None])
    whole = feed(
        learned, None, torch.cat([IDS, QUESTION], 1), position_ids=torch.arange(100, 135)[None]
    )
    assert_equal_logits(ask(learned, cache, QUESTION), whole[:, 30:])
