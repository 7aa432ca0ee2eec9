import numpy as np
import pandas as pd
import pytest

import kvcomp


def cell(scores, press="knorm", ratio=0.5, per_context=1, **columns):
    numbers = np.arange(len(scores))
    fixed = {"model": "m", "benchmark": "b", "setting": "", "press_options": "", "task": "t"}
    return pd.DataFrame(
        fixed
        | dict.fromkeys(["budget", "byte_fraction", "bits"], np.nan)
        | {"press": press, "ratio": ratio, "score": scores}
        | {"sample_id": numbers.astype(str), "context_id": (numbers // per_context).astype(str)}
        | columns
    )


SCORES = np.random.default_rng(1).normal(0.5, 0.1, 400)


@pytest.mark.parametrize(("confidence", "z"), [(0.95, 1.960), (0.8, 1.282)])
@pytest.mark.slow
def test_with_many_contexts_an_interval_agrees_with_the_normal_one(confidence, z):
    scores = np.random.default_rng(1).normal(0.5, 0.1, 4900)
    [row] = kvcomp.summarize(cell(scores), confidence=confidence).itertuples()
    assert row.mean == pytest.approx(scores.mean())
    assert (row.high - row.low) / 2 == pytest.approx(z * scores.std() / 70, rel=0.08)
    assert row.low < row.mean < row.high


def test_contexts_are_resampled_and_not_questions():
    once = kvcomp.summarize(cell(SCORES[:40]))
    repeated = kvcomp.summarize(cell(SCORES[:40].repeat(10), per_context=10))
    assert repeated[["low", "high"]].to_numpy() == pytest.approx(once[["low", "high"]].to_numpy())
    assert repeated[["questions", "contexts"]].to_numpy().tolist() == [[400, 40]]


def test_one_context_has_no_interval():
    [row] = kvcomp.summarize(cell([0.0, 1.0], per_context=2)).itertuples()
    assert row.mean == 0.5
    assert np.isnan([row.low, row.high]).all()


def test_tasks_weigh_the_same_and_unlabelled_rows_do_not_count():
    results = cell([1, 0, 0, 0, np.nan], task=list("abbbb"))
    assert kvcomp.summarize(results)["mean"].tolist() == [0.5]
    by_task = kvcomp.summarize(results, by="task")
    assert by_task[["task", "mean", "questions"]].to_numpy().tolist() == [["a", 1, 1], ["b", 0, 3]]


def test_the_order_of_rows_changes_nothing():
    shuffled = cell(SCORES).sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(kvcomp.summarize(shuffled), kvcomp.summarize(cell(SCORES)))


def test_differences_are_paired_on_the_questions_that_both_answered():
    results = pd.concat([cell(SCORES, "none", 0.0), cell(SCORES[:50] - 0.01)])
    with pytest.warns(UserWarning, match="same questions"):
        [row] = kvcomp.compare(results).itertuples()
    assert row.difference == pytest.approx(-0.01)
    assert row.remarks == "on 50 of 400 questions"
    assert (row.press, row.press_against, row.questions) == ("knorm", "none", 50)


def test_each_setting_has_its_own_baseline():
    results = pd.concat(
        cell([score] * 3, press, ratio, setting=setting)
        for setting, baseline in (("seed=0", 1.0), ("seed=1", 0.75))
        for press, ratio, score in (("none", 0.0, baseline), ("knorm", 0.5, 0.5))
    )
    assert kvcomp.compare(results)["difference"].tolist() == [-0.5, -0.25]


def test_presses_are_compared_at_the_same_ratio():
    scores = {
        ("knorm", 0.5): 0.5,
        ("knorm", 0.9): 0.25,
        ("snapkv", 0.5): 1.0,
        ("snapkv", 0.9): 0.0,
        ("snapkv", 0.1): 1.0,
        ("fixed", np.nan): 0.75,
    }
    results = pd.concat(cell([score] * 3, *key) for key, score in scores.items())
    found = kvcomp.compare(results, against="knorm")
    assert found[["press", "ratio_against", "difference"]].to_numpy().tolist() == [
        ["snapkv", 0.5, 0.5],
        ["snapkv", 0.9, -0.25],
        ["fixed", 0.5, 0.25],
        ["fixed", 0.9, 0.5],
    ]


def test_the_interval_of_a_speed_stays_above_zero():
    found = kvcomp.summarize(cell([1] * 3, tokens_per_second=[5, 40, 90]), "tokens_per_second")
    assert 0 < found["low"][0] < 45


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"against": "snapkv"}, "no press 'snapkv'. Their presses: knorm"),
        ({"metric": "accuracy"}, "no column 'accuracy'"),
        ({"metric": "task"}, "column of numbers"),
        ({"by": "depth"}, "no column 'depth'"),
        ({"confidence": 95}, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        kvcomp.compare(cell(SCORES), **arguments)
