"""Rows as their authors published them, against prompts filled in the official way."""

import ast
import json

import pytest

from kvcomp.evaluation.benchmarks.longbench import LongBench, LongBenchV2
from kvcomp.evaluation.benchmarks.loogle import Loogle
from kvcomp.evaluation.benchmarks.maths import Aime25, Math500
from kvcomp.evaluation.benchmarks.registry import score_row
from kvcomp.evaluation.benchmarks.ruler import Ruler


@pytest.fixture
def data(shared):
    return shared / "data"


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_longbench(data, tokenizer):
    prompts = data / "prompts/longbench.json"
    templates = json.loads(prompts.read_bytes())
    raw = [row for path in sorted((data / "rows/longbench").iterdir()) for row in rows(path)]
    samples = LongBench(path=str(data / "rows/longbench"), prompts=str(prompts)).samples(tokenizer)
    for sample, row in zip(samples, raw, strict=True):
        assert sample.context + sample.question == templates[row["dataset"]].format(**row)
        assert row["input"] in sample.question
        assert score_row("longbench", sample.task, row["answers"][0], sample.references, {}) == 1


def test_longbench_v2(data, tokenizer):
    path, prompts = data / "rows/longbench_v2/sample.jsonl", data / "prompts/longbench_v2_0shot.txt"
    samples = LongBenchV2(path=str(path), prompts=str(prompts)).samples(tokenizer)
    names = {"DOC": "context", "Q": "question", **{f"C_{x}": f"choice_{x}" for x in "ABCD"}}
    for sample, row in zip(samples, rows(path), strict=True):
        expected = prompts.read_text()
        for field, column in names.items():
            expected = expected.replace(f"${field}$", row[column].strip())
        assert sample.context + sample.question == expected
        assert (sample.references, sample.generation["temperature"]) == ([row["answer"]], 0.1)


def test_loogle(data, tokenizer):
    prompts = data / "prompts/loogle.json"
    samples = Loogle(path=str(data / "rows/loogle"), prompts=str(prompts)).samples(tokenizer)
    for task, template in json.loads(prompts.read_bytes()).items():
        [row] = rows(data / f"rows/loogle/{task}.jsonl")
        pairs = [{"Q": "", "A": row["output"]}]
        if row["qa_pairs"] != "none":
            pairs = ast.literal_eval(row["qa_pairs"])
        assert [(x.context + x.question, *x.references) for x in samples if x.task == task] == [
            (template.format(input=row["input"], Q=pair["Q"]), pair["A"]) for pair in pairs
        ]
    assert len({sample.context for sample in samples}) == 4


def test_ruler_as_generated(data, tokenizer):
    path = data / "rows/ruler/niah_multikey_3_4096.jsonl"
    for sample, row in zip(Ruler(path=str(path)).samples(tokenizer), rows(path), strict=True):
        assert sample.context + sample.question + sample.answer_prefix == row["input"]
        assert sample.question.endswith("? ") and "\n" not in sample.question
        assert sample.task == "niah_multikey_3" and sample.references[0] in sample.context


def test_all_ruler_tasks_split_as_the_prepared_copy_does(data, jsonl, tokenizer):
    copy = rows(data / "rows/ruler/questions_without_context.jsonl")
    prompts = [row["question"] + row["answer_prefix"] for row in copy]
    raw = [
        {"task": row["task"], "input": f"{prompt} solved\ntext\n{prompt}", "outputs": row["answer"]}
        for row, prompt in zip(copy, prompts, strict=True)
    ]
    samples = Ruler(path=jsonl("all.jsonl", raw)).samples(tokenizer)
    assert [(x.question, x.answer_prefix, x.max_new_tokens) for x in samples] == [
        (row["question"], row["answer_prefix"], row["max_new_tokens"]) for row in copy
    ]


def test_math500_solutions_score_full_marks(data, tokenizer):
    path = data / "rows/math500/test_first60.jsonl"
    for x, row in zip(Math500(path=str(path)).samples(tokenizer), rows(path), strict=True):
        assert score_row("math500", x.task, row["solution"], x.references, x.details) == 1


def test_aime25(data, tokenizer):
    path = data / "rows/aime25/sample.jsonl"
    assert [(x.context, *x.references) for x in Aime25(path=str(path)).samples(tokenizer)] == [
        (row["problem"], row["expected_answer"]) for row in rows(path)
    ]
