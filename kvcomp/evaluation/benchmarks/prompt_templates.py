"""Prompt templates, for the benchmarks whose data has no prompts.

A value that goes into a template is never read as a template itself.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import Formatter
from typing import ClassVar

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.benchmarks.data_row import DataRow
from kvcomp.evaluation.benchmarks.published import Published, is_prepared, prepared
from kvcomp.text_files import read_text

_DOLLAR_FIELDS = {
    "$DOC$": "{context}",
    "$Q$": "{question}",
    **{f"$C_{letter}$": f"{{OPTION_{letter}}}" for letter in "ABCD"},
}
OPTIONS = "A. {OPTION_A}\nB. {OPTION_B}\nC. {OPTION_C}\nD. {OPTION_D}"


@dataclass(kw_only=True)
class Templated(Published):
    """A published benchmark whose raw rows carry no prompt, so each task has a template."""

    _OWN_PROMPTS: ClassVar[Mapping[str, str]]
    _DOCUMENT_FIELDS: ClassVar[tuple[str, ...]] = ("context",)

    prompts: str | None = None  # a file of templates; None: kvcomp's own wording

    @cached_property
    def _templates(self) -> Mapping[str, str]:
        if self.prompts is None:
            return self._OWN_PROMPTS
        return _read_prompts(Path(self.prompts).expanduser(), self._tasks)

    def _from_template(self, task: str, row: DataRow, **fields: str) -> Sample:
        """A sample with its prompt, and as yet no references."""
        names = [x for x in [task, *self._data_names(task)] if x in self._templates]
        if not names:
            raise ValueError(f"{self.prompts} has no prompt for {task}.")
        try:
            prompt = _fill(self._templates[names[0]], fields, self._DOCUMENT_FIELDS)
        except ValueError as error:
            raise row.error(str(error)) from None
        source = "kvcomp" if self.prompts is None else "prompts"
        return Sample("", task, *prompt, references=[], details={"wording": source})

    def _prepared(self, task: str, row: DataRow) -> Sample | None:
        if self.prompts is not None and is_prepared(row):
            raise row.error("the row carries its own prompt, so benchmark.prompts cannot apply")
        return prepared(task, row) if is_prepared(row) else None


def _read_prompts(path: Path, tasks: list[str]) -> dict[str, str]:
    """A JSON object of templates by task, or a text file with one template for all."""
    if not path.is_file():
        raise FileNotFoundError(f"benchmark.prompts: there is no file at {path.absolute()}.")
    text = read_text(path)
    if path.suffix.lower() != ".json":
        if "$DOC$" in text:  # as LongBench-v2 writes its fields
            text = text.replace("{", "{{").replace("}", "}}")
            for theirs, ours in _DOLLAR_FIELDS.items():
                text = text.replace(theirs, ours)
        return dict.fromkeys(tasks, text)
    try:
        prompts = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if not isinstance(prompts, dict) or not all(isinstance(x, str) for x in prompts.values()):
        raise ValueError(f"{path} must be one JSON object that gives each task a template.")
    return prompts


def _fill(template: str, fields: Mapping[str, str], documents: tuple[str, ...]) -> tuple[str, str]:
    """The prompt up to the end of the document, which is one of `documents`; and the rest."""
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"the prompt is malformed ({error}). Write a brace twice") from None
    pieces, end = [], None
    for text, name, _, _ in parts:
        if name is not None and name not in fields:
            known = ", ".join(f"{{{field}}}" for field in fields)
            raise ValueError(f"the prompt has the field {{{name}}}, and the row gives {known}")
        pieces += [text, "" if name is None else fields[name]]
        if name in documents:
            end = len(pieces)
    if end is None:
        raise ValueError(f"the prompt has no {{{documents[0]}}}")
    return "".join(pieces[:end]), "".join(pieces[end:])
