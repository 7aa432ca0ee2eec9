import pytest
import torch
from transformers import DynamicCache

import kvcomp
from presses import KnormPress, SnapKVPress
from tests.support.reference import assert_equal_logits, reference_greedy, reference_logits
from tests.support.runs import (
    CACHE,
    MASKED_BACKENDS,
    ask,
    compress,
    generate,
    headwise,
    kept_sets,
    left_pad,
)
from tests.support.tiny import random_ids, tiny_model

IDS = random_ids(1, 36)
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(params=MASKED_BACKENDS)
def model(request):
    return tiny_model(attention=request.param)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 3}, {"cache_implementation": "static"}],
)
def test_the_cache_that_generate_makes_is_compressed(model, options):
    with headwise(0.5)(model):
        output = generate(model, None, IDS, **options, **DETAILS)
    for row, sequence in enumerate(output.sequences):
        kept = kept_sets(model, output[CACHE], row, before=36)
        assert sum(map(len, kept[0])) == 36
        expected = reference_logits(model, sequence, [(36, kept)])[35:-1]
        assert_equal_logits(torch.stack(output.logits)[:, row], expected)


@pytest.mark.parametrize("length", [36, 30])
def test_beam_scores_equal_the_reference(model, length):
    compressed = compress(model, headwise(), IDS[:, :length])
    evictions = [(length, kept_sets(model, compressed))]
    with headwise()(model):
        output = generate(
            model, None if length == 36 else compressed, IDS, 5, num_beams=3,
            num_return_sequences=3, length_penalty=0.0, output_scores=True, **DETAILS,
        )  # fmt: skip
    assert len({x.stacks for x in output[CACHE].layers[0].state.rows}) == 1, (
        "the beams share one copy"
    )
    for sequence, score in zip(output.sequences, output.sequences_scores, strict=True):
        chances = reference_logits(model, sequence, evictions)[35:-1].log_softmax(-1)
        assert_equal_logits(score, chances.gather(1, sequence[36:, None]).sum())


def test_a_streamer_gets_the_tokens(model):
    class Collect(list):
        put = list.append

        def end(self):
            pass

    streamer = Collect()
    with headwise()(model):
        output = generate(model, None, IDS, streamer=streamer)
    assert torch.cat(streamer[1:]).tolist() == output[0, 36:].tolist()


@pytest.mark.parametrize("only_new", [False, True])
def test_a_second_and_a_third_call_feed_only_new_tokens(model, only_new):
    cache, ids, fed = DynamicCache(), IDS[:, :0], []
    model.model.embed_tokens.register_forward_hook(lambda _, x, __: fed.append(x[0].shape[1]))
    for turn, length in enumerate([30, 6, 2]):
        ids, seen = torch.cat([ids, random_ids(1, length, seed=turn)], 1), cache.get_seq_length()
        inputs = (
            {"ids": ids[:, seen:], "attention_mask": torch.ones_like(ids)}
            if only_new
            else {"ids": ids}
        )
        fed.clear()
        with headwise()(model):
            output = generate(model, cache, **inputs)[:, -4:]
        assert fed == [length + (turn > 0), 1, 1, 1]
        evictions = [(30, kept_sets(model, cache, before=30))]
        assert output[0].tolist() == reference_greedy(model, ids, evictions, 4)
        ids = torch.cat([ids, output], 1)


@pytest.mark.parametrize(
    "ids, message",
    [
        (IDS[:, :30], "adds none"),
        (IDS[:, 30:], "adds none"),
        (random_ids(1, 40, seed=5), "does not begin"),
    ],
)
def test_a_prompt_is_never_fed_twice_or_skipped(model, ids, message):
    cache = compress(model, headwise(), IDS[:, :30])
    with pytest.raises(ValueError, match=message), kvcomp.attach(model):
        generate(model, cache, ids)
    assert cache.get_seq_length() == 30


def test_generate_bound_before_the_block_cannot_feed_twice_either(model):
    cache, stock = compress(model, headwise(), IDS), model.generate
    with pytest.raises(ValueError, match="go back to 0"), kvcomp.attach(model):
        stock(IDS, **{CACHE: cache}, max_new_tokens=2)


@pytest.mark.parametrize("option", [{"prefill_chunk_size": 8}, {"prompt_lookup_num_tokens": 3}])
def test_modes_that_would_compress_the_wrong_tokens_are_refused(model, option):
    with pytest.raises(kvcomp.UnsupportedError, match=next(iter(option))), headwise()(model):
        generate(model, None, IDS, **option)


@pytest.mark.parametrize(
    "press", [headwise(), SnapKVPress(0.5, window_size=8), KnormPress(budget=16)]
)
def test_rows_of_20_and_200_tokens_equal_their_solo_runs(model, press):
    contexts = [random_ids(20), random_ids(200, seed=1)]
    questions = [random_ids(7, seed=2), random_ids(2, seed=3)]
    ids, mask = left_pad(contexts)
    cache = compress(model, press, ids, attention_mask=mask)
    ids, mask = (torch.cat(pair, 1) for pair in zip((ids, mask), left_pad(questions), strict=True))
    with kvcomp.attach(model):
        output = generate(model, cache, ids, attention_mask=mask, **DETAILS)
    for row, (context, question) in enumerate(zip(contexts, questions, strict=True)):
        kept = kept_sets(model, compress(model, press, context[None]))
        assert kept_sets(model, cache, row, before=len(context)) == kept
        whole = torch.cat([context, question, output.sequences[row, -4:-1]])
        expected = reference_logits(model, whole, [(len(context), kept)])[-4:]
        assert_equal_logits(torch.stack(output.logits)[:, row], expected)


def test_padding_in_the_middle_or_on_the_right_of_a_context(model):
    mask = torch.ones(2, 36, dtype=torch.long)
    mask[0, 5:15] = mask[1, 30:] = 0
    question = random_ids(1, 4, seed=1)
    cache = compress(model, headwise(), IDS.expand(2, -1), attention_mask=mask)
    logits = ask(model, cache, question.expand(2, -1))
    for row in range(2):
        alone = compress(model, headwise(), IDS[:, mask[row] == 1])
        assert_equal_logits(logits[row], ask(model, alone, question)[0])


def test_a_row_that_finished_early_goes_on_as_if_alone(model):
    ids, follow_up = random_ids(2, 20), random_ids(2, 3, seed=1)
    with headwise()(model):
        end = generate(model, None, ids, 6)[0, 21].item()
        cache = DynamicCache()
        first = generate(model, cache, ids, 6, eos_token_id=end)
        assert first[0, 22:].tolist() == [0] * 4
        whole = torch.cat([first, follow_up], 1)
        second = generate(model, cache, whole, attention_mask=(whole != 0).long(), **DETAILS)
    sequence = second.sequences[0][second.sequences[0] != 0]
    expected = reference_logits(model, sequence, [(20, kept_sets(model, cache, before=20))])
    assert_equal_logits(torch.stack(second.logits)[:, 0], expected[-5:-1])
