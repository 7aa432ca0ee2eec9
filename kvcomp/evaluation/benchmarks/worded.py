"""Published benchmarks whose raw rows carry no prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.benchmarks import wording
from kvcomp.evaluation.benchmarks.published import Published, is_prepared, prepared
from kvcomp.evaluation.benchmarks.row import Row


@dataclass(kw_only=True)
class Worded(Published):
    """A benchmark whose raw rows carry no prompt."""

    _OWN_PROMPTS: ClassVar[Mapping[str, str]]
    _DOCUMENT_FIELDS: ClassVar[tuple[str, ...]] = ("context",)

    prompts: str | None = None  # a file of templates; None: kvcomp's own wording

    @cached_property
    def _templates(self) -> Mapping[str, str]:
        if self.prompts is None:
            return self._OWN_PROMPTS
        return wording.read_prompts(Path(self.prompts).expanduser(), self._tasks)

    def _worded(self, task: str, row: Row, **fields: str) -> Sample:
        """A sample with its prompt, and as yet no references."""
        names = [x for x in [task, *self._data_names(task)] if x in self._templates]
        if not names:
            raise ValueError(f"{self.prompts} has no prompt for {task}.")
        try:
            prompt = wording.fill(self._templates[names[0]], fields, self._DOCUMENT_FIELDS)
        except ValueError as error:
            raise row.error(str(error)) from None
        source = "kvcomp" if self.prompts is None else "prompts"
        return Sample("", task, *prompt, references=[], details={"wording": source})

    def _prepared(self, task: str, row: Row) -> Sample | None:
        if self.prompts is not None and is_prepared(row):
            raise row.error("the row carries its own prompt, so benchmark.prompts cannot apply")
        return prepared(task, row) if is_prepared(row) else None
