"""A selector under `with press(model)` and `attach`, against the stock model under masks."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache, StaticCache

import kvcomp
from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter import call
from presses import ComposedPress, DecodingPress, KeyDiffPress, PrefillDecodingPress
from tests.support.reference import assert_equal_logits
from tests.support.runs import CACHE, ask, compress, feed, generate, go_on, headwise, left_pad
from tests.support.selecting import MeanPages, selected_logits
from tests.support.tiny import random_ids, tiny_model

IDS, LENGTH = random_ids(1, 44), 30
PRESS = MeanPages(budget=8)


def expected(model, ids=IDS[0], length=LENGTH, press=PRESS, **options):
    return selected_logits(model, ids, length, press.formula, **options)[length:]


def held(cache):
    rows = [layer.row(0) for layer in cache.layers]
    return [replace(x, bias=torch.zeros_like(x.positions)) for x in rows]


@pytest.mark.parametrize(
    ("press", "is_static"),
    [(PRESS, False), (MeanPages(0.6, by_group=True, dense_layers=1), True)],
)
def test_every_call_after_the_prefill_selects(model, press, is_static):
    cache = StaticCache(config=model.config, max_cache_len=50) if is_static else None
    own = copy.copy(press)
    cache = compress(model, own, IDS[:, :LENGTH], cache)
    own.by_group = not own.by_group  # the cache has the press as it was
    assert_equal_logits(go_on(model, cache, IDS[:, LENGTH:])[0], expected(model, press=press))


def test_it_selects_among_what_another_press_kept(model):
    cache = compress(model, ComposedPress([headwise(0.3), PRESS]), IDS[:, :LENGTH])
    wanted = expected(model, stored=held(cache))
    assert_equal_logits(go_on(model, cache, IDS[:, LENGTH:])[0], wanted)


def test_a_dense_question_between_steps_leaves_no_page_out_of_the_index(model):
    def formula(layer, head, queries, keys):
        return None if 31 < len(keys) <= 41 else PRESS.formula(layer, head, queries, keys)

    cache = compress(model, replace(PRESS, dense_question=True), IDS[:, :LENGTH])
    found = [ask(model, cache, x)[0] for x in IDS[:, LENGTH:].split([1, 10, 1, 1, 1], dim=1)]
    assert_equal_logits(torch.cat(found), selected_logits(model, IDS[0], LENGTH, formula)[LENGTH:])


def test_padding_on_the_left_and_in_the_middle_and_rows_that_change_places(model):
    rows, lengths = [IDS[0], random_ids(33, seed=1)], [LENGTH, 23]
    ids, mask = left_pad([row[:length] for row, length in zip(rows, lengths, strict=True)])
    cache = compress(model, PRESS, ids, attention_mask=mask)
    ids, new = left_pad([row[length:-3] for row, length in zip(rows, lengths, strict=True)])
    mask = torch.cat([mask, new], dim=1)
    first = ask(model, cache, ids, attention_mask=mask)
    cache.reorder_cache(order := torch.tensor([1, 1, 0]))
    last = torch.stack([row[-3:] for row in rows])[order]
    later = torch.cat([ask(model, cache, x) for x in last.split(1, dim=1)], dim=1)
    for found, row in zip(later, order, strict=True):
        found = torch.cat([first[row, new[row] == 1], found])
        assert_equal_logits(found, expected(model, rows[row], lengths[row]))


def test_a_cropped_cache_and_a_copy_go_their_own_ways(model):
    cache = compress(model, PRESS, IDS[:, :LENGTH])
    ask(model, cache, IDS[:, LENGTH:33])
    twin = copy.deepcopy(cache)
    ask(model, cache, random_ids(1, 9, seed=1))
    cache.crop(-9)
    wanted = expected(model)[3:]
    for own in (twin, cache):
        assert_equal_logits(go_on(model, own, IDS[:, 33:])[0], wanted)


@pytest.mark.slow
def test_beams_have_the_scores_of_their_own_tokens(model):
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    options |= {"return_dict_in_generate": True, "output_scores": True, "suppress_tokens": [0]}
    with PRESS(model):
        output = generate(model, DynamicCache(), IDS[:, :LENGTH], 12, **options)
    for ids, score in zip(output.sequences, output.sequences_scores, strict=True):
        logits = selected_logits(model, ids, LENGTH, PRESS.formula)[LENGTH - 1 : -1]
        wanted = -F.cross_entropy(logits, ids[LENGTH:], reduction="sum")
        assert score == pytest.approx(wanted.item(), abs=1e-4)


def test_the_index_is_made_again_when_a_decoding_press_evicts(model):
    evicting = DecodingPress(KeyDiffPress(), compression_interval=2, target_size=20)
    press = PrefillDecodingPress(PRESS, evicting)
    cache = compress(model, press, IDS[:, :27])
    for ids in IDS[:, 27:LENGTH].split([2, 1], dim=1):
        compress(model, press, ids, cache)
    assert len(kvcomp.kept_positions(cache, 0)[0][0]) == 20
    wanted = expected(model, stored=held(cache))
    assert_equal_logits(go_on(model, cache, IDS[:, LENGTH:])[0], wanted)


@pytest.mark.slow
def test_guessed_tokens_change_no_answer_or_are_refused(model):
    ids = IDS[:, :12].repeat(1, 3)
    cache = compress(model, PRESS, ids[:, :LENGTH])
    with kvcomp.attach(model):
        wanted = generate(model, copy.deepcopy(cache), ids, 16)
        assert generate(model, cache, ids, 16, prompt_lookup_num_tokens=5).equal(wanted)
    cache = compress(model, replace(PRESS, dense_question=True), ids[:, :LENGTH])
    with pytest.raises(UnsupportedError, match="dense_question"), kvcomp.attach(model):
        generate(model, cache, ids, prompt_lookup_num_tokens=5)


@pytest.mark.slow
def test_a_compiled_step_selects_and_a_captured_one_is_refused(monkeypatch):
    model = tiny_model(attention="sdpa", num_hidden_layers=1)
    torch.compiler.reset()
    cache = compress(model, PRESS, IDS[:, :42], StaticCache(config=model.config, max_cache_len=50))
    with kvcomp.attach(model):
        found = feed(torch.compile(model, backend="eager"), cache, IDS[:, 42:43])
    assert_equal_logits(found[0], expected(model, length=42)[:1])
    monkeypatch.setattr(call, "_is_capturing", lambda: True)
    with pytest.raises(UnsupportedError, match="cannot capture"):
        ask(model, cache, IDS[:, 43:])


@pytest.mark.slow
def test_gradients_pass_through_what_was_read(model, monkeypatch):
    monkeypatch.setattr("tests.support.selecting.eager_twin", lambda own: own)
    model.set_attn_implementation("eager")
    weight, cache = model.model.layers[0].self_attn.k_proj.weight, DynamicCache()
    with PRESS(model):
        model(IDS[:, :LENGTH], **{CACHE: cache})
        pieces = [model(x, **{CACHE: cache}).logits[0] for x in IDS[:, LENGTH:].split(7, dim=1)]
    formula = torch.no_grad()(PRESS.formula)
    wanted = selected_logits.__wrapped__(model, IDS[0], LENGTH, formula)[LENGTH:]
    found, wanted = (
        torch.autograd.grad(F.cross_entropy(x, IDS[0, LENGTH:]), weight)[0]
        for x in (torch.cat(pieces), wanted)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_logits_that_a_selector_gives_refuse_a_gradient(model):
    class OwnLogits(kvcomp.SelectorPress):
        def select(self, step):
            chosen = step.top(logits := step.logits())
            return replace(chosen, logits=logits.gather(4, chosen.pages.clamp(min=0)))

    cache = compress(model, OwnLogits(budget=8), IDS[:, :LENGTH])
    with kvcomp.attach(model), pytest.raises(UnsupportedError, match="no gradient"):
        model(IDS[:, LENGTH:], **{CACHE: cache}).logits.sum().backward()


def test_a_fault_is_raised_and_the_call_is_undone(model):
    class FailsLate(MeanPages):
        def select(self, step):
            pages = super().select(step).pages
            return kvcomp.Selection(pages.where(step.seen[:, :, None, :, None] < 45, 99))

    cache = compress(model, FailsLate(budget=8), IDS[:, :LENGTH])
    with pytest.raises(ValueError, match=r"FailsLate.select, in layer 0, chose an index out of"):
        ask(model, cache, random_ids(1, 15, seed=1))
    assert_equal_logits(ask(model, cache, IDS[:, LENGTH:])[0], expected(model))


def test_the_bytes_include_the_index_and_the_lanes(model):
    caches = [compress(model, x, IDS[:, :LENGTH]) for x in (KeyDiffPress(0.0), PRESS)]
    index = 3 * 2 * (LENGTH // 4) * 16 * 4  # layers, heads, pages, channels and bytes
    plain, indexed = map(kvcomp.cache_bytes, caches)
    assert indexed - plain == index
    for cache in caches:
        ask(model, cache, IDS[:, LENGTH:])
    plain, indexed = map(kvcomp.cache_bytes, caches)
    assert indexed - plain > 2 * index


def test_draws_follow_the_seed_only_in_sampling(model):
    draws = []

    @dataclass
    class Draws(kvcomp.SelectorPress):
        def select(self, step):
            draws.append(step.random()[:, 0, 0, 0, 0].tolist())
            return step.where(step.visible)

    def run(seed, **options):
        torch.manual_seed(seed)
        with Draws(budget=8)(model):
            return generate(model, DynamicCache(), ids, 2, **options), draws[-1]

    ids = IDS[:, :8].repeat(2, 1)
    assert run(0)[1] == run(1)[1]
    (output, first), (_, again), (_, other) = (run(x, do_sample=True) for x in (0, 0, 1))
    assert first == again and len({*first, *other}) == 4
    torch.manual_seed(0)
    assert output.equal(generate(model, DynamicCache(), ids, 2, do_sample=True))


def test_a_selector_that_would_have_no_part_is_refused(model):
    context, question = IDS[:, :LENGTH], IDS[:, LENGTH:]
    with pytest.raises(ValueError, match="uncompressed model's"):
        compress(model, PRESS, context, labels=context)
    cache = compress(model, replace(PRESS, dense_question=True), context)
    with pytest.raises(ValueError, match="the same at any budget"):
        ask(model, cache, question, labels=question)
    with pytest.raises(ValueError, match="with other settings"):
        compress(model, PRESS, question, cache)
    with pytest.raises(ValueError, match="MeanPages would not run"):
        compress(model, PrefillDecodingPress(PRESS, DecodingPress(KeyDiffPress())), question, cache)
    with pytest.raises(UnsupportedError, match="has a window"), PRESS(tiny_model("mistral")):
        pass
