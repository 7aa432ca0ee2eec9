"""Prompt lookup and draft models on a cache that is compressed already."""

import pytest
import torch
import transformers

import kvcomp
import presses as p
from tests.support.engine import shapes_fed
from tests.support.reference import assert_equal_logits, reference_logits
from tests.support.runs import compress, generate, headwise, kept_sets
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline

IDS = random_ids(1, 11).repeat(1, 4)
LOOKUP = {"prompt_lookup_num_tokens": 3}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def draft_for(family):
    """The model with a little noise, so that some of its guesses hold and some do not."""
    draft = tiny_model(family, tie_word_embeddings=False)
    with torch.no_grad():
        draft.lm_head.weight += 0.15 * torch.randn_like(draft.lm_head.weight)
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    return draft


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("by_draft", [False, True])
def test_guessing_ahead_equals_the_reference(family, by_draft):
    model = tiny_model(family, "sdpa", tie_word_embeddings=False)
    option = {"assistant_model": draft_for(family)} if by_draft else LOOKUP
    cache = compress(model, headwise(0.3), IDS[:, :40])
    kept, fed = kept_sets(model, cache), shapes_fed(model)
    with kvcomp.attach(model):
        output = generate(model, cache, IDS, 8, **option, **LOGITS)
    assert sum(count for _, count in fed) > 4 + 7  # some tokens were rejected
    assert cache.get_seq_length() == 44 + 7
    expected = reference_logits(model, output.sequences, [(40, kept)])[43:-1]
    assert_equal_logits(torch.cat(output.logits), expected)
    assert output.sequences[0, 44:].equal(expected.argmax(-1))


@pytest.mark.parametrize("static", [False, True])
def test_after_a_stream_and_under_the_same_press(model, static):
    stream = p.DecodingPress(p.KeyRerotationPress(p.StreamingLLMPress()), 1, 12)

    def run(press, **option):
        cache = transformers.StaticCache(model.config, 64) if static else None
        cache = compress(model, press, IDS[:, :30], cache)
        compress(model, press, IDS[:, 30:40], cache)
        with kvcomp.attach(model) if press.decodes else press(model):
            return generate(model, cache, IDS, 5, **option)

    for press in (stream, headwise()):
        assert run(press, **LOOKUP).equal(run(press))


def test_in_the_pipeline():
    pipe, asked = tiny_pipeline(), {"questions": ["ab", "abcab"], "max_new_tokens": 4}
    context = pipe.compress("abcabcabcabc", press=headwise())
    expected = pipe(context, **asked)
    assert pipe(context, **asked, **LOOKUP) == expected
    draft = draft_for("llama")
    fed = shapes_fed(draft)
    assert pipe(context, **asked, assistant_model=draft) == expected and fed


def test_what_cannot_be_exact_is_refused_by_name(model):
    def refused(model, block, cache, ids, reason, option=LOOKUP, **inputs):
        with pytest.raises(kvcomp.UnsupportedError, match=f"{next(iter(option))}.*{reason}"), block:
            generate(model, cache, ids, **option, **inputs)

    press, cache = headwise(), compress(model, headwise(), IDS[:, :40])
    refused(model, press(model), None, IDS, "compressed with the prompt")
    refused(model, p.H2OPress(0.5)(model), cache, IDS, "H2OPress evicts while decoding")
    refused(model, press(model), cache, IDS, "its own draft", {"assistant_model": model})
    mask = torch.ones_like(IDS)
    refused(model, kvcomp.attach(model), cache, IDS[:, 40:], "whole sequence", attention_mask=mask)
    assert cache.get_seq_length() == 40
    hybrid = tiny_model("qwen3_5_text")
    cache = compress(hybrid, press, IDS[:, :8])
    refused(hybrid, kvcomp.attach(hybrid), cache, IDS, "recurrent layers")


def test_guessing_is_refused_only_where_the_answer_would_be_rounded(model):
    first, second = (compress(model, p.KIVIPress(8, 8, 32), IDS[:, :40]) for _ in range(2))
    with kvcomp.attach(model):
        with pytest.raises(kvcomp.UnsupportedError, match="rounded every 32 tokens"):
            generate(model, first, IDS, 30, **LOOKUP)
        assert generate(model, first, IDS, 29, **LOOKUP).equal(generate(model, second, IDS, 29))
