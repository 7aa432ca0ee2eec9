"""A sweep on the user's own model, data, metric and benchmark."""

import copy
import functools
import logging
import os
import sys
import traceback

import datasets
import pandas as pd
import peft
import pytest
import torch
import transformers

import kvcomp
from kvcomp.errors import FailedWorkError
from kvcomp.evaluation import score
from presses import KnormPress
from tests.evaluation.command import samples
from tests.support.runs import model_state
from tests.support.tiny import tiny_pipeline, tiny_tokenizer

ROWS = [
    {"context": x["context"], "question": x["question"], "answer": "a", "max_new_tokens": 5}
    for x in samples()
]
MODULE = """
import kvcomp

def length(prediction, references):
    return min(1, len(prediction) / {})

class Riddles(kvcomp.Benchmark):
    def __init__(self, count=2):
        self.count = count

    def samples(self):
        for n in range(self.count):
            yield kvcomp.Sample(str(n), "riddles", "Riddle " * 9, f"{{n}}?", "a", max_new_tokens=4)

built = Riddles(3)
"""


def length(prediction, references, longest=10):
    return len(prediction) / longest


class Riddles(kvcomp.Benchmark):
    def __init__(self, weight=0.5, **fields):
        self.weight, self.fields = weight, fields

    def samples(self, seed):
        return [kvcomp.Sample(**x) for x in samples(details={"seed": seed}, **self.fields)]

    def score(self, prediction, sample):
        return self.weight * (sample.id == "0-1")


@pytest.fixture
def sweep(command):
    """On the command's model and on `ROWS`, unless others are given."""

    def sweep(*words, **objects):
        if "model" not in objects:
            words = (*words, f"model.name={command.model}")
        if "benchmark" not in objects:
            objects.setdefault("data", pd.DataFrame(ROWS))
        return kvcomp.run_sweep("press=knorm", *words, out=command.folder / "out", **objects)

    return sweep


@pytest.fixture
def module(command, monkeypatch):
    """Writes the module `riddles` where the command runs, as if in a new process."""

    def write(longest):
        (command.folder / "riddles.py").write_text(MODULE.format(longest))
        sys.modules.pop("riddles", None)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write(10)
    yield write
    sys.modules.pop("riddles", None)


def test_a_tuned_model_answers_as_in_its_pipeline_and_is_left_as_it_was(sweep, pipe):
    pipe.model.lm_head.weight.data.neg_()
    before = model_state(pipe.model)
    results = sweep(model=pipe.model, tokenizer=pipe.tokenizer)
    assert model_state(pipe.model) == before
    expected = [
        pipe(x["context"], question="\n\n" + x["question"], press=press, max_new_tokens=5)["answer"]
        for press in (None, KnormPress(0.5))
        for x in ROWS
    ]
    assert results["prediction"].tolist() == expected


def test_a_model_is_keyed_by_its_content(sweep, pipe, compressed):
    def settings(**objects):
        return sweep("limit=1", **objects)["setting"].nunique(), len(compressed)

    def steer(module, inputs, output):
        return output + 1

    stock = transformers.pipeline(
        "text-generation", copy.deepcopy(pipe.model), tokenizer=pipe.tokenizer
    )
    assert settings(model=pipe) == settings(model=pipe) == settings(model=stock) == (1, 1)
    pipe.model.get_input_embeddings().weight.data[200, 3] += 1e-3
    assert settings(model=pipe) == (2, 2)
    with pipe.model.model.layers[1].mlp.register_forward_hook(steer):
        assert settings(model=pipe) == (3, 3)
    assert settings(model=pipe) == (3, 3)
    other = tiny_tokenizer(pipe.tokenizer.chat_template + "So")
    assert settings(model=pipe.model, tokenizer=other) == (4, 4)


def test_a_model_that_is_training_is_not_evaluated_with_dropout(sweep, pipe):
    expected = sweep("limit=1", model=pipe)["prediction"].tolist()
    for layer in pipe.model.model.layers:
        layer.mlp = torch.nn.Sequential(layer.mlp, torch.nn.Dropout(0.9))
    pipe.model.train()
    assert sweep("limit=1", model=pipe)["prediction"].tolist() == expected * 2
    assert pipe.model.training


def test_a_frame_a_dataset_and_a_file_give_the_same_rows(sweep, command):
    pd.DataFrame(ROWS).to_json("rows.jsonl", orient="records", lines=True)
    words = ["press=knorm", "benchmark=file", "benchmark.path=rows.jsonl"]
    expected = command(*words, out="file")[["question", "prediction", "score"]]
    assert sweep()[expected.columns].equals(expected)
    assert sweep(data=datasets.Dataset.from_list(ROWS))[expected.columns][-8:].values.tolist() == (
        expected.values.tolist()
    )


def test_of_edited_data_only_the_changed_row_is_answered_again(sweep, compressed):
    sweep()
    edited = pd.DataFrame(ROWS)
    edited.loc[3, "context"] = "Another context altogether."
    results = sweep(data=edited)
    assert results.groupby("setting").size().tolist() == [8, 8]
    assert len(compressed) == 3


def test_an_edited_metric_scores_the_stored_answers_again(sweep, compressed):
    metrics = {10: length, 20: functools.partial(length, longest=20), 40: lambda p, r: len(p) / 40}
    seen = set()
    for longest, metric in metrics.items():
        results = sweep(metric=metric)
        own = results[~results["cell_id"].isin(seen)]
        seen |= set(results["cell_id"])
        assert len(own) == 8
        assert own["score"].tolist() == [len(x) / longest for x in own["prediction"]]
    assert len(compressed) == 2
    assert len(sweep(metric=length)) == 24


def test_a_metric_that_failed_is_tried_again_on_the_stored_answers(sweep, compressed):
    calls = []

    def judge(prediction, references):
        calls.append(prediction)
        if 1 < len(calls) < 5:
            raise ConnectionError("the judge is away")
        return 0.5

    with pytest.raises(FailedWorkError, match="the judge is away"):
        sweep(metric=judge)
    assert sweep(metric=judge)["score"].tolist() == [0.5] * 8
    assert len(compressed) == 2 and len(calls) == (1 + 8) + (1 + 3)


def test_objects_that_change_as_they_are_used_keep_one_setting(sweep, pipe, compressed):
    scored, outputs = [], []

    class Lazy(kvcomp.Benchmark):
        rows = None

        def samples(self):
            self.rows = self.rows or [kvcomp.Sample(**x) for x in samples()]
            return self.rows

    def judge(prediction, references):
        scored.append(prediction)
        return 1

    pipe.model.lm_head.register_forward_hook(lambda _, __, output: outputs.append(output.sum()))
    objects = {"model": pipe, "benchmark": Lazy(), "metric": judge}
    for _ in range(2):
        results = sweep("shards=2", "diagnostics=true", **objects)
        assert (results["setting"].nunique(), len(results), len(compressed)) == (1, 8, 2)
    assert len(scored) == 8 + 4, "each answer once, and a trial in each job"


def test_a_metric_is_called_with_nothing_of_hydras_at_work(sweep):
    argv, words, seen = sys.argv, list(sys.argv), []

    def spy(prediction, references):
        frames = [frame for frame, _ in traceback.walk_stack(None)]
        packages = {frame.f_globals["__name__"].partition(".")[0] for frame in frames}
        seen.append((packages, sys.argv is argv and sys.argv == words))
        return 1

    sweep("limit=1", metric=spy)
    assert len(seen) == 1 + 2, "a trial, and an answer of each cell"
    for packages, has_its_argv in seen:
        assert "kvcomp" in packages and not packages & {"hydra", "hydra_plugins", "omegaconf"}
        assert has_its_argv


def test_a_metric_may_take_the_sample(sweep):
    results = sweep(metric=lambda prediction, references, sample: len(sample.question) / 100)
    assert results["score"].tolist() == [len(x) / 100 for x in results["question"]]


def test_a_benchmark_object_with_its_own_score_and_no_limit_of_its_own(sweep, compressed):
    results = sweep("seed=7", benchmark=Riddles())
    assert set(results["benchmark"]) == {"Riddles"}
    assert results["score"].tolist() == [0, 0.5, 0, 0] * 2
    assert results["details"].iloc[0] == {"seed": 7}
    assert sorted(sweep("seed=7", benchmark=Riddles(0.25))["score"])[-4:] == [0.25, 0.25, 0.5, 0.5]
    assert len(compressed) == 2
    assert len(sweep("limit=1", benchmark=Riddles())) == 16 + 2


def test_the_command_takes_both_by_import_path(command, module, compressed):
    words = ["press=none", "benchmark=riddles.Riddles", "metric=riddles.length"]
    results = command(*words)
    assert results["score"].tolist() == [len(x) / 10 for x in results["prediction"]]
    module(200)
    scores = sorted(command(*words)["score"])
    assert scores == sorted(len(x) / n for x in results["prediction"] for n in (10, 200))
    assert len(compressed) == 1
    assert len(command("press=none", "benchmark=riddles.built", out="built")) == 3
    assert len(command(*words, "+benchmark.count=4", out="four")) == 4


def test_kvcomp_score_leaves_the_scores_of_an_own_metric(sweep, command, capsys):
    sweep(metric=length)
    assert score.main([str(command.folder / "out")]) == 0
    assert "0 of 8 scores differ from those stored. 8 were left" in capsys.readouterr().out


@pytest.mark.parametrize(
    "words, objects, message",
    [
        ([], {"metric": lambda p: 1}, r"function of \(prediction, references\)"),
        ([], {"metric": lambda p, r: 1 / 0}, "fails on sample .* division by zero"),
        ([], {"metric": lambda p, r: 87.0}, "a number from 0 to 1; <lambda> gave 87.0"),
        ([], {"metric": lambda p, r: {"f1": 1}}, "a number from 0 to 1"),
        ([], {"metric": "f1"}, "benchmark.metric=f1"),
        (["metric=f1"], {}, "write benchmark.metric=f1"),
        (["metric=nowhere.f1"], {}, "The metric nowhere.f1 cannot be imported"),
        (["benchmark.metric=contains"], {"metric": length}, "given as an object"),
        ([], {"metric": length, "data": pd.DataFrame(ROWS).drop(columns="answer")}, "nothing to"),
        ([], {"data": ROWS}, r"give pandas.DataFrame\(rows\)"),
        ([], {"data": pd.DataFrame([ROWS[0], ROWS[1] | {"max_new_tokens": -1}])}, "row"),
        ([], {"benchmark": Riddles}, r"Build one: Riddles\(...\)"),
        ([], {"benchmark": Riddles(question=None)}, "Sample '0-0' of Riddles: `question` must be"),
        ([], {"benchmark": Riddles(id="same")}, "4 questions the id 'same'"),
        (["benchmark=needle"], {"benchmark": Riddles()}, "given as an object"),
        (["benchmark=needle"], {}, "data="),
        ([], {"model": "gpt2"}, "model.name="),
        ([], {"tokenizer": "gpt2"}, "belongs to a loaded model"),
        (["--cfg", "job"], {}, "run no sweep"),
        (["hydra/launcher=joblib"], {}, "lives in this process"),
    ],
)
def test_bad_input_is_refused_before_the_first_answer(sweep, compressed, words, objects, message):
    with pytest.raises((TypeError, ValueError, FailedWorkError), match=message):
        sweep(*words, **objects)
    assert not compressed


def test_what_a_loaded_model_would_not_honour_is_refused(sweep, pipe):
    with pytest.raises(ValueError, match=r"model\.dtype=bfloat16 says how to load a model"):
        sweep("model.dtype=bfloat16", model=pipe)
    with pytest.raises(ValueError, match="was made with answer_prefix"):
        sweep(model=tiny_pipeline(pipe.model, answer_prefix="So"))
    with pytest.raises(ValueError, match="give its tokenizer as tokenizer="):
        sweep(model=pipe.model)
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(kvcomp.UnsupportedError, match="PrefixTuningConfig"):
        sweep(model=peft.get_peft_model(pipe.model, config), tokenizer=pipe.tokenizer)


def test_hydras_options_for_a_job_in_this_process_go_with_objects(sweep):
    def reads(prediction, references):
        return float(os.getenv("MINE") == "set")

    level = logging.root.level
    results = sweep("limit=1", "+hydra.job.env_set.MINE=set", "hydra.verbose=true", metric=reads)
    assert results["score"].tolist() == [1, 1]
    assert logging.root.level == level
