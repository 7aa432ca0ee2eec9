"""Intervals hold as often as they say, from 2 contexts up, and are no wider than that needs."""

import math

import numpy as np
import pandas as pd
import pytest

import kvcomp
from experiments.interval_coverage import SCENARIOS, coverage, estimates
from tests.evaluation.results.test_statistics import cell

TRIALS = 150
LEAST = 0.95 - 2 * math.sqrt(0.95 * 0.05 / TRIALS)


@pytest.mark.parametrize(
    "name",  # every third is of another kind: right or wrong, KL, and a difference
    [pytest.param(x, marks=[pytest.mark.slow] * bool(i % 3)) for i, x in enumerate(SCENARIOS)],
)
def test_coverage(name):
    assert min(coverage(SCENARIOS[name], contexts, TRIALS) for contexts in (2, 4, 15)) >= LEAST


@pytest.mark.parametrize("contexts", [2, 15])
@pytest.mark.slow
def test_coverage_of_perplexities_of_unequal_texts(contexts):
    random, count = np.random.default_rng(0), TRIALS * contexts
    tokens, loss = random.integers(10, 1000, count), random.gamma(25, 0.1, count)
    texts = {"setting": np.arange(count) // contexts, "scored_tokens": tokens}
    losses = {"none": loss, "knorm": loss + random.exponential(0.2, count)}
    results = pd.concat(
        cell(x, press, **texts, log_likelihood=-x * tokens, perplexity=np.exp(x))
        for press, x in losses.items()
    )
    for found, truth in [
        (kvcomp.summarize(results, "perplexity")[:TRIALS], math.exp(2.5)),
        (kvcomp.compare(results, "perplexity"), math.exp(2.7) - math.exp(2.5)),
    ]:
        assert ((found["low"] <= truth) & (truth <= found["high"])).mean() >= LEAST


def test_a_real_difference_is_found():
    [scenario] = (x for x in SCENARIOS.values() if x.truth == -0.15)
    assert (estimates(scenario, 100, 50)["high"] < 0).mean() > 0.8


@pytest.mark.parametrize(
    ("right", "count", "expected"),
    [(2, 2, [0.158, 1]), (10, 10, [0.692, 1]), (0, 20, [0, 0.168]), (18, 24, [0.533, 0.902])],
)
def test_right_or_wrong_scores_get_the_clopper_pearson_interval(right, count, expected):
    [row] = kvcomp.summarize(cell([1.0] * right + [0.0] * (count - right))).itertuples()
    assert [row.low, row.high] == pytest.approx(expected, abs=0.01)


def test_contexts_that_score_alike_are_no_certainty():
    [row] = kvcomp.summarize(cell([0.0, 1, 1, 1] * 3, per_context=4)).itertuples()
    assert row.low < 0.3 and row.high > 0.9


def test_tasks_of_one_context_each_have_a_wide_interval():
    [row] = kvcomp.summarize(cell([1.0, 0] * 5, task=list("abcdefghij"))).itertuples()
    assert [row.low, row.high] == pytest.approx([0.187, 0.813], abs=0.01)


def test_what_tasks_differ_by_is_no_uncertainty():
    scores = np.random.default_rng(0).normal(np.repeat([0.2, 0.8], 200), 0.01)
    [row] = kvcomp.summarize(cell(scores, task=["a"] * 200 + ["b"] * 200)).itertuples()
    assert row.high - row.low < 0.005


@pytest.mark.parametrize("metric", ["score", "kl_divergence"])
@pytest.mark.parametrize(("contexts", "differs"), [(2, False), (5, False), (6, True)])
def test_a_difference_needs_as_many_contexts_as_the_sign_test(metric, contexts, differs):
    gap = 1.0 if metric == "score" else 0.5 + np.arange(contexts) / 1000
    values = {"none": np.zeros(contexts), "knorm": np.zeros(contexts) + gap}
    results = pd.concat(cell(x, press, **{metric: x}) for press, x in values.items())
    assert (kvcomp.compare(results, metric)["low"][0] > 0) == differs


def test_equal_values_of_an_unbounded_metric_have_no_interval():
    found = kvcomp.summarize(cell([1.0] * 9, own=7.0), "own")
    assert found["mean"][0] == 7 and found[["low", "high"]].isna().all(axis=None)
