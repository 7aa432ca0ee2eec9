"""A user's own questions, from JSONL, JSON, CSV, Parquet, SQuAD or plain text."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.benchmarks import field_values, formats, squad
from kvcomp.evaluation.benchmarks.built_in import BuiltIn
from kvcomp.evaluation.benchmarks.data_row import DataRow
from kvcomp.evaluation.benchmarks.selection import drawn
from kvcomp.evaluation.benchmarks.truncation import Rule, cut_end, cut_middle, fitted_to
from kvcomp.evaluation.metrics.registry import check_metrics
from kvcomp.evaluation.options import check_choice, check_positive, chosen_tasks, listed
from kvcomp.text_files import read_text

_log = logging.getLogger(__name__)

_READERS: dict[str, Callable[[Any], Any]] = {
    "context": field_values.as_context,
    "question": lambda value: field_values.as_text(value).strip(),
    "answer": field_values.as_answers,
    "answer_prefix": field_values.as_text,
    "task": lambda value: field_values.as_text(value).strip(),
    "max_new_tokens": field_values.as_count,
    "id": lambda value: field_values.as_text(value).strip(),
}
_TABLES, _TEXTS = (".csv", ".tsv"), (".txt", ".md")
_RECORDS = (".jsonl", ".ndjson", ".json", ".parquet")
_RULES: dict[str, Rule] = {"middle": cut_middle, "end": cut_end}
_EXCEL_CELL = 32_767


@dataclass(kw_only=True)
class File(BuiltIn):
    name = "file"

    path: str
    columns: Mapping[str, str | None] | None = None  # our name -> the file's
    encoding: str | None = None
    quotes: bool = True  # False: in a table, a quote mark is plain text
    question: str | None = None  # for rows that have none
    tasks: str | Sequence[str] | None = None
    metric: str = "f1"
    max_new_tokens: int = 50  # for rows that have none
    use_chat_template: bool = True
    truncation: str | None = None  # middle or end; None refuses a context that is too long
    max_prompt_tokens: int | None = None
    whole_articles: bool = False  # SQuAD: a question's context is its article, not its paragraph
    section_words: int | None = None  # or a run of its paragraphs, of up to this many words

    def check(self) -> None:
        check_metrics(self.name, ["file"], self.metric)
        check_positive("benchmark.max_new_tokens", self.max_new_tokens)
        for name in ("max_prompt_tokens", "section_words"):
            check_positive(f"benchmark.{name}", getattr(self, name), optional=True)
        if self.truncation is not None:
            check_choice("truncation", self.truncation, _RULES)
        if not isinstance(self.quotes, bool):
            raise ValueError(f"benchmark.quotes must be true or false; got {self.quotes!r}.")
        for name in self.columns or {}:
            check_choice("column", name, _READERS)
        if not self._all:
            raise ValueError(f"{self.path} has no rows.")

    def _samples(
        self,
        tokenizer: Any,
        max_length: int | None,
        limit: int | None,
        seed: int,
        query_aware: bool,
    ) -> list[Sample]:
        if unlabelled := sum(not sample.references for sample in self._all):
            _log.warning(
                f"{unlabelled} of {len(self._all)} rows of {self.path} have no answer, and get no "
                f"score. Its columns: {', '.join(self._columns)}. "
                "benchmark.columns.answer names another."
            )
        chosen, limits = drawn(self._all, limit, seed), (max_length, self.max_prompt_tokens)
        rule = _RULES.get(self.truncation or "", "Set benchmark.truncation to middle or end.")
        return fitted_to(tokenizer, chosen, self._all, query_aware, *limits, rule)

    @cached_property
    def _all(self) -> list[Sample]:
        rows = [
            row for row in self._rows() if not all(map(field_values.is_blank, row.fields.values()))
        ]
        if not rows:
            return []
        present = self._columns = list(dict.fromkeys(name for row in rows for name in row.fields))
        for field, name in self._mapped.items():
            if _key(name) not in map(_key, present):
                raise ValueError(
                    f"benchmark.columns.{field} is {name!r}, but the columns of {self.path} are: "
                    f"{', '.join(present)}."
                )
        samples = [self._sample(row) for row in rows]
        if len({sample.id for sample in samples} - {""}) < len(samples):
            samples = [replace(x, id=str(number)) for number, x in enumerate(samples, 1)]
        # A label typed in two ways is one task, or it would weigh twice in the mean.
        labels: dict[str, str] = {}
        samples = [
            replace(x, task=labels.setdefault(field_values.label(x.task), x.task)) for x in samples
        ]
        asked = None if self.tasks is None else list(map(str, listed(self.tasks)))
        tasks = chosen_tasks(self.name, asked, labels.values())
        return [sample for sample in samples if sample.task in tasks]

    @cached_property
    def _mapped(self) -> dict[str, str]:
        return {field: str(x) for field, x in (self.columns or {}).items() if x is not None}

    @cached_property
    def _fields(self) -> dict[str, str]:
        """The field that each column fills."""
        usual = {**{field: field for field in _READERS}, "answers": "answer"}
        fields = {_key(name): field for name, field in usual.items() if field not in self._mapped}
        return fields | {_key(name): field for field, name in self._mapped.items()}

    def _rows(self) -> Iterator[DataRow]:
        path = Path(str(self.path)).expanduser()
        suffix = path.suffix.lower()
        if not path.is_file():
            raise FileNotFoundError(f"benchmark.path: there is no file at {path.absolute()}.")
        if suffix in _TABLES:
            wanted = (
                f"a column {self._mapped.get('context', 'context')!r} "
                "(benchmark.columns.context names another)"
            )
            yield from formats.table_rows(
                path, self.encoding, self.quotes, self._recognised, wanted
            )
        elif suffix in _TEXTS:
            yield DataRow(str(path), {"context": read_text(path, self.encoding)})
        elif suffix in _RECORDS:
            for row in formats.record_rows(path, self.encoding):
                yield from self._unpacked(row)
        else:
            raise ValueError(
                f"kvcomp does not read {path.name}. Save it as one of: "
                f"{', '.join(_RECORDS + _TABLES + _TEXTS)}."
            )

    def _recognised(self, header: list[str]) -> int:
        return len({self._fields.get(_key(name)) for name in header if len(name) < 200} - {None})

    def _unpacked(self, row: DataRow) -> Iterator[DataRow]:
        """The questions of a SQuAD file, or the row itself."""
        if isinstance(row.fields.get("data"), list) and not self._recognised(list(row.fields)):
            for item in row.rows("data"):
                yield from self._unpacked(item)
        elif "paragraphs" in row and not any(_key(name) == "question" for name in row.fields):
            words = math.inf if self.whole_articles else self.section_words or 0
            yield from squad.questions(row, words)
        else:
            yield row

    def _sample(self, row: DataRow) -> Sample:
        values = self._values(row)
        if self.question is not None:
            values.setdefault("question", str(self.question))
        for field in ("context", "question"):
            if not values.get(field):
                filled = [name for name, x in row.fields.items() if not field_values.is_blank(x)]
                shared = ", or give benchmark.question" * (field == "question")
                raise row.error(
                    f"the {field} is missing. The row has: {', '.join(filled)}. "
                    f"Fill it in, or name its column as benchmark.columns.{field}{shared}"
                )
        if row.delimiter and len(values["context"]) == _EXCEL_CELL:
            _log.warning(f"{row.place}: the context fills an Excel cell, and may have been cut.")
        return Sample(
            id=values.get("id", ""),
            task=values.get("task", "file"),
            context=values["context"],
            question="\n\n" + values["question"],
            references=values.get("answer", []),
            answer_prefix=values.get("answer_prefix", ""),
            max_new_tokens=values.get("max_new_tokens", self.max_new_tokens),
            use_chat_template=self.use_chat_template,
            details={"metric": self.metric},
        )

    def _values(self, row: DataRow) -> dict[str, Any]:
        values = {}
        for name, value in row.fields.items():
            field = self._fields.get(_key(name))
            if field is None or field_values.is_blank(value):
                continue
            if field in values:
                raise row.error(f"two columns give the {field}. Remove or rename {name.strip()!r}")
            try:
                if row.delimiter and field == "answer":
                    field_values.check_unambiguous(value, row.delimiter)
                if row.delimiter and field == "context":
                    value = field_values.printed_passages(value)
                values[field] = _READERS[field](value)
            except (ValueError, TypeError) as error:
                raise row.error(f"{name!r} {error}") from None
        return values


def _key(name: str) -> str:
    """One spelling for "Max New Tokens", "maxNewTokens" and "max_new_tokens"."""
    return re.sub(r"[\W_]+", "", name).casefold()
