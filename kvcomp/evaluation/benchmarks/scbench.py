"""SCBench (arXiv 2412.10319): several questions on one context, in turns or apart."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.infinitebench import choice_labels, option_fields, question_fields
from kvcomp.evaluation.benchmarks.published import OPTIONS, Templated
from kvcomp.evaluation.data.rows import DataRow
from kvcomp.evaluation.metrics.repoqa import FUNCTION_NODES
from kvcomp.evaluation.options import check_choice

_PLAIN = "{context}\n\n{input}"
_VALUE = _PLAIN + "\nReply with the value alone."
_TASKS: dict[str, tuple[int | dict[str, int], str]] = {  # new tokens, and our wording
    "kv": (150, _VALUE),
    "prefix_suffix": (150, _PLAIN),
    "vt": (30, _PLAIN),
    "qa_eng": (40, _PLAIN + "\nReply in a few words."),
    "qa_chn": (40, _PLAIN + "\n用几个字作答。"),
    "choice_eng": (40, _PLAIN + "\n" + OPTIONS + "\nReply with the letter and a full stop."),
    "many_shot": (10, _PLAIN),
    "mf": (5, _VALUE),
    "summary": (200, _PLAIN),
    "repoqa": (1024, _PLAIN + "\nQuote that function whole, in a fenced block."),
    "summary_with_needles": ({"summary": 800, "passkey": 15}, _PLAIN),
    "repoqa_and_kv": ({"repoqa": 1024, "kv": 80}, _PLAIN),
}


@dataclass(kw_only=True)
class SCBench(Templated):
    name = "scbench"
    version = 2
    _OWN_PROMPTS = {task: prompt for task, (_, prompt) in _TASKS.items()}  # noqa: RUF012

    path: str = "microsoft/SCBench"
    max_prompt_tokens: int | None = 131_072
    mode: str = "multi_turn"  # or multi_request

    def check(self) -> None:
        check_choice("SCBench mode", self.mode, ["multi_turn", "multi_request"])
        super().check()

    def _samples(
        self,
        tokenizer: Any,
        max_length: int | None,
        limit: int | None,
        seed: int,
        query_aware: bool,
    ) -> list[Sample]:
        # The turns of a conversation get one cut, whether or not the press sees a question.
        return super()._samples(tokenizer, max_length, limit, seed, query_aware=False)

    def _data_names(self, task: str) -> list[str]:
        return [f"scbench_{task}"]

    def _rows(self) -> Iterator[tuple[str, DataRow]]:
        """Give each row the target functions of its whole repository."""
        rows = list(super()._rows())
        functions: dict[tuple[str, Any], list[str]] = {}
        for task, row in rows:
            targets = functions.setdefault((task, row.fields.get("repo")), [])
            turns = row.rows("multi_turns")
            targets += [x.text("answer") for x in turns if _subtask(task, x) == "repoqa"]
        for task, row in rows:
            targets = list(dict.fromkeys(functions[task, row.fields.get("repo")]))
            yield task, DataRow(row.place, {**row.fields, "functions": targets})

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        history: list[tuple[str, str]] = []
        document, context = _document(row), None
        for number, turn in enumerate(row.rows("multi_turns"), 1):
            fields, references = question_fields(turn.text("input")), turn.values("answer")
            if task == "mf" and (sought := re.search(r"(The .+) is", fields["input"])):
                fields["prefix"] = f"What is {sought[1].lower()}?"
            if task == "choice_eng":
                fields, references = fields | option_fields(turn), choice_labels(turn)
            sample = self._from_template(task, turn, context=document, **fields)
            context = context or sample.context  # a template may name the question before it
            question = sample.question.lstrip("\n") if history else sample.question

            subtask, budget = _subtask(task, turn), _TASKS[task][0]
            details = {**sample.details, "turn": number, "subtask": subtask}
            if subtask == "repoqa":
                check_choice(f"language in {row.place}:", row["lang"], FUNCTION_NODES)
                details |= row.pick("lang", "functions")
            yield replace(
                sample,
                context=context,
                question=question,
                references=references,
                max_new_tokens=budget if isinstance(budget, int) else budget[subtask],
                history=tuple(history),
                details=details,
            )
            if self.mode == "multi_turn":
                history.append((question, str(turn["answer"])))


def _document(row: DataRow) -> str:
    """`mf` holds a list of numbers, which the official prompt shows as Python prints it."""
    value = row.first("context", "input")
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        return str(value)
    return row.text("context", "input")


def _subtask(task: str, turn: DataRow) -> str:
    budget = _TASKS[task][0]
    if isinstance(budget, int):
        return task
    subtask = turn.text("task").removeprefix("scbench_")
    check_choice(f"task in {turn.place}:", subtask, budget)
    return subtask
