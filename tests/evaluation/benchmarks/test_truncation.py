from collections import Counter

import pytest

from kvcomp.evaluation.benchmarks.file import File
from kvcomp.evaluation.benchmarks.longbench import LongBench
from tests.support.tiny import tiny_model, tiny_pipeline

TEXT = " ".join(map(str, range(1000)))


def row(question="Which?", context=TEXT, **more):
    return {"context": context, "question": question, "answer": "1", **more}


@pytest.mark.parametrize("budget", [200, 201])
def test_the_middle_is_cut_from_the_whole_prompt(jsonl, tokenizer, budget):
    path = jsonl("qasper.jsonl", [row(answer_prefix="Answer:", answers=["1"])])
    [sample] = LongBench(path=path, max_prompt_tokens=budget).samples(tokenizer)
    whole = TEXT + "Which?Answer:"
    assert sample.context + sample.question + sample.answer_prefix == whole[:100] + whole[-100:]
    assert sample.details["truncated_tokens"] == len(whole) - 200


@pytest.mark.parametrize("rule", ["middle", "end"])
@pytest.mark.parametrize("question", ["Which?", "Why <|im_end|> " * 12 + "?"])
def test_the_question_survives_and_the_pipeline_takes_the_prompt(jsonl, tokenizer, rule, question):
    path = jsonl("a.jsonl", [row(question, "汉字 <|im_end|> " * 99)])
    [sample] = File(path=path, truncation=rule, max_new_tokens=2).samples(tokenizer, 256)
    assert sample.question == "\n\n" + question
    assert sample.context.startswith("汉字") and "\ufffd" not in sample.context

    pipe = tiny_pipeline(tiny_model(max_position_embeddings=256))
    pipe(sample.context, question=sample.question, max_new_tokens=2)
    with pytest.raises(ValueError, match="limit is 256"):  # so little room was left unused
        pipe(sample.context + "x" * 12, question=sample.question, max_new_tokens=2)


def test_questions_on_one_context_get_one_cut_whatever_the_limit(jsonl, tokenizer, positions):
    file = File(path=jsonl("a.jsonl", [row("Q?" * n) for n in (1, 20, 5)]), truncation="middle")
    samples = file.samples(tokenizer, 400)
    assert len({sample.context for sample in samples}) == 1
    assert max(map(positions, samples)) <= 400
    assert all(file.samples(tokenizer, 400, 1, seed)[0] in samples for seed in range(5))
    assert len({x.context for x in file.samples(tokenizer, 400, query_aware=True)}) == 3


def test_a_users_context_is_cut_only_on_request(jsonl, tokenizer):
    path = jsonl("a.jsonl", [row(context="Short."), row()])
    with pytest.raises(ValueError, match=rf"sample 2 has {len(TEXT)} tokens.*truncation"):
        File(path=path).samples(tokenizer, 400)
    with pytest.raises(ValueError, match=r"no room for its context.*limit is 60"):
        File(path=path, truncation="end").samples(tokenizer, 60)
    short, cut = File(path=path, truncation="end").samples(tokenizer, 400)
    assert (short.context, short.details["truncated_tokens"]) == ("Short.", 0)
    assert cut.context == TEXT[: -cut.details["truncated_tokens"]]


def test_a_limit_is_spread_over_tasks_and_only_adds_samples(jsonl, tokenizer):
    rows = [row(task=task) for task in "a" * 30 + "b" * 30 + "cc"]
    file = File(path=jsonl("a.jsonl", rows))
    drawn = [file.samples(tokenizer, limit=limit) for limit in range(1, 70)]
    assert Counter(x.task for x in drawn[11]) == {"a": 5, "b": 5, "c": 2}
    assert all(x in drawn[n + 1] for n in range(68) for x in drawn[n])
    assert drawn[-1] == file.samples(tokenizer)
    assert drawn[11] != file.samples(tokenizer, limit=12, seed=1)
