"""The choices of a multiple-choice question, and which of them its answer means."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from kvcomp.evaluation.data.rows import DataRow, brief
from kvcomp.evaluation.data.values import as_text, is_blank, written_list

ANSWER_FORMATS = ("text", "letter", "index", "index_from_1")
_TURN_OFF = "To have the model write its answers instead, set benchmark.columns.choices=false"


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    labels: list[str]  # the data's own, or else A, B, C and so on

    def __len__(self) -> int:
        return len(self.texts)

    def meant_by(self, answer: str, answer_format: str) -> str | None:
        """The text of the choice that an answer names, if it is read in that format."""
        if answer_format == "text":
            alike = {text for text in self.texts if _folded(text) == _folded(answer)}
            return answer if answer in self.texts else alike.pop() if len(alike) == 1 else None
        if answer_format == "letter":
            labelled = dict(zip(map(_bare, self.labels), self.texts, strict=False))
            return labelled.get(_bare(answer))
        if not re.fullmatch("[0-9]{1,9}", _folded(answer)):
            return None
        index = int(_folded(answer)) - (answer_format == "index_from_1")
        return self.texts[index] if 0 <= index < len(self.texts) else None


def as_choices(value: Any) -> Choices:
    """A list, `{"text": [...], "label": [...]}`, a record for each, or `{"A": ..., "B": ...}`."""
    if isinstance(value, str):
        value = written_list(value)
    labels: list[Any] | None = None
    if isinstance(value, Mapping) and isinstance(value.get("text"), list):
        value, labels = value["text"], value.get("label")
    elif isinstance(value, Mapping) and not any(isinstance(x, list) for x in value.values()):
        labels = [label for label, text in value.items() if text is not None]
        value = [value[label] for label in labels]
    if not isinstance(value, list):
        raise ValueError(f'must be a list such as ["a", "b"]; got {brief(value)}. {_TURN_OFF}')
    if value and all(isinstance(x, Mapping) and "text" in x for x in value):
        labels = [x["label"] for x in value if x.get("label") is not None]
        value = [x["text"] for x in value]
    if len(value) == 1:
        raise ValueError(f"has only one choice, {brief(value[0])}. {_TURN_OFF}")
    if any(map(is_blank, value)):
        raise ValueError(f"has an empty choice: {brief(value)}")
    try:
        texts = [as_text(text).strip() for text in value]
    except ValueError as error:
        raise ValueError(f"{error}. {_TURN_OFF}") from None
    if not labels:
        return Choices(texts, list(ascii_uppercase[: len(texts)]))
    labels = [as_text(label) for label in labels]
    if not len(texts) == len(labels) == len(set(map(_bare, labels))):
        raise ValueError(f"needs a different label for each choice; got {brief(labels)}")
    return Choices(texts, labels)


def right_choices(
    questions: Sequence[tuple[DataRow, Choices, list[str]]], answer_format: str | None
) -> list[list[str]]:
    """For each row with its choices and answers, the texts of the right choices.

    The answer 2 among the choices 1, 2 and 4 is a text or an index. It is read in the format that
    fits all other answers too, and is refused if that leaves two meanings.
    """
    readings = [_readings(*question, answer_format) for question in questions]
    fit_all = set(ANSWER_FORMATS).intersection(*readings)
    rights, by_index = [], []
    for (row, _, answers), found in zip(questions, readings, strict=True):
        meanings = {name: texts for name, texts in found.items() if name in (fit_all or found)}
        first, *others = meanings.values()
        if any(other != first for other in others):
            ways = " or ".join(
                f"{brief(texts)} (benchmark.answer_format={name})"
                for name, texts in meanings.items()
            )
            raise row.error(f"the answer {', '.join(answers)} may mean {ways}. Set one of those")
        rights.append(first)
        if list(meanings) == ["index"]:
            by_index.append((row, answers))
    numbers = [float(answer) for _, answers in by_index for answer in answers]
    if answer_format is None and numbers and all(numbers):
        row, answers = by_index[0]
        raise row.error(
            f"the answer {answers[0]} may count the choices from 0 or from 1, as no answer is 0. "
            "Set benchmark.answer_format=index or benchmark.answer_format=index_from_1"
        )
    return rights


def _readings(
    row: DataRow, choices: Choices, answers: list[str], answer_format: str | None
) -> dict[str, list[str]]:
    """The right choices under each format in which every answer names one."""
    tried = [answer_format] if answer_format else ["text", "letter", "index"]
    if not answer_format and any(map(str.isdigit, choices.labels)):
        tried.remove("index")  # the labels say how the choices are numbered
    found = {}
    for name in tried:
        texts = [choices.meant_by(answer, name) for answer in answers]
        if None not in texts:
            found[name] = list(dict.fromkeys(filter(None, texts)))
    if not found:
        raise row.error(
            f"the answer {brief(', '.join(answers))} is not the {' or '.join(tried)} of any of its "
            f"{len(choices)} choices, {brief(choices.texts)}. An index starts at 0, unless "
            f"benchmark.answer_format=index_from_1. {_TURN_OFF}"
        )
    return found


def _folded(text: str) -> str:
    """One spelling for "Two" and "two", and for "2" and the "2.0" that pandas may make of it."""
    is_decimal = re.fullmatch(r"-?[0-9]+(\.[0-9]+|(\.[0-9]+)?[eE][-+][0-9]{2})", text)
    return as_text(Decimal(text)) if is_decimal else text.casefold()


def _bare(label: str) -> str:
    """One spelling for "B", "b", "(B)" and "B."."""
    return label.strip("(). ").casefold()
