import json
import logging
import re
import subprocess
import sys

import pytest

import kvcomp
from kvcomp.evaluation import cli
from kvcomp.evaluation.benchmarks.registry import score_row
from kvcomp.evaluation.score import main

TREC = [
    {"pred": "Date\nFood", "answers": ["Date"], "all_classes": ["Date", "Food"]},
    {"pred": "Date or Food", "answers": ["Food"], "all_classes": ["Date", "Food"]},
    {"pred": None, "answers": ["Food"], "all_classes": ["Date", "Food"]},
]

SLOW_TO_SCORE = ("longbench", "longbench_e", "infinitebench", "math500")


@pytest.fixture
def score(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert status == (2 if printed.err.startswith("kvcomp-score: ") else 0)
        return printed.err if status else printed.out

    return run


@pytest.fixture
def write(tmp_path):
    def write(rows, name="predictions.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


def without_torch(*arguments):
    code = (
        "import sys; from kvcomp.evaluation.score import main; status = main(); "
        "heavy = {'torch', 'transformers', 'datasets', 'nltk'} & sys.modules.keys(); "
        "sys.exit(status or bool(heavy))"
    )
    return subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)


@pytest.mark.parametrize(
    "benchmark",
    [
        *("longbench_v2", "ruler"),
        *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW_TO_SCORE),
    ],
)
def test_published_scores_are_reproduced(shared, score, benchmark):
    published = json.loads((shared / "data/expected.json").read_text())
    listed_as = "math" if benchmark == "math500" else benchmark
    entries = [entry for entry in published if entry["benchmark"] == listed_as]
    assert entries
    for entry in entries:
        options = {"--task": entry.get("task"), "--metric": entry.get("similarity")}
        given = [x for pair in options.items() if pair[1] for x in pair]
        printed = score(shared / "data" / entry["file"], "--benchmark", benchmark, *given)
        assert f"({entry['rows']} rows)" in printed
        found = float(printed.splitlines()[-1])
        if "correct" in entry:
            assert found == round(100 * entry["correct"] / entry["rows"], 2)
        elif benchmark == "longbench_e":
            buckets = re.findall(r"bucket (\S+): (\S+)", printed)
            assert {name: float(value) for name, value in buckets} == entry["score"], entry["file"]
        else:
            assert found == entry["score"], entry["file"]


@pytest.mark.parametrize(
    ("file", "benchmark", "verdict"),
    [
        ("longbench_v2/llama31_8b", "longbench_v2", "judge"),
        ("math/qwen25_math", "math500", "correct"),
    ],
)
def test_published_verdicts_agree_row_by_row(shared, file, benchmark, verdict):
    lines = (shared / f"data/predictions/{file}.jsonl").read_bytes().splitlines()
    for row in map(json.loads, lines):
        assert score_row(benchmark, benchmark, row["response"], [row["answer"]], {}) == row[verdict]


def test_the_score_is_the_last_line_and_torch_is_not_loaded(write):
    printed = without_torch(write(TREC), "--benchmark", "longbench", "--task", "trec")
    assert printed.splitlines()[-1] == "50.00"


def test_the_task_can_come_from_the_rows_or_the_name(write, score):
    assert score(write(TREC, "trec.jsonl"), "--benchmark", "longbench").endswith("\n50.00\n")
    rows = [{"task": "vt", "pred": "a", "outputs": ["a"]}] * 3
    path = write([*rows, {"task": "cwe", "pred": "a", "outputs": ["b"]}])
    assert score(path, "--benchmark", "ruler").endswith("\n50.00\n")  # tasks weigh the same
    assert score(path, "--benchmark", "ruler", "--task", "cwe").endswith("\n0.00\n")


def test_loogle_has_a_row_per_document_and_counts_masks(write, score):
    row = {"llm_output": ["{'a': 'x'}", "?"], "output": [{"a": "x"}, dict.fromkeys("abc", "x")]}
    printed = score(write([row], "shortdep_cloze.jsonl"), "--benchmark", "loogle")
    assert printed.endswith("\n25.00\n")


def test_scbench_is_reported_by_turn(write, score):
    code = "def f(x): return x + 1"
    repoqa = {"task": "scbench_repoqa", "lang": "python", "repo": "r", "func_name": "f"}
    rows = [
        {"turn_idx": 0, "prediction": code, "ground_truth": code, **repoqa},
        {"turn_idx": 1, "prediction": "a", "ground_truth": "b", "task": "scbench_kv"},
    ]
    printed = score(write(rows), "--benchmark", "scbench", "--task", "scbench_repoqa_and_kv")
    assert "turn 1: 100.00" in printed and "subtask kv: 0.00" in printed


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (TREC, "", "needs --benchmark: one of aime25"),
        (TREC, "--benchmark math", "Did you mean 'math500'"),
        (TREC, "--benchmark longbnch", "Did you mean 'longbench'"),
        (TREC, "--benchmark longbench", "Give --task: narrativeqa"),
        (TREC, "--benchmark longbench --task trek", "Did you mean 'trec'"),
        (TREC, "--benchmark longbench --task trec --metric x", "Valid names: f1"),
        ([{"pred": "x", "answers": ["x"]}], "--benchmark longbench --task trec", "line 1: this"),
        ([{"text": "x", "answer": "x"}], "--benchmark file", "line 1: 'prediction' is missing"),
        ([], "--benchmark file", "no rows with a reference"),
    ],
)
def test_bad_input_names_the_cause(write, score, rows, arguments, message):
    assert message in score(write(rows), *arguments.split())


@pytest.mark.slow
def test_a_results_folder_is_scored_again(write, score, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])  # the command sets up its own
    # A random model's long answers hold some single letters, which `contains` alone rewards fully.
    rows = [{"context": "Some text.", "question": "Q?", "answer": x} for x in "bcdefghijklmnopqrs"]
    options = [f"model.name={model_folder}", f"benchmark.path={write(rows)}", f"out={tmp_path}/out"]
    assert cli.main(["benchmark=file", "benchmark.metric=contains", *options]) == 0
    stored = kvcomp.load_results(tmp_path / "out")
    found = int(stored["score"].sum())
    assert 0 < found < len(stored)
    assert without_torch(tmp_path / "out").endswith(
        f"0 of {len(stored)} scores differ from those stored.\n"
    )
    assert f"\n{found} of {len(stored)} scores" in score(
        tmp_path / "out", "--metric", "exact_match"
    )
    assert "Valid names: file" in score(tmp_path / "out", "--task", "x")


def test_reasoning_in_a_prediction_file_is_refused(score, write):
    path = write([TREC[0] | {"pred": "<think>Date?</think>Food"}], "trec.jsonl")
    assert "1 predictions hold reasoning" in score(path, "--benchmark", "longbench")
