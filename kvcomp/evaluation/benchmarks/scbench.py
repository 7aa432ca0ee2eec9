"""SCBench (arXiv 2412.10319): several questions on one context, in turns or apart."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

from kvcomp.evaluation.benchmarks import infinitebench
from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.infinitebench import choice_labels, option_fields, question_fields
from kvcomp.evaluation.benchmarks.metrics import (
    Details,
    Metric,
    Tasks,
    best,
    contains,
    detail,
    share_found,
)
from kvcomp.evaluation.benchmarks.published import OPTIONS, Templated
from kvcomp.evaluation.data.rows import DataRow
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


# ---- RepoQA: is the function that the model quoted the one that was described?

FUNCTION_NODES = {
    "cpp": "function_definition",
    "go": "function_declaration",
    "java": "method_declaration",
    "python": "function_definition",
    "rust": "function_item",
    "typescript": "function_declaration",
}
_FENCED = re.compile(r"^```\w*\s*\n(.*?)^```", re.DOTALL | re.MULTILINE)
_THRESHOLD = 0.8


@cache
def _parser(language: str) -> Any:
    from tree_sitter import Language, Parser

    if language not in FUNCTION_NODES:
        raise ValueError(f"the language {language!r} is not one of {', '.join(FUNCTION_NODES)}")
    grammar = import_module(f"tree_sitter_{language}")
    load = grammar.language_typescript if language == "typescript" else grammar.language
    return Parser(Language(load()))


def _functions(code: str, language: str) -> Iterator[str]:
    waiting = [_parser(language).parse(code.encode(errors="replace")).root_node]
    while waiting:
        node = waiting.pop()
        if node.type == FUNCTION_NODES[language] and (language != "cpp" or _is_free(node)):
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


def _score(prediction: str, references: Sequence[Any], details: Details) -> float:
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    words = _quoted(prediction, detail(details, "lang")).split()

    def similarity(function: str) -> float:
        smoothing = SmoothingFunction().method4
        return float(sentence_bleu([function.split()], words, smoothing_function=smoothing))

    closest = max(detail(details, "functions"), key=similarity)
    return float(closest in references and similarity(closest) >= _THRESHOLD)


REPOQA = Metric(_score, ("nltk", "tree_sitter", *(f"tree_sitter_{x}" for x in FUNCTION_NODES)))


# ---- SCBench's metrics. In a mixed task, each turn is scored by its `subtask`.


def _variables(prediction: str, references: Sequence[Any], details: Details) -> float:
    return round(share_found(prediction, references), 2)


def _mixed(**parts: Metric) -> Metric:
    def score(prediction: str, references: Sequence[Any], details: Details) -> float:
        subtask = detail(details, "subtask")
        if subtask not in parts:
            raise ValueError(f"the turn's task {subtask!r} is not one of {', '.join(parts)}")
        return parts[subtask].score(prediction, references, details)

    return Metric(score, tuple(module for part in parts.values() for module in part.needs))


_VERBATIM = best(lambda prediction, reference: float(reference in prediction))
_SUMMARY = infinitebench.TASKS["longbook_sum_eng"]
_PASSKEY = infinitebench.TASKS["passkey"]["accuracy"]

TASKS: Tasks = {
    "kv": {"accuracy": _VERBATIM},
    "prefix_suffix": {"accuracy": _VERBATIM},
    "vt": {"accuracy": Metric(_variables)},
    "qa_eng": {"accuracy": best(contains)},
    "qa_chn": infinitebench.TASKS["longbook_qa_chn"],
    "choice_eng": infinitebench.TASKS["longbook_choice_eng"],
    "many_shot": {"accuracy": best(contains)},
    "mf": infinitebench.TASKS["math_find"],
    "summary": _SUMMARY,
    "repoqa": {"accuracy": REPOQA},
    "summary_with_needles": {"mixed": _mixed(summary=_SUMMARY["rouge_lsum"], passkey=_PASSKEY)},
    "repoqa_and_kv": {"mixed": _mixed(repoqa=REPOQA, kv=_VERBATIM)},
}
