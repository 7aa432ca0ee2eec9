"""Short ways to put requests to a model of the harness."""

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from kvcomp.evaluation.harness.model import KVCompLM
from tests.support.tiny import tiny_tokenizer


def ours(model, **arguments):
    return KVCompLM(model, tokenizer=tiny_tokenizer(), **arguments)


def stock(model, **arguments):
    return HFLM(model, tokenizer=tiny_tokenizer(), **arguments)


def ask(lm, kind, *arguments):
    return getattr(lm, kind)([Instance(kind, {}, x, i) for i, x in enumerate(arguments)])


def scores(lm, *pairs):
    return [score for score, _ in ask(lm, "loglikelihood", *pairs)]


def responses(results, task):
    """Each request's arguments, with the model's response."""
    return [
        (arguments, response)
        for sample in results["samples"][task]
        for arguments, [response] in zip(sample["arguments"], sample["resps"], strict=True)
    ]


def within_tolerance(score, tokens):
    return pytest.approx(score, abs=1e-4 * tokens, rel=0)
