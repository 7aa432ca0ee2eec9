"""RULER (arXiv 2404.06654), from a prepared copy or from its generator's files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.metrics import Details, Metric, best, contains, share_found
from kvcomp.evaluation.benchmarks.published import Published, is_prepared, prepared
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.data.rows import DataRow

_OPENINGS = {"niah": r"What (?:is|are all) the special", "qa": r"Answer the question based"}


def _cleaned(prediction: str) -> str:
    return re.sub(r"[\x00-\x1f]", "\n", prediction.strip())


def _all(prediction: str, references: Sequence[Any], details: Details) -> float:
    return share_found(_cleaned(prediction), references)


_ALL = {"match": Metric(_all)}
MATCH_ANY = {"match": best(lambda prediction, reference: contains(_cleaned(prediction), reference))}
_NEEDLES = [f"{kind}_{level}" for kind in ("single", "multikey") for level in (1, 2, 3)]
_TASKS = {
    **{f"niah_{x}": Task(_ALL, 128) for x in [*_NEEDLES, "multivalue", "multiquery"]},
    "vt": Task(_ALL, 30),
    "cwe": Task(_ALL, 120),
    "fwe": Task(_ALL, 50),
    "qa_1": Task(MATCH_ANY, 32),
    "qa_2": Task(MATCH_ANY, 32),
}


@dataclass(kw_only=True)
class Ruler(Published):
    name = "ruler"
    TASKS = _TASKS

    path: str = "simonjegou/ruler"
    length: int = 4096  # the copy's config

    def _load(self, tasks: list[str]) -> Iterator[tuple[str | None, DataRow]]:
        return ((None, row) for row in self._dataset(str(self.length)))

    def _rule(self) -> str:
        return "RULER is never truncated: choose a shorter benchmark.length."

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        sample = prepared(task, row) if is_prepared(row) else _split(task, row)
        yield replace(sample, references=row.values("answer", "outputs"))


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
