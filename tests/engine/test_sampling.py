"""Choosing tokens and ending answers, against the stock `generate` and against counting."""

import pytest
import torch
from transformers import EosTokenCriteria, LogitsProcessorList, StoppingCriteriaList

from kvcomp import UnsupportedError
from kvcomp.engine.request import Request
from tests.support.engine import Bench
from tests.support.reference import assert_equal_logits, reference_logits


@pytest.fixture
def bench(model):
    return Bench(model)


def ends_in_an_odd_token(ids, scores, **_):
    return ids[:, -1] % 2 == 1


def favours_the_token_before_last(ids, scores):
    return scores.scatter_add(1, ids[:, -2:-1], torch.full((len(ids), 1), 3.0))


OPTIONS = [
    {},
    {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
    {"min_new_tokens": 4, "eos_token_id": list(range(0, 260, 2))},
    {"suppress_tokens": list(range(3, 100)), "forced_eos_token_id": 2},
    {"logits_processor": LogitsProcessorList([favours_the_token_before_last])},
    {"stopping_criteria": StoppingCriteriaList([ends_in_an_odd_token])},
    {"stopping_criteria": StoppingCriteriaList([EosTokenCriteria(list(range(0, 260, 3)))])},
    {"stop_strings": list("abcdefghijklmnopqrstuvwxyz")},
    {"do_sample": True, "top_k": 1},
]


def test_rows_with_different_options_each_equal_the_stock_generate(bench, model):
    requests = [
        Request(plan, bench.question("?" * size), decoding, seed=size, tag=options)
        for options, decoding in ((x, bench.decoding(12, **x)) for x in OPTIONS)
        for size in (1, 4)
        for plan in bench.plans("Text " * size, [None])
    ]
    answers = bench.run(requests, max_rows=7)
    for request, answer in zip(requests, answers, strict=True):
        ids = (request.context.prompt.tokens + request.question).ids[None]
        stock = model.generate(ids, max_new_tokens=12, tokenizer=bench.tokenizer, **request.tag)
        stock = stock[0, ids.shape[1] :].tolist()
        ended = stock[-1] in request.decoding.end_tokens
        assert answer.ids == stock[: len(stock) - ended], request.tag
        assert (answer.stop_reason == "end_token") == ended
    reasons = {"end_token", "max_new_tokens", "stop_string", "stopping_criteria"}
    assert {answer.stop_reason for answer in answers} == reasons


def test_sampled_tokens_follow_the_models_distribution(bench, model):
    [context], question, count = bench.compress("Text", [None]), bench.question("?"), 600
    decoding = bench.decoding(1, do_sample=True, temperature=0.5, top_k=4, eos_token_id=999)
    state = torch.get_rng_state()
    answers = bench.run(Request(context, question, decoding, seed=seed) for seed in range(count))
    assert torch.equal(torch.get_rng_state(), state)

    with torch.no_grad():
        top = model((context.prompt.tokens + question).ids[None]).logits[0, -1].topk(4)
    expected = torch.zeros(260).scatter(0, top.indices, (top.values / 0.5).softmax(0))
    found = torch.tensor([answer.ids[0] for answer in answers]).bincount(minlength=260) / count
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_what_cannot_be_sampled_is_refused(bench, model):
    [context], question = bench.compress("Text", [None]), bench.question("?")
    with pytest.raises(UnsupportedError, match="beam search"):
        bench.decoding(3, num_beams=2)
    decoding = bench.decoding(3, do_sample=True)
    with pytest.raises(ValueError, match="needs a seed"):
        bench.run([Request(context, question, decoding)])
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        bench.run([Request(context, question, decoding, seed=0)])


def test_written_given_and_read_tokens_have_the_models_likeliest_beside_them(model):
    bench, text = Bench(model, backend="sdpa"), "A fox jumps."
    [plan] = bench.plans(text, [None], scores_tokens=True, chunk_size=7, top_tokens=2)
    question, decoding = bench.question("Who?"), bench.decoding(6, do_sample=True, temperature=2.0)
    [plain] = bench.run([Request(plan, question, decoding, seed=1)])
    ended = bench.decoding(6, do_sample=True, temperature=2.0, eos_token_id=plain.ids[4])
    unasked, written, bare, given = bench.run(
        [
            Request(plan, question, decoding, seed=2),
            Request(plan, question, ended, seed=1, top_tokens=3),
            Request(plan, question, decoding, seed=1, top_tokens=0),
            Request(plan, question, continuation=plain.ids, top_tokens=1),
        ]
    )
    assert unasked.likelihood is None and bare.ids == plain.ids
    assert [*written.ids, written.end_token] == plain.ids[:5]
    ids = torch.cat([plan.prompt.tokens.ids, question.ids, torch.tensor(plain.ids)])
    expected, start = reference_logits(model, ids).log_softmax(-1), len(ids) - len(plain.ids)
    for likelihood, first, count, most in [
        (plain.context.likelihood, 1, plan.length - 1, 2),
        (written.likelihood, start, 5, 3),
        (bare.likelihood, start, 6, 0),
        (given.likelihood, start, 6, 1),
    ]:
        own = expected[first - 1 :][:count]
        chosen = own.gather(1, ids[first:][:count, None])[:, 0]
        assert_equal_logits(torch.tensor(likelihood.log_probabilities), chosen)
        top = torch.tensor(likelihood.top).view(count, most, 2)
        assert top[..., 0].tolist() == own.topk(most).indices.tolist()
        assert_equal_logits(top[..., 1], own.topk(most).values)
