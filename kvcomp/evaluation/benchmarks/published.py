"""What the published benchmarks share: where rows come from, and truncation."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.benchmarks.built_in import BuiltIn
from kvcomp.evaluation.benchmarks.data_row import DataRow
from kvcomp.evaluation.benchmarks.formats import record_rows
from kvcomp.evaluation.benchmarks.selection import drawn
from kvcomp.evaluation.benchmarks.sources import (
    UnloadableConfig,
    dataset_rows,
    local_path,
    task_file,
    task_in_name,
)
from kvcomp.evaluation.benchmarks.truncation import Rule, cut_middle, fitted_to
from kvcomp.evaluation.metrics.registry import BENCHMARKS, find_metric
from kvcomp.evaluation.options import check_choice, check_positive, chosen_tasks

_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Published(BuiltIn):
    """A subclass says how a row becomes samples."""

    path: str  # a data set on the hub, a folder or a file
    revision: str | None = None
    tasks: str | Sequence[str] | None = None
    max_new_tokens: int | None = None  # None: each task's official budget
    max_prompt_tokens: int | None = None  # None: what the model's limit leaves

    @abstractmethod
    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        """The row's samples. Their ids are filled in afterwards."""

    def _load(self, tasks: list[str]) -> Iterator[tuple[str | None, DataRow]]:
        """Rows through `datasets`, with their task unless they name it themselves."""
        failed: dict[str, UnloadableConfig] = {}
        for task in tasks:
            try:
                for row in self._dataset(self._data_names(task)[0]):
                    yield task, row
            except UnloadableConfig as error:
                failed[task] = error
        if failed:
            first, loaded = next(iter(failed.values())), [x for x in tasks if x not in failed]
            advice = (
                f"\nTo go on without {', '.join(failed)}, "
                f"give 'benchmark.tasks=[{','.join(loaded)}]'."
            )
            raise ValueError(f"{first}{advice if loaded else ''}") from first

    def _data_names(self, task: str) -> list[str]:
        """What configs and files call a task."""
        return [task]

    def _rule(self) -> Rule | str:
        return cut_middle

    def _metric(self) -> str | None:
        return None

    def check(self) -> None:
        for name in ("max_new_tokens", "max_prompt_tokens"):
            check_positive(f"benchmark.{name}", getattr(self, name), optional=True)
        self._check_metric(self._tasks, self._metric())
        _ = self._all  # reading the rows validates them

    def _samples(
        self,
        tokenizer: Any,
        max_length: int | None,
        limit: int | None,
        seed: int,
        query_aware: bool,
    ) -> list[Sample]:
        chosen, limits = drawn(self._all, limit, seed), (max_length, self.max_prompt_tokens)
        return fitted_to(tokenizer, chosen, self._all, query_aware, *limits, self._rule())

    def all_samples(self) -> Sequence[Sample]:
        return self._all

    @cached_property
    def _tasks(self) -> list[str]:
        return chosen_tasks(self.name, self.tasks, BENCHMARKS[self.name])

    @cached_property
    def _all(self) -> list[Sample]:
        samples = self._numbered(self._rows())
        found = {sample.task for sample in samples}
        if missing := [task for task in self._tasks if task not in found]:
            if self.tasks is not None or not found:
                raise ValueError(f"{self.path} has no rows of {self.name} {', '.join(missing)}.")
            _log.info("%s has no rows of %s.", self.path, ", ".join(missing))
        if any(sample.details.get("wording") == "kvcomp" for sample in samples):
            _log.info(
                "%s: these rows carry no prompt, so kvcomp words its own, and tables say so. "
                "benchmark.prompts takes a file of other prompts.",
                self.name,
            )
        return samples

    def _numbered(self, rows: Iterable[tuple[str, DataRow]]) -> list[Sample]:
        samples, counts = [], Counter[str]()
        contexts: dict[str, str] = {}  # each is held once
        metric = {"metric": self._metric()} if self._metric() else {}
        reads_prefix = {x: find_metric(self.name, x, None).reads_prefix for x in self._tasks}
        for task, row in rows:
            for sample in self._parse(task, row):
                details = {**sample.details, **metric}
                if sample.answer_prefix and reads_prefix[task]:
                    details["answer_prefix"] = sample.answer_prefix
                sample = replace(
                    sample,
                    id=f"{task}-{counts[task]}",
                    context=contexts.setdefault(sample.context, sample.context),
                    max_new_tokens=self.max_new_tokens or sample.max_new_tokens,
                    details=details,
                )
                samples.append(sample)
                counts[task] += 1
        return samples

    def _rows(self) -> Iterator[tuple[str, DataRow]]:
        valid = list(BENCHMARKS[self.name])
        aliases = {name: task for task in valid for name in [task, *self._data_names(task)]}
        for task, row in self._read(aliases):
            if task is None and "task" not in row and "dataset" not in row:
                raise row.error("its task is not named. Set benchmark.tasks to the file's one task")
            task = task or row.text("task", "dataset")
            check_choice(f"task in {row.place}:", aliases.get(task, task), valid)
            if aliases[task] in self._tasks:
                yield aliases[task], row

    def _read(self, aliases: Mapping[str, str]) -> Iterator[tuple[str | None, DataRow]]:
        local = local_path(str(self.path))
        if local is not None and local.is_file():
            named = task_in_name(local, list(aliases))
            task = self._tasks[0] if len(self._tasks) == 1 else named
            for row in record_rows(local):
                own = row.fields.get("dataset") or row.fields.get("task")
                yield own if str(own) in aliases else task, row
            return
        files = {}
        if local is not None:
            tasks = BENCHMARKS[self.name]
            files = {x: task_file(local, [*self._data_names(x), x]) for x in tasks}
        if not any(files.values()):
            yield from self._load(self._tasks)
            return
        for task in self._tasks:
            if file := files[task]:
                yield from ((task, row) for row in record_rows(file))

    def _dataset(self, config: str | None, split: str = "test") -> Iterator[DataRow]:
        path = str(local_path(str(self.path)) or self.path)
        return dataset_rows(path, name=config, split=split, revision=self.revision)


def is_prepared(row: DataRow) -> bool:
    return "answer_prefix" in row.fields and "question" in row.fields


def prepared(task: str, row: DataRow) -> Sample:
    """A row of a prepared copy, whose context and question hold the prompt's wording."""
    return Sample(
        id="",
        task=task,
        context=row.text("context"),
        question=row.text("question"),
        answer_prefix=row.fields["answer_prefix"] or "",
        references=[],
        details={"wording": "data"},
    )
