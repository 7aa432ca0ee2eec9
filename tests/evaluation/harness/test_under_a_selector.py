"""Responses under a selector, against the stock model with a mask for each query."""

import pytest
import torch

import kvcomp
from tests.evaluation.harness.asking import ask, ours, scores, within_tolerance
from tests.evaluation.harness.texts import PROMPT, STORY
from tests.support.selecting import MeanPages, selected_logits
from tests.support.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


@pytest.mark.slow
@pytest.mark.parametrize("pattern, length", [(None, len(PROMPT) - 1), ("\nQ", len(STORY))])
def test_choices_and_answers_equal_the_reference(model, pattern, length):
    press = MeanPages(budget=12, by_group=True)
    lm = ours(model, press=press, question_pattern=pattern)

    def logits(ids):
        return selected_logits(model, torch.tensor(ids), length, press.formula)

    ids = TOKENIZER.encode(PROMPT + " pier")
    expected = logits(ids[:-1]).log_softmax(-1)[range(-5, 0), ids[-5:]].sum().item()
    assert scores(lm, (PROMPT, " pier")) == [within_tolerance(expected, 5)]
    ids = TOKENIZER.encode(PROMPT)
    for _ in range(2):
        ids.append(int(logits(ids)[-1].argmax()))
    assert ask(lm, "generate_until", (PROMPT, {"max_gen_toks": 2})) == [TOKENIZER.decode(ids[-2:])]
    measured = lm.get_model_info()["kvcomp"]["measured"]["loglikelihood"]
    assert measured["read_fraction"] == pytest.approx(12 / len(PROMPT) + 1 / 8, abs=0.02)


@pytest.mark.parametrize(
    "press", [MeanPages(budget=1000), MeanPages(budget=12, dense_question=True)], ids=repr
)
def test_the_dense_models_scores_are_refused(model, press):
    lm = ours(model, press=press)
    with pytest.raises(kvcomp.UnsupportedError, match=r"changed nothing .* A selector needs"):
        scores(lm, (PROMPT, "A"))
    with pytest.raises(kvcomp.UnsupportedError, match="A perplexity task's text is all prefill"):
        ask(lm, "loglikelihood_rolling", (STORY,))
