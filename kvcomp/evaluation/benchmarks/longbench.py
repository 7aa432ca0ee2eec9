"""LongBench and LongBench-E (arXiv 2308.14508), and LongBench-v2 (arXiv 2412.15204)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.published import Templated
from kvcomp.evaluation.data.rows import DataRow
from kvcomp.evaluation.metrics.longbench import length_bucket

_ANSWER = "Source text:\n{context}\n\nUsing that text, reply in a few words at most.\n{input}"
_SUMMARY = "Source text:\n{context}\n\nCondense that text to about one page."
_EXAMPLES = "Solved cases follow. Finish the last in the same form.\n\n{context}\n\n{input}"
_TASKS = {  # new tokens, and our wording
    "narrativeqa": (128, _ANSWER),
    "qasper": (128, _ANSWER + '\nIf the text does not say, reply "unanswerable".'),
    "multifieldqa_en": (64, _ANSWER),
    "multifieldqa_zh": (64, "材料：\n{context}\n\n依据材料，用几个字作答。\n{input}"),
    "hotpotqa": (32, _ANSWER),
    "2wikimqa": (32, _ANSWER),
    "musique": (32, _ANSWER),
    "dureader": (128, "材料：\n{context}\n\n依据材料作答。\n{input}"),
    "gov_report": (512, _SUMMARY),
    "qmsum": (512, "Record of a meeting:\n{context}\n\nReply in a short paragraph.\n{input}"),
    "multi_news": (512, _SUMMARY),
    "vcsum": (512, "会议原文：\n{context}\n\n用一段话概括这次会议。"),
    "trec": (64, _EXAMPLES),
    "triviaqa": (32, _EXAMPLES),
    "samsum": (128, _EXAMPLES),
    "lsht": (64, "仿照前面的示例，写出最后一条的类别。\n\n{context}\n\n{input}"),
    "passage_count": (
        32,
        "{context}\n\nSome of those paragraphs repeat. How many different ones are there? "
        "Reply with one number.",
    ),
    "passage_retrieval_en": (
        32,
        "{context}\n\nOne of those paragraphs is summed up here:\n{input}\n\n"
        "Which one? Reply with the word Paragraph and its number.",
    ),
    "passage_retrieval_zh": (
        32,
        "{context}\n\n其中一段的大意是：\n{input}\n\n是哪一段？只写“段落”和它的序号。",
    ),
    "lcc": (64, "{context}"),
    "repobench-p": (64, "{context}{input}"),
}
_WITHOUT_CHAT = {"trec", "triviaqa", "samsum", "lsht", "lcc", "repobench-p"}


@dataclass(kw_only=True)
class LongBench(Templated):
    name = "longbench"
    _OWN_PROMPTS = {task: prompt for task, (_, prompt) in _TASKS.items()}  # noqa: RUF012

    path: str = "Xnhyacinth/LongBench"
    metric: str | None = None  # for the code tasks: difflib or indel

    def _samples(self, tokenizer: Any, *arguments: Any, **options: Any) -> list[Sample]:
        ends = [tokenizer.eos_token_id, tokenizer.encode("\n", add_special_tokens=False)[-1]]
        one_line = {"eos_token_id": [x for x in ends if x is not None], "min_new_tokens": 1}
        return [
            replace(sample, generation=one_line) if sample.task == "samsum" else sample
            for sample in super()._samples(tokenizer, *arguments, **options)
        ]

    def _metric(self) -> str | None:
        return self.metric

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        sample = self._prepared(task, row) or self._from_template(
            task, row, context=row.text("context"), input=row.text("input")
        )
        if not (sample.question or sample.answer_prefix):
            # Code goes straight on, and the model must be fed something after the compression.
            end = sample.context.rstrip().rfind("\n") + 1
            sample = replace(sample, context=sample.context[:end], question=sample.context[end:])
        classes = {"all_classes": row.values("all_classes")} if task in ("trec", "lsht") else {}
        yield replace(
            sample,
            references=row.values("answers"),
            max_new_tokens=_TASKS[task][0],
            use_chat_template=task not in _WITHOUT_CHAT,
            details={**sample.details, **classes, **row.pick("_id")},
        )


@dataclass(kw_only=True)
class LongBenchE(LongBench):
    name = "longbench_e"

    def _data_names(self, task: str) -> list[str]:
        return [f"{task}_e"]

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        [sample] = super()._parse(task, row)
        yield replace(sample, details={**sample.details, "bucket": length_bucket(row["length"])})


@dataclass(kw_only=True)
class LongBenchV2(Templated):
    name = "longbench_v2"
    version = 2
    _OWN_PROMPTS = {  # noqa: RUF012
        name: "Source text:\n{context}\n\nOne of the four options fits that text.\n{question}\n"
        "(A) {OPTION_A}\n(B) {OPTION_B}\n(C) {OPTION_C}\n(D) {OPTION_D}\n\n"
        'Reply "The correct answer is (X)", with its letter in place of X.'
    }

    path: str = "simonjegou/LongBench-v2"
    max_prompt_tokens: int | None = 120_000

    def _load(self, tasks: list[str]) -> Iterator[tuple[str | None, DataRow]]:
        original = str(self.path).startswith(("THUDM/", "zai-org/"))
        rows = self._dataset(None, "train") if original else self._dataset("0shot")
        return ((self.name, row) for row in rows)

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        sample = self._prepared(task, row) or self._from_template(
            task,
            row,
            context=row.text("context").strip(),
            question=row.text("question").strip(),
            **{f"OPTION_{x}": row.text(f"choice_{x}").strip() for x in "ABCD"},
        )
        size = {"bucket": row["length"]} if "length" in row else {}
        yield replace(
            sample,
            references=[row.text("answer")],
            max_new_tokens=128,
            generation={"do_sample": True, "temperature": 0.1},
            details={**sample.details, **size, **row.pick("_id", "domain", "difficulty")},
        )
