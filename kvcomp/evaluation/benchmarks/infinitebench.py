"""InfiniteBench (arXiv 2402.13718)."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.published import OPTIONS, Templated
from kvcomp.evaluation.data.rows import DataRow

_VALUE = "{context}\n\n{input}\nReply with the value alone."
_CHOICE = "{context}\n\n{input}\n" + OPTIONS + "\nReply with the letter and a full stop."
_TASKS = {  # new tokens, and our wording
    "passkey": (6, _VALUE),
    "number_string": (12, _VALUE),
    "kv_retrieval": (50, _VALUE),
    "longdialogue_qa_eng": (
        40,
        "{context}\n\nIn that script one speaker's name is hidden as $$MASK$$. "
        "Reply with the likeliest name alone.",
    ),
    "longbook_qa_eng": (40, "{context}\n\nUsing that book, reply in a few words.\n{input}"),
    "longbook_qa_chn": (40, "{context}\n\n依据这本书，用几个字作答。\n{input}"),
    "longbook_sum_eng": (1200, "{context}\n\nRetell that book in brief."),
    "longbook_choice_eng": (40, _CHOICE),
    "code_debug": (5, _CHOICE),
    "code_run": (5, _VALUE),
    "math_find": (3, _VALUE),
    "math_calc": (
        30_000,
        "{context}\n\nWork through that sum from left to right, and list the running total "
        "after each operation. Write no other numbers.",
    ),
}


@dataclass(kw_only=True)
class InfiniteBench(Templated):
    name = "infinitebench"
    version = 2
    _OWN_PROMPTS = {task: prompt for task, (_, prompt) in _TASKS.items()}  # noqa: RUF012

    path: str = "MaxJeblick/InfiniteBench"
    max_prompt_tokens: int | None = 128_000

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        sample, references = self._prepared(task, row), row.values("answer")
        if sample is None:
            fields = question_fields(row.text("input"))
            if task == "math_find" and (sought := re.search(r"(The .+) of", fields["input"])):
                fields["prefix"] = f"What is {sought[1].lower()} in the following list?"
            if task in ("longbook_choice_eng", "code_debug"):
                fields, references = fields | option_fields(row), choice_labels(row)
            sample = self._from_template(task, row, context=row.text("context"), **fields)
        yield replace(sample, references=references, max_new_tokens=_TASKS[task][0])


def question_fields(question: str) -> dict[str, str]:
    """The question under each name that official templates use, and the parts that they repeat."""
    fields = {"input": question, "question": question}
    if call := re.search(r"(func_\d+)\(-?\d+\)", question):
        fields |= {"func_call": call[0], "func": call[1]}
    return fields


def option_fields(row: DataRow) -> dict[str, str]:
    options = row.values("options")
    if len(options) != 4:
        raise row.error(f"a choice needs 4 options; got {len(options)}")
    return {f"OPTION_{x}": str(option) for x, option in zip("ABCD", options, strict=True)}


def choice_labels(row: DataRow) -> list[str]:
    """The right option's text and its letter."""
    answers, options = row.values("answer"), row.values("options")
    if not answers or answers[0] not in options:
        raise row.error(f"the answer {answers} is not one of the options")
    return [answers[0], "ABCD"[options.index(answers[0])]]
