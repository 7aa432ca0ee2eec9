"""The harness's own `local-completions` client, against a server with no press."""

import pytest
from lm_eval.models.openai_completions import LocalCompletionsAPI

from tests.evaluation.harness.asking import stock
from tests.evaluation.harness.test_same_as_hflm import assert_same_responses
from tests.support.serving import serving
from tests.support.tiny import tiny_tokenizer


@pytest.mark.slow
def test_the_server_gives_the_scores_of_the_harnesss_own_model(
    evaluate, model, model_folder, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    expected = evaluate(stock(model))
    with serving(model, tiny_tokenizer()) as server:
        client = LocalCompletionsAPI(
            base_url=f"{server.url}/completions",
            model="tiny",
            tokenizer=str(model_folder),
            tokenizer_backend="huggingface",
            batch_size=3,
            max_retries=1,
        )
        actual = evaluate(client)
    assert len(expected["samples"]) == 4
    assert_same_responses(actual, expected, tiny_tokenizer())
