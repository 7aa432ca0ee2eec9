"""RULER (arXiv 2404.06654), from a prepared copy or from its generator's files."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.published import Published, is_prepared, prepared
from kvcomp.evaluation.data.rows import DataRow

_NEW_TOKENS = {"niah": 128, "vt": 30, "cwe": 120, "fwe": 50, "qa": 32}
_OPENINGS = {"niah": r"What (?:is|are all) the special", "qa": r"Answer the question based"}


def new_tokens(task: str) -> int:
    return _NEW_TOKENS[task.partition("_")[0]]


@dataclass(kw_only=True)
class Ruler(Published):
    name = "ruler"

    path: str = "simonjegou/ruler"
    length: int = 4096  # the copy's config

    def _load(self, tasks: list[str]) -> Iterator[tuple[str | None, DataRow]]:
        return ((None, row) for row in self._dataset(str(self.length)))

    def _rule(self) -> str:
        return "RULER is never truncated: choose a shorter benchmark.length."

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        sample = prepared(task, row) if is_prepared(row) else _split(task, row)
        references = row.values("answer", "outputs")
        yield replace(sample, references=references, max_new_tokens=new_tokens(task))


def _split(task: str, row: DataRow) -> Sample:
    text, family = row.text("input"), task.partition("_")[0]
    # The last opening, since a solved example has one too.
    starts = [found.start() for found in re.finditer(_OPENINGS.get(family, "Question:"), text)]
    if not starts:
        raise row.error(f"'input' has no question of the task {task}")
    context, question = text[: starts[-1]], text[starts[-1] :]
    if "answer_prefix" in row:
        prefix = row.text("answer_prefix")
    else:  # older files end the input with it
        end = question.find("?") + 1 if family == "niah" else question.rfind("Answer:")
        question, prefix = (question[:end], question[end:]) if end > 0 else (question, "")
    return Sample(
        id="",
        task=task,
        context=context,
        question=question.rstrip(" ") + " ",
        answer_prefix=prefix.lstrip(" "),
        references=[],
        details={"wording": "data"},
    )
