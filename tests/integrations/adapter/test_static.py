import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import CompileConfig, DynamicCache, StaticCache

import kvcomp
from tests.support.reference import assert_equal_logits, reference_greedy, reference_logits
from tests.support.runs import (
    CACHE,
    MASKED_BACKENDS,
    ask,
    check_against_reference,
    compress,
    feed,
    generate,
    headwise,
    kept_sets,
)
from tests.support.tiny import random_ids, tiny_model

IDS = random_ids(1, 48)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def static(model, length=48):
    return StaticCache(config=model.config, max_cache_len=length)


@pytest.mark.parametrize("backend", MASKED_BACKENDS)
def test_a_static_cache_is_compressed_and_shrinks(backend):
    model = tiny_model(attention=backend)
    cache, stock = static(model), static(model)
    check_against_reference(model, headwise(0.75), IDS, 40, cache=cache)
    feed(model, stock, IDS)
    assert kvcomp.cache_bytes(cache) < 0.45 * kvcomp.cache_bytes(stock)


@pytest.mark.parametrize("backend", MASKED_BACKENDS)
@pytest.mark.parametrize("given", ["ids", "embeddings", "new embeddings"])
def test_three_turns_of_generate(backend, given):
    model = tiny_model(attention=backend)
    cache, ids = static(model, 64), IDS[:, :0]
    for turn, length in enumerate([30, 5, 1]):
        ids, seen = (
            torch.cat([ids, random_ids(1, length, seed=turn)], 1),
            int(cache.get_seq_length()),
        )
        embeddings = model.get_input_embeddings()(ids)[:, seen if "new" in given else 0 :]
        inputs = {"ids": ids} if given == "ids" else {"inputs_embeds": embeddings}
        with headwise()(model):
            output = generate(model, cache, **inputs, attention_mask=torch.ones_like(ids))[:, -4:]
        evictions = [(30, kept_sets(model, cache, before=30))]
        assert output[0].tolist() == reference_greedy(model, ids, evictions, 4)
        ids = torch.cat([ids, output], 1)


def test_overflow_is_an_error_that_leaves_the_cache_as_it_was(model):
    with pytest.raises(ValueError, match=r"48 tokens.*max_cache_len of 40"):
        compress(model, headwise(), IDS, static(model, 40))
    cache = compress(model, headwise(), IDS[:, :30], static(model, 40))
    with pytest.raises(ValueError, match="StaticCache is full"), kvcomp.attach(model):
        generate(model, cache, IDS[:, :35], count=20)
    expected = reference_logits(model, IDS[:, :40], [(30, kept_sets(model, cache))])
    assert_equal_logits(ask(model, cache, IDS[:, 30:40])[0], expected[30:])


@pytest.mark.parametrize(
    "family, backend, compiler, target",
    [
        ("llama", "sdpa", "inductor", "module"),
        ("llama", "eager", "aot_eager", "forward"),
        ("gemma3_text", "sdpa", "aot_eager", "module"),
        ("gemma4_text", "sdpa", "eager", "module"),
        ("llama4_text", "sdpa", "eager", "module"),
        ("deepseek_v3", "sdpa", "eager", "module"),
    ],
)
@pytest.mark.slow
def test_the_decode_step_compiles_whole_and_once(family, backend, compiler, target):
    model = tiny_model(
        family, backend, **({"num_hidden_layers": 1} if compiler == "inductor" else {})
    )
    cache = compress(model, headwise(), IDS[:, :40], static(model))
    expected = reference_logits(model, IDS, [(40, kept_sets(model, cache))])[40:]
    counter = CompileCounterWithBackend(compiler)
    step = model
    if target == "module":
        step = torch.compile(model, fullgraph=True, backend=counter)
    else:
        model.forward = torch.compile(model.forward, fullgraph=True, backend=counter)
    with kvcomp.attach(model), torch._dynamo.config.patch(error_on_recompile=True):
        logits = [feed(step, cache, token.clone()) for token in IDS[:, 40:].split(1, dim=1)]
        assert counter.frame_count > 0
        assert_equal_logits(torch.cat(logits, 1)[0], expected)
        assert cache.get_seq_length() == 48
        if compiler != "inductor":
            with pytest.raises((RuntimeError, ValueError), match="StaticCache is full"):
                feed(step, cache, IDS[:, :1].clone())


@pytest.mark.slow
def test_generate_compiles_its_own_step_once(model):
    config = CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    ids, mask = random_ids(2, 30), torch.ones(2, 30, dtype=torch.long)
    mask[1, :9] = 0
    with headwise()(model), torch._dynamo.config.patch(error_on_recompile=True):
        expected = generate(model, None, ids, 8, attention_mask=mask)
        output = generate(model, static(model), ids, 8, attention_mask=mask, compile_config=config)
    assert torch.equal(output, expected)
    assert hasattr(model, "_compiled_call")


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("target", ["module", "forward"])
@pytest.mark.slow
def test_a_model_compiled_and_warmed_up_before_the_press_compresses_or_raises(model, whole, target):
    expected = kept_sets(model, compress(model, headwise(), IDS))
    if target == "module":
        model.compile(backend="eager", fullgraph=whole)
    else:
        model.forward = torch.compile(model.forward, backend="eager", fullgraph=whole)
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(IDS, **{CACHE: DynamicCache(config=model.config)})
    if whole:
        with pytest.raises(Exception, match="kvcomp compiles only"):
            compress(model, headwise(), IDS, cache)
    else:
        assert kept_sets(model, compress(model, headwise(), IDS, cache)) == expected


def test_a_plain_static_cache_that_overflows_is_as_it_was(model):
    cache = static(model, 40)
    feed(model, cache, IDS[:, :30])
    with pytest.raises(ValueError, match="StaticCache is full"), kvcomp.attach(model):
        generate(model, cache, IDS[:, :35], count=20)
    assert_equal_logits(ask(model, cache, IDS[:, 30:40]), feed(model, None, IDS[:, :40])[:, 30:])
