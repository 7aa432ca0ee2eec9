"""What the published benchmarks share: where their rows and their prompts come from."""

import json
import logging
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from string import Formatter
from typing import Any, ClassVar

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.built_in import Draw, Questions
from kvcomp.evaluation.benchmarks.lengths import Rule, cut_middle
from kvcomp.evaluation.benchmarks.registry import find_metric
from kvcomp.evaluation.data.rows import DataRow, record_rows
from kvcomp.evaluation.option_checks import check_choice, check_positive, chosen_tasks
from kvcomp.files import read_text

log = logging.getLogger(__name__)

_SUFFIXES = (".jsonl", ".json", ".parquet")
OFFLINE_ADVICE = "To work from downloaded files, set benchmark.path to their folder."

_DOLLAR_FIELDS = {
    "$DOC$": "{context}",
    "$Q$": "{question}",
    **{f"$C_{letter}$": f"{{OPTION_{letter}}}" for letter in "ABCD"},
}
OPTIONS = "A. {OPTION_A}\nB. {OPTION_B}\nC. {OPTION_C}\nD. {OPTION_D}"


@dataclass(kw_only=True)
class Published(Questions):
    """A benchmark that reads a data set. A subclass lists its `TASKS`, and defines `_parse`."""

    path: str  # a data set on the hub, a folder or a file
    revision: str | None = None
    tasks: str | Sequence[str] | None = None
    max_new_tokens: int | None = None  # None: each task's official budget
    max_prompt_tokens: int | None = None  # None: what the model's limit leaves

    @abstractmethod
    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        """The row's samples. Their ids and their task's budget are filled in afterwards."""

    def _load(self, tasks: list[str]) -> Iterator[tuple[str | None, DataRow]]:
        """Rows through `datasets`, with their task unless they name it themselves."""
        failed: dict[str, _UnloadableConfig] = {}
        for task in tasks:
            try:
                for row in self._dataset(self._data_names(task)[0]):
                    yield task, row
            except _UnloadableConfig as error:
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
        """How a context that is too long is cut; or the advice with which it is refused."""
        return cut_middle

    def _metric(self) -> str | None:
        """The one that the user has chosen, where tasks have several."""
        return None

    def check(self) -> None:
        for name in ("max_new_tokens", "max_prompt_tokens"):
            check_positive(f"benchmark.{name}", getattr(self, name), optional=True)
        self._check_metric(self._tasks, self._metric())
        _ = self._all  # reading the rows validates them

    def _samples(self, draw: Draw) -> list[Sample]:
        return draw.out_of(self._all, self.max_prompt_tokens, self._rule())

    def all_samples(self) -> Sequence[Sample]:
        return self._all

    @cached_property
    def _tasks(self) -> list[str]:
        return chosen_tasks(self.name, self.tasks, self.TASKS)

    @cached_property
    def _all(self) -> list[Sample]:
        samples = self._numbered(self._rows())
        found = {sample.task for sample in samples}
        if missing := [task for task in self._tasks if task not in found]:
            if self.tasks is not None or not found:
                tasks = f" {', '.join(missing)}" * (len(self.TASKS) > 1)
                raise ValueError(f"{self.path} has no rows of {self.name}{tasks}.")
            log.info("%s has no rows of %s.", self.path, ", ".join(missing))
        if any(sample.details.get("wording") == "kvcomp" for sample in samples):
            log.info(
                "%s: these rows carry no prompt, so kvcomp words its own, and tables say so.%s",
                self.name,
                " benchmark.prompts takes a file of other prompts." * isinstance(self, Templated),
            )
        return samples

    def _numbered(self, rows: Iterable[tuple[str, DataRow]]) -> list[Sample]:
        samples, counts = [], Counter[str]()
        contexts: dict[str, str] = {}  # each is held once
        metric = {"metric": self._metric()} if self._metric() else {}
        reads_prefix = {x: find_metric(self.name, x, None).reads_prefix for x in self._tasks}
        for task, row in rows:
            budget = self.max_new_tokens or self.TASKS[task].max_new_tokens
            for sample in self._parse(task, row):
                details = {**sample.details, **metric}
                if sample.answer_prefix and reads_prefix[task]:
                    details["answer_prefix"] = sample.answer_prefix
                sample = replace(
                    sample,
                    id=f"{task}-{counts[task]}",
                    context=contexts.setdefault(sample.context, sample.context),
                    max_new_tokens=budget or sample.max_new_tokens,
                    details=details,
                )
                samples.append(sample)
                counts[task] += 1
        return samples

    def _rows(self) -> Iterator[tuple[str, DataRow]]:
        aliases = {name: task for task in self.TASKS for name in [task, *self._data_names(task)]}
        for task, row in self._read(aliases):
            if task is None and "task" not in row and "dataset" not in row:
                raise row.error("its task is not named. Set benchmark.tasks to the file's one task")
            task = task or row.text("task", "dataset")
            check_choice(f"task in {row.place}:", aliases.get(task, task), self.TASKS)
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
            files = {x: _task_file(local, [*self._data_names(x), x]) for x in self.TASKS}
        if not any(files.values()):
            yield from self._load(self._tasks)
            return
        for task in self._tasks:
            if file := files[task]:
                yield from ((task, row) for row in record_rows(file))

    def _dataset(self, config: str | None, split: str = "test") -> Iterator[DataRow]:
        path = str(local_path(str(self.path)) or self.path)
        return _dataset_rows(path, name=config, split=split, revision=self.revision)


@dataclass(kw_only=True)
class Templated(Published):
    """A published benchmark whose raw rows carry no prompt, so each task has a template.

    `details["wording"]` is "data" for a row that carries its prompt after all, "prompts" for a
    template from the user's file, and "kvcomp" for one of kvcomp's own.
    """

    _DOCUMENT_FIELDS: ClassVar[tuple[str, ...]] = ("context",)

    prompts: str | None = None  # a file of templates; None: kvcomp's own wording

    @cached_property
    def _templates(self) -> Mapping[str, str]:
        if self.prompts is None:
            return {name: task.prompt for name, task in self.TASKS.items() if task.prompt}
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
    """The prompt up to the end of the document, which is one of `documents`; and the rest.

    A value that goes into a template is never read as a template itself.
    """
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


class _UnloadableConfig(ValueError):
    """`datasets` refused a config or a split, which the data set's others may not share."""


def local_path(path: str) -> Path | None:
    """None if the path can only be a data set's name on the hub."""
    local = Path(path).expanduser()
    if local.exists():
        return local
    if path.startswith(("/", ".", "~")) or path.count("/") != 1 or path.endswith(_SUFFIXES):
        raise FileNotFoundError(f"benchmark.path: there is nothing at {local.absolute()}.")
    return None


def _task_file(folder: Path, names: Sequence[str]) -> Path | None:
    """Where the official downloads and generators put a task's rows."""
    stems = (stem for name in names for stem in (name, f"{name}/validation"))
    files = (folder / f"{stem}{suffix}" for stem in stems for suffix in _SUFFIXES)
    return next(filter(Path.is_file, files), None)


def task_in_name(path: Path, tasks: Sequence[str]) -> str | None:
    for name in (path.stem, path.absolute().parent.name):
        if named := [x for x in tasks if re.search(rf"(?<![a-z0-9]){x}(?![a-z0-9])", name)]:
            return max(named, key=len)
    return None


def _dataset_rows(source: str, **arguments: Any) -> Iterator[DataRow]:
    import datasets

    label = " ".join(filter(None, [source, arguments.get("name")]))
    try:
        rows = datasets.load_dataset(path=source, **arguments)
    except Exception as error:  # its errors share no base class
        kind = _UnloadableConfig if isinstance(error, ValueError) else ValueError
        raise kind(
            f"Could not load {label} through `datasets`: {error}\n{OFFLINE_ADVICE}"
        ) from error
    for number, fields in enumerate(rows, 1):
        yield DataRow(f"{label}, row {number}", fields)
