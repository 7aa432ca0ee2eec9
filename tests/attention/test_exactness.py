from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvcomp
from kvcomp.attention import reference
from kvcomp.attention.cpu import ragged as cpu_ragged
from kvcomp.attention.cpu import sdpa as cpu_sdpa
from presses import KnormPress, PerLayerCompressionPress, PyramidKVPress, SnapKVPress
from tests.support.reference import assert_equal_logits, reference_logits
from tests.support.runs import (
    MASKED_BACKENDS,
    Scripted,
    ask,
    check_against_reference,
    compress,
    feed,
    go_on,
    headwise,
    kept_sets,
)
from tests.support.tiny import random_ids, tiny_model

BUDGETS = {
    "uniform": SnapKVPress(0.5, window_size=4),
    "per layer": PerLayerCompressionPress(KnormPress(), [0.8, 0.0, 1]),
    "pyramid": PyramidKVPress(0.5, window_size=2, beta=3),
    "per head": headwise(),
}


@pytest.fixture(params=["eager", "sdpa", "sdpa as off the CPU"])
def backend(request, monkeypatch):
    if "CPU" in request.param:
        monkeypatch.setattr(cpu_ragged, "handles", lambda problem: False)
    return request.param.split()[0]


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_question_and_its_decode_steps_equal_the_reference(backend, budget):
    model, ids = tiny_model(attention=backend), random_ids(1, 60)
    kept = check_against_reference(model, BUDGETS[budget], ids, 50)
    evicted = reference_logits(model, ids, [(50, kept)]) - reference_logits(model, ids)
    assert evicted.abs().max() > 0.1, "the reference must be able to tell"


@pytest.mark.parametrize(
    "path",
    [
        "sdpa",
        "padded sdpa",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("eager", "fused sdpa")),
    ],
)
@given(data=st.data())
def test_any_keep_set_equals_the_reference(path, data):
    length, asked = data.draw(st.integers(1, 24)), data.draw(st.integers(4, 9))
    heads = st.lists(st.sets(st.integers(0, length - 1)).map(sorted), min_size=2, max_size=2)
    kept = dict(enumerate(data.draw(st.lists(heads, min_size=3, max_size=3))))
    model = tiny_model(attention=path.split()[-1])
    with ExitStack() as undo:
        for kernel in {"fused sdpa": [cpu_ragged], "padded sdpa": [cpu_ragged, cpu_sdpa]}.get(
            path, []
        ):
            undo.enter_context(mock.patch.object(kernel, "handles", lambda _: False))
        stored = check_against_reference(
            model, Scripted(kept), random_ids(1, length + asked), length
        )
    assert stored == kept


def test_ratio_zero_equals_the_stock_model(backend):
    model, ids = tiny_model(attention=backend), random_ids(1, 40)
    cache = compress(model, SnapKVPress(0.0), ids[:, :30])
    assert_equal_logits(go_on(model, cache, ids[:, 30:]), feed(model, None, ids)[:, 30:])


def test_the_prefill_itself_is_not_compressed(backend):
    model, ids = tiny_model(attention=backend), random_ids(2, 40)
    with headwise()(model):
        logits = feed(model, None, ids)
    assert_equal_logits(logits, feed(model, None, ids))


def test_five_tokens_together_or_one_by_one(backend):
    model, context, five = (
        tiny_model(attention=backend),
        random_ids(1, 30),
        random_ids(1, 5, seed=1),
    )
    caches = [compress(model, headwise(), context) for _ in range(3)]
    together = ask(model, caches[0], five)
    assert_equal_logits(
        torch.cat([ask(model, caches[1], x) for x in five.split(1, 1)], 1), together
    )
    five[0, -1] = 9
    changed = ask(model, caches[2], five)
    assert torch.equal(changed[:, :4], together[:, :4])
    assert not torch.allclose(changed[:, 4], together[:, 4])


def test_tiles_of_queries_change_nothing(backend, monkeypatch):
    monkeypatch.setattr(reference, "tile_elements", lambda _: 1)
    check_against_reference(tiny_model("mistral", backend), headwise(), random_ids(1, 90), 45)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_close_as_the_stock_model_is(backend, dtype):
    model, ids = tiny_model(attention=backend).to(dtype), random_ids(1, 60)
    cache = compress(model, headwise(), ids[:, :50])
    expected = reference_logits(model, ids, [(50, kept_sets(model, cache))])[50:]
    stock_error = (feed(model, None, ids)[0] - reference_logits(model, ids)).abs().max()
    assert (go_on(model, cache, ids[:, 50:])[0] - expected).abs().max() < 2 * stock_error


@pytest.mark.parametrize("attention", MASKED_BACKENDS)
def test_the_back_end_follows_the_model_unless_overridden(attention):
    model, sdpa = tiny_model(attention=attention), torch.nn.functional.scaled_dot_product_attention
    for backend in (None, *MASKED_BACKENDS):
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=sdpa) as spy:
            compress(model, headwise(), random_ids(1, 20), backend=backend)
        assert spy.called == ((backend or attention) == "sdpa")
        assert all(call.kwargs["attn_mask"] is None for call in spy.call_args_list)
    with (
        pytest.raises(ValueError, match="eager, sdpa, flash_attention_2"),
        kvcomp.attach(model, "x"),
    ):
        pass


def test_gradients_reach_a_question_through_the_cache():
    gradients, ids = [], random_ids(1, 26)
    for backend in MASKED_BACKENDS:
        model = tiny_model(attention=backend)
        cache = compress(model, headwise(), ids[:, :20])
        embeddings = model.get_input_embeddings()(ids[:, 20:]).detach().requires_grad_()
        with kvcomp.attach(model):
            feed.__wrapped__(model, cache, inputs_embeds=embeddings[:, :4])
            feed.__wrapped__(model, cache, inputs_embeds=embeddings[:, 4:])[0, -1, 7].backward()
        gradients.append(embeddings.grad)
    assert gradients[0][0, 0].abs().max() > 0
    assert_equal_logits(*gradients)


@pytest.mark.parametrize("threads", [2, 3])
def test_heads_split_over_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    kept = {layer: [list(range(layer, 40, 2)), list(range(9 + layer))] for layer in range(3)}
    check_against_reference(tiny_model(attention="sdpa"), Scripted(kept), random_ids(1, 46), 40)
