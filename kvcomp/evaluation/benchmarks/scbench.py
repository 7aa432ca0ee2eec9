"""SCBench (arXiv 2412.10319): several questions on one context, in turns or apart.

In a mixed task, each turn has the metric and the budget of its `subtask`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.built_in import Draw
from kvcomp.evaluation.benchmarks.infinitebench import (
    InfiniteBench,
    choice_labels,
    option_fields,
    question_fields,
)
from kvcomp.evaluation.benchmarks.metrics import (
    Details,
    Metric,
    best,
    contains,
    detail,
    share_found,
)
from kvcomp.evaluation.benchmarks.published import OPTIONS, Templated
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.data.rows import DataRow
from kvcomp.evaluation.option_checks import check_choice

_PLAIN = "{context}\n\n{input}"
_VALUE = _PLAIN + "\nReply with the value alone."

_FUNCTION_NODES = {
    "cpp": "function_definition",
    "go": "function_declaration",
    "java": "method_declaration",
    "python": "function_definition",
    "rust": "function_item",
    "typescript": "function_declaration",
}
_FENCED = re.compile(r"^```\w*\s*\n(.*?)^```", re.DOTALL | re.MULTILINE)
_LEAST_BLEU = 0.8


@cache
def _parser(language: str) -> Any:
    from tree_sitter import Language, Parser

    if language not in _FUNCTION_NODES:
        raise ValueError(f"the language {language!r} is not one of {', '.join(_FUNCTION_NODES)}")
    grammar = import_module(f"tree_sitter_{language}")
    load = grammar.language_typescript if language == "typescript" else grammar.language
    return Parser(Language(load()))


def _functions(code: str, language: str) -> Iterator[str]:
    waiting = [_parser(language).parse(code.encode(errors="replace")).root_node]
    while waiting:
        node = waiting.pop()
        if node.type == _FUNCTION_NODES[language] and (language != "cpp" or _is_free(node)):
            yield node.text.decode(errors="replace")
        waiting += reversed(node.children)


def _is_free(function: Any) -> bool:
    """In C++ only a function with a plain name counts, not `Class::method`."""
    declarator = function.child_by_field_name("declarator")
    if declarator is None or declarator.type != "function_declarator":
        return False
    return bool(declarator.child_by_field_name("declarator").type == "identifier")


def _quoted(prediction: str, language: str) -> str:
    blocks = _FENCED.findall(prediction.strip())
    functions = (function for block in blocks for function in _functions(block, language))
    return next(functions, blocks[0] if blocks else prediction)


def _repoqa(prediction: str, references: Sequence[Any], details: Details) -> float:
    """Whether the function that the model has quoted is the one that was described."""
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    words = _quoted(prediction, detail(details, "lang")).split()

    def similarity(function: str) -> float:
        smoothing = SmoothingFunction().method4
        return float(sentence_bleu([function.split()], words, smoothing_function=smoothing))

    closest = max(detail(details, "functions"), key=similarity)
    return float(closest in references and similarity(closest) >= _LEAST_BLEU)


def _variables(prediction: str, references: Sequence[Any], details: Details) -> float:
    return round(share_found(prediction, references), 2)


def _mixed(**parts: Metric) -> Metric:
    def score(prediction: str, references: Sequence[Any], details: Details) -> float:
        subtask = detail(details, "subtask")
        if subtask not in parts:
            raise ValueError(f"the turn's task {subtask!r} is not one of {', '.join(parts)}")
        return parts[subtask].score(prediction, references, details)

    return Metric(score, tuple(module for part in parts.values() for module in part.needs))


_REPOQA = Metric(_repoqa, ("nltk", "tree_sitter", *(f"tree_sitter_{x}" for x in _FUNCTION_NODES)))

_VERBATIM = best(lambda prediction, reference: float(reference in prediction))
_SUMMARY = InfiniteBench.TASKS["longbook_sum_eng"].metrics
_PASSKEY = InfiniteBench.TASKS["passkey"].metrics["accuracy"]

_TASKS = {
    "kv": Task({"accuracy": _VERBATIM}, 150, _VALUE),
    "prefix_suffix": Task({"accuracy": _VERBATIM}, 150, _PLAIN),
    "vt": Task({"accuracy": Metric(_variables)}, 30, _PLAIN),
    "qa_eng": Task({"accuracy": best(contains)}, 40, _PLAIN + "\nReply in a few words."),
    "qa_chn": Task(InfiniteBench.TASKS["longbook_qa_chn"].metrics, 40, _PLAIN + "\n用几个字作答。"),
    "choice_eng": Task(
        InfiniteBench.TASKS["longbook_choice_eng"].metrics,
        40,
        _PLAIN + "\n" + OPTIONS + "\nReply with the letter and a full stop.",
    ),
    "many_shot": Task({"accuracy": best(contains)}, 10, _PLAIN),
    "mf": Task(InfiniteBench.TASKS["math_find"].metrics, 5, _VALUE),
    "summary": Task(_SUMMARY, 200, _PLAIN),
    "repoqa": Task(
        {"accuracy": _REPOQA}, 1024, _PLAIN + "\nQuote that function whole, in a fenced block."
    ),
    "summary_with_needles": Task(
        {"mixed": _mixed(summary=_SUMMARY["rouge_lsum"], passkey=_PASSKEY)}, None, _PLAIN
    ),
    "repoqa_and_kv": Task({"mixed": _mixed(repoqa=_REPOQA, kv=_VERBATIM)}, None, _PLAIN),
}

_MIXED_BUDGETS = {
    "summary_with_needles": {"summary": 800, "passkey": 15},
    "repoqa_and_kv": {"repoqa": 1024, "kv": 80},
}


@dataclass(kw_only=True)
class SCBench(Templated):
    name = "scbench"
    version = 2
    TASKS = _TASKS

    path: str = "microsoft/SCBench"
    max_prompt_tokens: int | None = 131_072
    mode: str = "multi_turn"  # or multi_request

    def check(self) -> None:
        check_choice("SCBench mode", self.mode, ["multi_turn", "multi_request"])
        super().check()

    def _samples(self, draw: Draw) -> list[Sample]:
        # The turns of a conversation get one cut, whether or not the press sees a question.
        return super()._samples(replace(draw, query_aware=False))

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

            subtask = _subtask(task, turn)
            if task in _MIXED_BUDGETS:
                sample = replace(sample, max_new_tokens=_MIXED_BUDGETS[task][subtask])
            details = {**sample.details, "turn": number, "subtask": subtask}
            if subtask == "repoqa":
                check_choice(f"language in {row.place}:", row["lang"], _FUNCTION_NODES)
                details |= row.pick("lang", "functions")
            yield replace(
                sample,
                context=context,
                question=question,
                references=references,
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
    if task not in _MIXED_BUDGETS:
        return task
    subtask = turn.text("task").removeprefix("scbench_")
    check_choice(f"task in {turn.place}:", subtask, _MIXED_BUDGETS[task])
    return subtask
