"""A user's own questions, from files or from a table in memory."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.built_in import Draw, Questions, Sampling
from kvcomp.evaluation.benchmarks.lengths import Meter, Rule, cut_end, cut_middle
from kvcomp.evaluation.benchmarks.metrics import GENERAL_METRICS
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.data import choices
from kvcomp.evaluation.data.fields import Columns, Reader, key
from kvcomp.evaluation.data.question_lists import with_a_row_for_each_question
from kvcomp.evaluation.data.rows import DataRow
from kvcomp.evaluation.data.user_data import UserData
from kvcomp.evaluation.data.values import (
    as_answers,
    as_context,
    as_count,
    as_messages,
    as_text,
    as_tools,
    as_trimmed_text,
    is_blank,
    is_conversation,
    label,
)
from kvcomp.evaluation.option_checks import check_choice, check_positive, chosen_tasks, listed
from kvcomp.prompt.messages import Message, has_padded_arguments, with_system_prompt

log = logging.getLogger(__name__)

_TASKS = {"file": Task(GENERAL_METRICS)}  # and any other that the rows name
_NEW_TOKENS = 50
_ODD_SHARE = 0.01  # of the rows, whose answers may be longer


def _as_context(value: Any, may_be_from_arrow: bool = False) -> str | list[Message]:
    if is_conversation(value):
        return as_messages(value, may_be_from_arrow)
    return as_context(value)


def _as_question(value: Any) -> str:
    if isinstance(value, list):
        raise ValueError("is a list. Name a list of questions as benchmark.columns.questions")
    return as_trimmed_text(value)


_READERS: dict[str, Reader] = {
    "context": _as_context,
    "question": _as_question,
    "answer": as_answers,
    "answer_prefix": as_text,
    "task": as_trimmed_text,
    "max_new_tokens": as_count,
    "id": as_trimmed_text,
    "choices": choices.as_choices,
    "system_prompt": as_trimmed_text,
    "tools": as_tools,
}
_RULES: dict[str, Rule] = {"middle": cut_middle, "end": cut_end}


@dataclass(kw_only=True)
class File(UserData, Sampling, Questions):
    name = "file"
    version = 2
    TASKS = _TASKS

    columns: Mapping[str, Any] | None = None  # our name -> the file's, or False for none
    question: str | None = None  # for rows that have none
    tasks: str | Sequence[str] | None = None
    metric: str = "f1"
    answer_format: str | None = None  # how an answer names a choice; text: it is as typed
    max_new_tokens: int = _NEW_TOKENS  # for rows that have none
    use_chat_template: bool = True
    truncation: str | None = None  # middle or end; None refuses a context that is too long
    max_prompt_tokens: int | None = None
    whole_articles: bool = False  # SQuAD: a question's context is its article, not its paragraph
    section_words: int | None = None  # or a run of its paragraphs, of up to this many words

    def check(self) -> None:
        self._check_metric(["file"], self.metric)
        self._check_sampling()
        check_positive("benchmark.max_new_tokens", self.max_new_tokens)
        for name in ("max_prompt_tokens", "section_words"):
            check_positive(f"benchmark.{name}", getattr(self, name), optional=True)
        if self.truncation is not None:
            check_choice("truncation", self.truncation, _RULES)
        if self.answer_format is not None:
            check_choice("answer_format", self.answer_format, choices.ANSWER_FORMATS)
        if not self._all:
            raise ValueError(f"{self._source} has no rows.")
        self._check_options_apply()

    def all_samples(self) -> Sequence[Sample]:
        return self._all

    def _check_options_apply(self) -> None:
        if self.answer_format not in (None, "text") and not any(
            sample.choices for sample in self._all
        ):
            raise ValueError(
                f"benchmark.answer_format={self.answer_format} is for multiple choice, but "
                f"{self._source} has no choices. {self._other_columns('choices')}"
            )
        option = "temperature" if self.temperature else self._grading_option
        if option and all(sample.choices for sample in self._all):
            raise ValueError(
                f"benchmark.{option} is for answers that the model writes, but {self._source} is "
                "multiple choice. Leave it out, or set benchmark.columns.choices=false."
            )

    @property
    def _grading_option(self) -> str | None:
        """An option that is set, and says how to grade an answer that the model writes."""
        if self.metric != File.metric:
            return "metric"
        return "stop_strings" if self.stop_strings else None

    def _samples(self, draw: Draw) -> list[Sample]:
        """`limit` counts questions, whatever the repeats."""
        self._warn_of_gaps()
        if self.max_new_tokens == _NEW_TOKENS:  # any other budget is the user's own choice
            self._check_answers_fit(draw.meter)
        rule = _RULES.get(self.truncation or "", "Set benchmark.truncation to middle or end.")
        samples = draw.out_of(self._all, self.max_prompt_tokens, rule)
        if not self.temperature:
            return samples
        return [run for x in samples for run in ([x] if x.choices else self._repeated(x))]

    def _check_answers_fit(self, meter: Meter) -> None:
        """Or a reply that is right, such as a worked solution, would be cut off and lose marks."""
        rows = [x for x in self._all if x.references and x.max_new_tokens == _NEW_TOKENS]
        long = [x for x in rows if min(len(text.encode()) for text in x.references) > _NEW_TOKENS]
        lengths = [min(map(meter.count, x.references)) for x in long]
        if (count := sum(x > _NEW_TOKENS for x in lengths)) > _ODD_SHARE * len(rows):
            raise ValueError(
                f"{count} of {len(rows)} answers of {self._source} take up to {max(lengths)} "
                f"tokens, and a reply would be cut off after {_NEW_TOKENS}. Raise "
                "benchmark.max_new_tokens."
            )

    def _warn_of_gaps(self) -> None:
        rows = f"of {len(self._all)} rows of {self._source}"
        if count := sum(not sample.references for sample in self._all):
            log.warning(
                f"{count} {rows} have no answer, and get no score. {self._other_columns('answer')}"
            )
        if 0 < (count := sum(not sample.choices for sample in self._all)) < len(self._all):
            log.info(f"{count} {rows} have no choices, so the model writes their answers.")
        if count < len(self._all) and not self._columns.is_named("choices"):
            log.info(
                f"{self._source} is multiple choice, as it has a column of choices. To have the "
                "model write its answers instead, set benchmark.columns.choices=false."
            )

    def _other_columns(self, field: str) -> str:
        return f"Its columns: {', '.join(self._present)}. benchmark.columns.{field} names another."

    @cached_property
    def _columns(self) -> Columns:
        return self._columns_read_by(_READERS)

    def _columns_read_by(self, readers: Mapping[str, Reader]) -> Columns:
        """A list of questions is no field of a question, so it is left out."""
        given = self.columns
        if isinstance(given, Mapping):
            given = {field: name for field, name in given.items() if field != "questions"}
        return Columns(readers, given)

    def _with_lists_unpacked(self, rows: list[DataRow]) -> list[DataRow]:
        """A column `questions` is read unasked only where nothing else gives the question."""
        name = (self.columns or {}).get("questions")
        if name is False or not rows:
            return rows
        if name is None:
            is_asked = self.question is not None or "question" in self._columns.unused
            if is_asked or any(self._columns.filled(row, "question") for row in rows):
                return rows
            name = "questions"
        else:
            present = list(dict.fromkeys(x for row in rows for x in row.fields))
            Columns({"questions": list}, {"questions": name}).check_present(present, self._source)
        [name] = listed(name)
        return list(with_a_row_for_each_question(rows, self._columns, str(name)))

    def _values(self, rows: list[DataRow]) -> list[dict[str, Any]]:
        def read(readers: Mapping[str, Reader]) -> list[dict[str, Any]]:
            columns = self._columns_read_by(readers)
            return [columns.values(row, self.answer_format == "text") for row in rows]

        values = read(_READERS)
        chats = (x["context"] for x in values if isinstance(x.get("context"), list))
        if has_padded_arguments([message for chat in chats for message in chat]):
            return read(_READERS | {"context": partial(_as_context, may_be_from_arrow=True)})
        return values

    @cached_property
    def _all(self) -> list[Sample]:
        found = self._read(self._columns, any_suffix=self.question is not None)
        rows = [row for item in found for row in self._unpacked(item)]
        rows = [row for row in rows if not all(map(is_blank, row.fields.values()))]
        if not (rows := self._with_lists_unpacked(rows)):
            return []
        self._present = list(dict.fromkeys(name for row in rows for name in row.fields))
        self._columns.check_present(self._present, self._source)
        values = self._values(rows)
        self._check_chat_columns(rows, values)
        self._check_lost_choices(rows, values)
        self._resolve_choices(rows, values)
        samples = list(map(self._sample, rows, values))
        if len({sample.id for sample in samples} - {""}) < len(samples):
            samples = [replace(x, id=str(number)) for number, x in enumerate(samples, 1)]
        # A label typed in two ways is one task, or it would weigh twice in the mean.
        labels: dict[str, str] = {}
        samples = [replace(x, task=labels.setdefault(label(x.task), x.task)) for x in samples]
        asked = None if self.tasks is None else list(map(str, listed(self.tasks)))
        tasks = chosen_tasks(self.name, asked, labels.values())
        return [sample for sample in samples if sample.task in tasks]

    def _unpacked(self, row: DataRow) -> Iterator[DataRow]:
        """The questions of a SQuAD file, or the row itself."""
        names = list(row.fields)
        if isinstance(row.fields.get("data"), list) and not self._columns.recognised(names):
            for item in row.rows("data"):
                yield from self._unpacked(item)
        elif _is_article(row) and "question" not in map(key, names):
            words = math.inf if self.whole_articles else self.section_words or 0
            yield from _article_questions(row, words)
        else:
            yield row

    def _check_chat_columns(self, rows: list[DataRow], values: list[dict[str, Any]]) -> None:
        """Beside plain text, such a column may as well tell how the data was made."""
        if any(isinstance(own.get("context"), list) for own in values):
            return
        for field in ("system_prompt", "tools"):
            row = next((row for row, own in zip(rows, values, strict=True) if own.get(field)), None)
            if row is not None and not self._columns.is_named(field):
                [(name, _)] = self._columns.filled(row, field)
                raise row.error(
                    f"the column {name!r} may be meant for the prompt. To use it, set "
                    f"'benchmark.columns.{field}={name}'. To ignore it, set "
                    f"benchmark.columns.{field}=false"
                )

    def _check_lost_choices(self, rows: list[DataRow], values: list[dict[str, Any]]) -> None:
        """Among multiple-choice questions, a letter that the prompt lacks is no written answer."""
        if not any(own.get("choices") for own in values):
            return
        for row, own in zip(rows, values, strict=True):
            for answer in () if "choices" in own else own.get("answer", ()):
                prompt = f"{own.get('context')} {own.get('question')}"
                if re.fullmatch("[A-J]", answer) and not re.search(rf"\b{answer}\b", prompt):
                    raise row.error(
                        f"the answer {answer} names a choice, but the row has none. Fill them in, "
                        "or write [] there to have the model write this answer"
                    )

    def _resolve_choices(self, rows: list[DataRow], values: list[dict[str, Any]]) -> None:
        """Replace each answer to a multiple-choice question by the right choice's text."""
        places = [i for i, own in enumerate(values) if own.get("choices") and own.get("answer")]
        questions = [(rows[i], values[i]["choices"], values[i]["answer"]) for i in places]
        rights = choices.right_choices(questions, self.answer_format)
        for place, texts in zip(places, rights, strict=True):
            values[place]["answer"] = texts

    def _sample(self, row: DataRow, values: dict[str, Any]) -> Sample:
        context, question = self._prompt(row, values)
        sample = Sample(
            id=values.get("id", ""),
            task=values.get("task", "file"),
            context=context,
            question=question,
            references=values.get("answer", []),
            answer_prefix=values.get("answer_prefix", ""),
            max_new_tokens=values.get("max_new_tokens", self.max_new_tokens),
            use_chat_template=self.use_chat_template,
            details={"metric": self.metric},
            tools=values.get("tools") or (),
        )
        if (sample.messages or sample.tools) and not self.use_chat_template:
            raise row.error(
                "messages, a system prompt and tools need the chat template, but "
                "benchmark.use_chat_template is false"
            )
        if values.get("choices"):
            return replace(sample, choices=values["choices"].texts, max_new_tokens=0, details={})
        return sample

    def _prompt(self, row: DataRow, values: dict[str, Any]) -> tuple[Any, str]:
        """The context, as text or as messages, and the question that follows it."""
        context = values.get("context", "")
        question = values.get("question", "" if self.question is None else str(self.question))
        if not context and not (values.get("choices") and question):
            raise self._missing(row, "context")
        said = [{"role": "user", "content": context}] if context else []
        try:
            messages = with_system_prompt(
                context if isinstance(context, list) else said,
                values.get("system_prompt"),
                "the context",
            )
        except ValueError as error:
            raise row.error(str(error)) from None
        ends_with_user = bool(messages) and messages[-1]["role"] == "user"
        if question:
            question = "\n\n" * ends_with_user + question
        elif isinstance(context, list) and ends_with_user and len(messages) > 1:
            question = messages.pop()["content"]
            question = "\n\n" * (messages[-1]["role"] == "user") + question
        elif messages and messages[-1]["role"] == "assistant":
            raise row.error(
                "the question is missing, and the conversation ends with a reply. Move that reply "
                "to the answer's column. Or give a question, in a column or as benchmark.question"
            )
        elif "question" not in self._columns.unused:
            raise self._missing(row, "question")
        return context if messages == said else messages, question

    def _missing(self, row: DataRow, field: str) -> ValueError:
        filled = [name for name, x in row.fields.items() if not is_blank(x)]
        others = ", or give benchmark.question. To ask none, set benchmark.columns.question=false"
        return row.error(
            f"the {field} is missing. The row has: {', '.join(filled)}. Fill it in, or name its "
            f"column as benchmark.columns.{field}{others * (field == 'question')}"
        )


def _is_article(row: DataRow) -> bool:
    """Whether the row is in SQuAD's layout."""
    paragraphs = row.values("paragraphs") if "paragraphs" in row else [None]
    return all(isinstance(x, Mapping) and "context" in x for x in paragraphs[:1])


def _article_questions(article: DataRow, words: float) -> Iterator[DataRow]:
    """A question's context is its paragraph, and its neighbours as far as they fit in `words`."""
    for section in _sections(article.rows("paragraphs"), words):
        context = "\n\n".join(paragraph.text("context").strip() for paragraph in section)
        for item in (item for paragraph in section for item in paragraph.rows("qas")):
            yield DataRow(item.place, {**article.pick("title"), **item.fields, "context": context})


def _sections(paragraphs: list[DataRow], words: float) -> Iterator[list[DataRow]]:
    section: list[DataRow] = []
    used = 0
    for paragraph in paragraphs:
        own = len(paragraph.text("context").split())
        if section and used + own > words:
            yield section
            section, used = [], 0
        section.append(paragraph)
        used += own
    yield section
