"""InfiniteBench (arXiv 2402.13718). A choice's references are its text, then its letter."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from itertools import takewhile
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.metrics import (
    DIGITS,
    Details,
    Metric,
    best,
    blanked,
    chinese_characters,
    english_f1,
    f1,
    rouge_f,
)
from kvcomp.evaluation.benchmarks.published import OPTIONS, Templated
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.data.rows import DataRow

_VALUE = "{context}\n\n{input}\nReply with the value alone."
_CHOICE = "{context}\n\n{input}\n" + OPTIONS + "\nReply with the letter and a full stop."

_MARKS = "\n\"'{}.,?!"
_CHOICE_CUE = r"(?i:answer(?: is)?|option is|choice is|\bis:)\W*"
# Neither the article, nor the first of several letters.
_LETTER = r"(?:[Oo]ption\W*)?(?!A (?!is\b)[a-z])([A-D])\b(?!\)? *(?:[,/]|or|and) *\(?[A-D]\b)"


def _number(reference: Any) -> Decimal:
    """A reference that may be stored as an integer, a float or a string."""
    try:
        return Decimal(str(reference))
    except InvalidOperation:
        raise ValueError(f"the reference {reference!r} is not a number") from None


def _first_digits(prediction: str, reference: str) -> float:
    found = DIGITS.search(prediction)
    return float(found is not None and found[0] == reference)


def _among_words(prediction: str, reference: str) -> float:
    return float(reference in blanked(prediction, _MARKS + ":").split())


def _speaker(prediction: str, references: Sequence[Any], details: Details) -> float:
    return _among_words(prediction.upper(), str(references[0]))


def _character_f1(prediction: str, reference: str) -> float:
    return f1(chinese_characters(prediction), chinese_characters(reference))


def _after_cue(text: str, cues: Sequence[str], labels: tuple[str, ...]) -> bool | None:
    """Whether a label follows the first of the cues that is present; None without one."""
    for cue in cues:
        if cue in text:
            return text.partition(cue)[2][1:].startswith(labels)
    return None


def _book_choice(prediction: str, references: Sequence[Any], details: Details) -> float:
    text, labels = prediction.strip(), tuple(map(str, references))
    if not text:
        return 0.0
    if text[0] in "ABCD":
        return float(text[0] in labels)
    if text in labels:
        return 1.0
    text = re.sub(" +", " ", blanked(text, _MARKS))
    verdict = _after_cue(text, ["answer is:", "answer:", "answer is", "option is"], labels)
    if verdict is None:
        verdict = next((word for word in text.split() if word in "ABCD"), None) in labels
    return float(verdict)


def _code_debug(prediction: str, references: Sequence[Any], details: Details) -> float:
    text, labels = prediction.strip(), tuple(map(str, references))
    if text.startswith((f"{labels[-1]}.", f"{labels[-1]}:")):
        return 1.0
    text = re.sub(" +", " ", blanked(text, [*"\n`'\"-*", "Option", "option"]))
    return float(bool(_after_cue(text, ["answer is:", "is:", "answer:"], labels)))


def _code_run(prediction: str, reference: str) -> float:
    expected, words = _number(reference), blanked(prediction, "\n`'\".:").split()
    try:
        return float(int(words[-1]) == expected)
    except (IndexError, ValueError):
        return 0.0


def _first_number(prediction: str, reference: str) -> float:
    found = re.search(r"\d+\.\d+|\d+", prediction)
    return float(found is not None and Decimal(found[0]) == _number(reference))


def _running_totals(prediction: str, references: Sequence[Any], details: Details) -> float:
    return _share_in_order(DIGITS.findall(prediction), references)


def _share_in_order(given: Sequence[str], references: Sequence[Any]) -> float:
    totals = references[0] if isinstance(references[0], list) else references
    if len(totals) == 1 and str(totals[0]).startswith("["):  # a copy holds only lists of texts
        totals = str(totals[0]).strip("[]").split(",")
    pairs = zip(given, map(_number, totals), strict=False)
    return len(list(takewhile(lambda pair: Decimal(pair[0]) == pair[1], pairs))) / len(totals)


def _summary(prediction: str, reference: str) -> float:
    return rouge_f(prediction, reference, "rougeLsum")


# Replies to a sweep's prompts. They may go on from a cue, and a chat model adds Markdown to them.


def _named(prediction: str, reference: str) -> float:
    words = r"\s+".join(map(re.escape, reference.split()))
    return float(re.search(rf"(?<!\w){words}(?!\w)", prediction) is not None)


def _any_name(prediction: str, reference: str) -> float:
    return _named(prediction.upper(), reference.upper())


def _chosen(prediction: str, references: Sequence[Any], details: Details) -> float:
    *texts, letter = map(str, references)
    reply = re.sub("[*`]", "", prediction)
    for opening in (r"^\W*", _CHOICE_CUE):
        if any(re.search(rf"{opening}{re.escape(x)}\W*(\n|$)", reply) for x in texts if x[1:]):
            return 1.0
        if found := re.search(opening + _LETTER, reply):
            return float(found[1] == letter)
    return float(set(re.findall(r"\b[A-D]\b", reply)) == {letter})


def _returned_value(prediction: str, reference: str) -> float:
    """A reply that opens with a number has given its answer, unless a calculation follows."""
    reply = prediction.replace("**", "")
    if found := re.match(r"[\s:`$]*(-?[0-9]+)(?![0-9]|\.[0-9]| *[-+*/=])", reply):
        return float(Decimal(found[1]) == _number(reference))
    return _code_run(reply, reference)


def _listed_totals(prediction: str, references: Sequence[Any], details: Details) -> float:
    """The examples in the copy's prompt list the first operand, and the references do not."""
    given = re.findall(r"(?:(?<![0-9])-)?[0-9]+", prediction)
    return max(_share_in_order(given[start:], references) for start in (0, 1))


_TASKS = {
    "passkey": Task({"accuracy": best(_first_digits)}, 6, _VALUE),
    "number_string": Task({"accuracy": best(_first_digits)}, 12, _VALUE),
    "kv_retrieval": Task(
        {"accuracy": best(_among_words, score_reply=best(_named).score)}, 50, _VALUE
    ),
    "longdialogue_qa_eng": Task(
        {"accuracy": Metric(_speaker, score_reply=best(_any_name).score)},
        40,
        "{context}\n\nIn that script one speaker's name is hidden as $$MASK$$. "
        "Reply with the likeliest name alone.",
    ),
    "longbook_qa_eng": Task(
        {"f1": best(english_f1)}, 40, "{context}\n\nUsing that book, reply in a few words.\n{input}"
    ),
    "longbook_qa_chn": Task(
        {"f1": best(_character_f1)}, 40, "{context}\n\n依据这本书，用几个字作答。\n{input}"
    ),
    "longbook_sum_eng": Task(
        {"rouge_lsum": best(_summary, "rouge_score")},
        1200,
        "{context}\n\nRetell that book in brief.",
    ),
    "longbook_choice_eng": Task(
        {"accuracy": Metric(_book_choice, score_reply=_chosen)}, 40, _CHOICE
    ),
    "code_debug": Task(
        {"accuracy": Metric(_code_debug, score_reply=_chosen, right_answer="{}.")}, 5, _CHOICE
    ),
    "code_run": Task(
        {"accuracy": best(_code_run, score_reply=best(_returned_value).score)}, 5, _VALUE
    ),
    "math_find": Task({"accuracy": best(_first_number)}, 3, _VALUE),
    "math_calc": Task(
        {"accuracy": Metric(_running_totals, score_reply=_listed_totals)},
        30_000,
        "{context}\n\nWork through that sum from left to right, and list the running total "
        "after each operation. Write no other numbers.",
    ),
}


@dataclass(kw_only=True)
class InfiniteBench(Templated):
    name = "infinitebench"
    version = 2
    TASKS = _TASKS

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
        yield replace(sample, references=references)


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
