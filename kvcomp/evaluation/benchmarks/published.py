"""What the published benchmarks share: where rows come from, their wording, and truncation."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from kvcomp.evaluation.benchmark import Benchmark, Sample
from kvcomp.evaluation.benchmarks import sources, wording
from kvcomp.evaluation.benchmarks.formats import record_rows
from kvcomp.evaluation.benchmarks.length import Meter
from kvcomp.evaluation.benchmarks.options import check_choice, check_positive, chosen_tasks
from kvcomp.evaluation.benchmarks.row import Row
from kvcomp.evaluation.benchmarks.selection import drawn
from kvcomp.evaluation.benchmarks.truncation import Rule, cut_middle, fitted, with_cue
from kvcomp.evaluation.metrics.registry import BENCHMARKS, check_metrics

_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Published(Benchmark):
    """A subclass says how a row becomes samples."""

    path: str  # a data set on the hub, a folder or a file
    revision: str | None = None
    tasks: str | Sequence[str] | None = None
    max_new_tokens: int | None = None  # None: each task's official budget
    max_prompt_tokens: int | None = None  # None: what the model's limit leaves

    @abstractmethod
    def _parse(self, task: str, row: Row) -> Iterable[Sample]:
        """The row's samples. Their ids are filled in afterwards."""

    def _load(self, tasks: list[str]) -> Iterator[tuple[str | None, Row]]:
        """Rows through `datasets`, with their task unless they name it themselves."""
        for task in tasks:
            for row in self._dataset(self._data_names(task)[0]):
                yield task, row

    def _data_names(self, task: str) -> list[str]:
        """What configs and files call a task."""
        return [task]

    def _rule(self) -> Rule | str:
        return cut_middle

    def _metric(self) -> str | None:
        return None

    def check(self) -> None:
        for name in ("max_new_tokens", "max_prompt_tokens"):
            if getattr(self, name) is not None:
                check_positive(f"benchmark.{name}", getattr(self, name))
        check_metrics(self.name, self._tasks, self._metric())
        _ = self._all  # reading the rows validates them

    def samples(
        self,
        tokenizer: Any,
        max_length: int | None = None,
        limit: int | None = None,
        seed: int = 0,
        query_aware: bool = False,
    ) -> list[Sample]:
        self.check()
        chosen, siblings, meter = drawn(self._all, limit, seed), self._all, Meter(tokenizer)
        if query_aware:
            chosen, siblings = [with_cue(sample, meter) for sample in chosen], []
        return fitted(chosen, siblings, meter, max_length, self.max_prompt_tokens, self._rule())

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
            _log.warning(
                "%s: these rows carry no prompt, so kvcomp words its own. To compare with "
                "published scores, give the official prompts as benchmark.prompts.",
                self.name,
            )
        return samples

    def _numbered(self, rows: Iterable[tuple[str, Row]]) -> list[Sample]:
        samples, counts = [], Counter[str]()
        contexts: dict[str, str] = {}  # each is held once
        metric = {"metric": self._metric()} if self._metric() else {}
        for task, row in rows:
            for sample in self._parse(task, row):
                sample = replace(
                    sample,
                    id=f"{task}-{counts[task]}",
                    context=contexts.setdefault(sample.context, sample.context),
                    max_new_tokens=self.max_new_tokens or sample.max_new_tokens,
                    details={**sample.details, **metric},
                )
                samples.append(sample)
                counts[task] += 1
        return samples

    def _rows(self) -> Iterator[tuple[str, Row]]:
        valid = list(BENCHMARKS[self.name])
        aliases = {name: task for task in valid for name in [task, *self._data_names(task)]}
        for task, row in self._read(aliases):
            if task is None and "task" not in row and "dataset" not in row:
                raise row.error("its task is not named. Set benchmark.tasks to the file's one task")
            task = task or row.text("task", "dataset")
            check_choice(f"task in {row.place}:", aliases.get(task, task), valid)
            if aliases[task] in self._tasks:
                yield aliases[task], row

    def _read(self, aliases: Mapping[str, str]) -> Iterator[tuple[str | None, Row]]:
        local = sources.local_path(str(self.path))
        if local is not None and local.is_file():
            named = sources.task_in_name(local, list(aliases))
            task = self._tasks[0] if len(self._tasks) == 1 else named
            for row in record_rows(local):
                own = row.cells.get("dataset") or row.cells.get("task")
                yield own if str(own) in aliases else task, row
            return
        files = {}
        if local is not None:
            tasks = BENCHMARKS[self.name]
            files = {x: sources.task_file(local, [*self._data_names(x), x]) for x in tasks}
        if not any(files.values()):
            yield from self._load(self._tasks)
            return
        for task in self._tasks:
            if file := files[task]:
                yield from ((task, row) for row in record_rows(file))

    def _dataset(self, config: str | None, split: str = "test") -> Iterator[Row]:
        path = str(sources.local_path(str(self.path)) or self.path)
        return sources.dataset_rows(path, name=config, split=split, revision=self.revision)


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


def is_prepared(row: Row) -> bool:
    return "answer_prefix" in row.cells and "question" in row.cells


def prepared(task: str, row: Row) -> Sample:
    """A row of a prepared copy, whose context and question hold the prompt's wording."""
    return Sample(
        id="",
        task=task,
        context=row.text("context"),
        question=row.text("question"),
        answer_prefix=row.cells["answer_prefix"] or "",
        references=[],
        details={"wording": "data"},
    )


def option_fields(row: Row) -> dict[str, str]:
    options = row.values("options")
    if len(options) != 4:
        raise row.error(f"a choice needs 4 options; got {len(options)}")
    return {f"OPTION_{x}": str(option) for x, option in zip("ABCD", options, strict=True)}


def choice_labels(row: Row) -> list[str]:
    """The right option's text and its letter."""
    answers, options = row.values("answer"), row.values("options")
    if not answers or answers[0] not in options:
        raise row.error(f"the answer {answers} is not one of the options")
    return [answers[0], "ABCD"[options.index(answers[0])]]
