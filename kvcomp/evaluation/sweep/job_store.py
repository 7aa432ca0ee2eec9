"""What a job's folder holds already, what is pending, and the records of what has been done."""

import logging
import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from kvcomp.errors import Failure
from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.results import store
from kvcomp.evaluation.results.columns import STORED_TYPES
from kvcomp.evaluation.results.names import flatten
from kvcomp.evaluation.sweep import identity
from kvcomp.evaluation.sweep.build import FoundSize
from kvcomp.evaluation.sweep.scoring import Scorer
from kvcomp.evaluation.sweep.spec import Job, Outcome
from kvcomp.keys import digest

BASELINE = 0  # its index among a job's presses


@dataclass(frozen=True)
class PendingSample:
    """A question, and the indices of the presses that have yet to answer it."""

    sample: Sample
    presses: tuple[int, ...]
    fidelity: bool
    diagnostics: bool

    @property
    def needed(self) -> tuple[int, ...]:
        """Fidelity and diagnostics compare a cell with the baseline."""
        compares = self.fidelity or self.diagnostics
        return tuple(sorted({BASELINE, *self.presses})) if compares else self.presses


@dataclass
class Result:
    """An answer is reported when it ends, and again with its fidelity and its diagnostics."""

    sample: Sample
    press: int
    answer: dict[str, Any] | None  # the columns of its row: the prediction, and what was measured
    failure: Failure | None = None  # with an answer, it was one of those that failed
    measures: dict[str, Any] = field(default_factory=dict)  # their columns


def context_id(sample: Sample) -> str:
    """Questions with a blank context, such as maths problems, have nothing in common."""
    said = [x for x in sample.messages if x["role"] != "system"]  # which many samples may share
    if said:
        return digest([sample.context, said])
    return digest([sample.context, "" if sample.context.strip() else first_question(sample)])


def seen_question(sample: Sample, query_aware: bool) -> str | None:
    return first_question(sample) if query_aware else None


def by_prefill(samples: Sequence[Sample], query_aware: bool) -> list[list[Sample]]:
    """The samples, in groups that share a prefill."""
    groups = defaultdict(list)
    for x in samples:
        framing = x.use_chat_template, digest([x.messages, x.tools]), x.streamed_chunk_size
        groups[context_id(x), framing, seen_question(x, query_aware)].append(x)
    return list(groups.values())


def first_question(sample: Sample) -> str:
    return sample.history[0][0] if sample.history else sample.question


# ---- A job's dealings with the store: what is still to do, and what has been done.

log = logging.getLogger(__name__)

# The parts of a cell's key that change while the command stays the same.
_CAUSES = {
    "code": "kvcomp's code",
    "versions.torch": "the version of torch",
    "versions.transformers": "the version of transformers",
    "benchmark_version": "the benchmark's version",
    "model.fingerprint": "the model's weights or files",
    "model_edits": "the model's code, hooks or settings",
    "metric_fingerprint": "the metric",
    "benchmark_fingerprint": "the data or the benchmark's code",
    "model.dtype": "the model's dtype",
    "fingerprint": "the press's code or files",
}
_NOT_KEYED = {"versions.kvcomp"}


class Untimed(NamedTuple):
    """What a cell lacks of its cost on a context."""

    press: int
    sample: Sample
    alone: bool  # the cost of one call to the pipeline
    batch_sizes: list[int]


class JobStore:
    def __init__(
        self,
        job: Job,
        cells: list[store.Record],
        samples: Sequence[Sample],
        scorer: Scorer,
        device: torch.device,
    ) -> None:
        self._job, self._cells, self._scorer = job, cells, scorer
        self._digests = {sample.id: identity.sample_digest(sample) for sample in samples}
        self._stored, self._done = store.read_progress(Path(job.out), [x["cell"] for x in cells])
        self._answered: set[tuple[str, str]] = set()
        self._scores: dict[tuple[str, str], float | None] = {}
        self._context_ids: dict[str, str] = {}  # by sample id; each is a digest of a long text
        self._writer = store.Writer(Path(job.out), _environment(device))
        self.outcome = Outcome(cells[0]["cell"])

        _log_reasons(cells, self._stored.cells)
        self._writer.write("cell", [x for x in cells if x["cell"] not in self._stored.cells])
        listing: dict[str, Any] = {
            "setting": cells[0]["setting"],
            "digests": self._digests,
            "complete": False,  # even with no limit, a benchmark may give more under a high one
        }
        if self._stored.note_samples(**listing):
            self._writer.write("samples", [listing])

    def drop_stale(self, draw: Callable[[int | None], Sequence[Sample]]) -> None:
        """Unlist the stored questions that `draw`, which takes a limit, no longer gives."""
        setting = self._cells[0]["setting"]
        stored = self._stored.samples[setting]
        given = dict(self._digests)
        # A higher limit only adds samples, so unchanged data is confirmed without preparing it all.
        for limit in (len(stored), None):
            if stored.keys() <= given.keys():
                break
            try:
                given = {x.id: identity.sample_digest(x) for x in draw(limit)} | given
            except Exception as error:  # on samples that this job was not asked for
                if limit is None:
                    log.warning(f"The stored questions beyond the limit are not checked. {error}")
                    given = stored | given
        kept = {name: digest for name, digest in stored.items() if given.get(name) == digest}
        if len(kept) < len(stored):
            log.warning(
                f"{len(stored) - len(kept)} stored questions are no longer in the data as they "
                "were. Their rows stay on disk, and are left out of the results."
            )
            self._writer.write("samples", [{"setting": setting, "digests": kept, "complete": True}])

    def add_passages(self, samples: Sequence[Sample]) -> None:
        new = [x for x in samples if self._digests[x.id] not in self._stored.passages]
        records = [{"digest": self._digests[x.id], "text": passage_of(x)} for x in new]
        self._writer.write("passage", records)

    def reuse_answers(self, samples: Sequence[Sample]) -> None:
        """Score what was answered under another metric or data, or that a metric failed on."""
        lacking, unscored = {}, set()
        for (press, cell), sample in product(enumerate(self._cells), samples):
            row = self._done.rows.get(self._key(press, sample))
            if row is None or (sample.references and "score" not in row):
                lacking[press, self._digests[sample.id]] = sample
                unscored.update([] if row is None else [cell["cell"]])
        # The job's own cells may be large, and are read only if they hold such a row.
        complete = {cell["cell"] for cell in self._cells} - unscored
        sources = {key: cell for key, cell in self._stored.cells.items() if key not in complete}
        found = _stored_answers(Path(self._job.out), self._cells, sources, lacking)
        for (press, key), answer in found.items():
            result = Result(lacking[press, key], press, answer)
            self.add(result)
            has = {*answer, "score"}  # a metric that has just failed is not tried twice in a run
            self._done.rows[self._key(press, result.sample)] = frozenset(has)
        if found:
            log.info(f"{len(found)} stored answers were scored again, and not generated again.")

    def pending(self, samples: Sequence[Sample]) -> list[PendingSample]:
        setting, work = self._job.setting, []
        for sample in samples:
            has_no_measure = not (sample.references or sample.measures_perplexity)
            wanted = {
                "score": bool(sample.references),
                "kl_divergence": has_no_measure if setting.fidelity is None else setting.fidelity,
                "attention_error": setting.diagnostics,
            }
            needed = {name for name, is_wanted in wanted.items() if is_wanted}
            rows = [self._done.rows.get(self._key(i, sample)) for i in range(len(self._cells))]
            presses = tuple(i for i, row in enumerate(rows) if row is None or not needed <= row)
            if presses:  # a new row replaces the old one, so it must have all that the old one has
                needed = needed.union(*(rows[press] or () for press in presses))
                asked = "kl_divergence" in needed, "attention_error" in needed
                work.append(PendingSample(sample, presses, *asked))
        return work

    def untimed(self, samples: Sequence[Sample]) -> list[Untimed]:
        """Of the presses that have answered a context's first question."""
        first, found = min(samples, key=lambda sample: len(sample.history)), []
        for press in range(len(self._cells)):
            key = self._key(press, first)
            timed = self._stored.throughputs.get(key, {})
            sizes = [size for size in self._job.timed_batch_sizes if timed.get(size) is None]
            alone = key not in self._done.costs
            if (key in self._done.rows or key in self._answered) and (alone or sizes):
                found.append(Untimed(press, first, alone, sizes))
        return found

    def found_sizes(self, rows: Sequence[Untimed]) -> dict[tuple[int, str], FoundSize]:
        """By press and sample id: the size with which each of these rows met its byte fraction."""
        sized = ((press, x) for press, x, *_ in rows if self._job.presses[press].size_paths)
        if not (wanted := {self._key(press, x): (press, x.id) for press, x in sized}):
            return {}
        columns = {"found_budget": pa.float64(), "found_ratio": pa.float64()}
        stored = store.read(Path(self._job.out), columns, {cell for cell, _ in wanted})
        return {
            wanted[key]: FoundSize(int(row["found_budget"]), row["found_ratio"])
            for row in stored.rows.to_pylist()
            if (key := (row["cell"], row["digest"])) in wanted
        }

    def add_cost(self, kind: str, press: int, sample: Sample, measured: store.Record) -> None:
        cell, digest = self._key(press, sample)
        self._writer.write(kind, [{"cell": cell, "digest": digest, **measured}])

    def add(self, result: Result) -> bool:
        """Store a result. Is it the first word on that question in that cell?"""
        key = self._key(result.press, result.sample)
        is_new = key not in self._answered
        if result.answer is not None and result.failure is None:
            self._writer.write("row", [self._row(result)])
            self._answered.add(key)
        if result.failure is not None:
            self.fail(result.press, result.sample, result.failure)
        return is_new

    def close(self, answers: int, seconds: float, peak_bytes: int) -> None:
        log.info(f"Took {seconds:.0f} s, and at most {peak_bytes / 1e6:.0f} MB beside the model.")
        cost = {"answers": answers, "seconds": seconds, "peak_memory_bytes": peak_bytes}
        self._writer.write("job", [{"cells": [cell["cell"] for cell in self._cells], **cost}])

    def sync(self) -> None:
        self._writer.sync()

    def _key(self, press: int, sample: Sample) -> tuple[str, str]:
        return self._cells[press]["cell"], self._digests[sample.id]

    def _row(self, result: Result) -> store.Record:
        """If the metric fails, the row is kept without a score, and the next run tries again."""
        sample, answer = result.sample, result.answer
        assert answer is not None
        cell, digest = self._key(result.press, sample)
        if sample.id not in self._context_ids:
            self._context_ids[sample.id] = context_id(sample)
        row = {
            "cell": cell,
            "digest": digest,
            "sample_id": sample.id,
            "context_id": self._context_ids[sample.id],
            "task": sample.task,
            "question": sample.question,
            "references": list(sample.references),
            "details": dict(sample.details),
            **answer,
            **result.measures,
        }
        try:  # once, as a metric may be a model, and a row comes again with its fidelity
            if (key := self._key(result.press, sample)) not in self._scores:
                self._scores[key] = self._scorer.score(answer["prediction"], sample)
            row["score"] = self._scores[key]
        except Exception as error:
            result.failure = Failure.of(error)
        return row

    def fail(self, press: int, sample: Sample, failure: Failure) -> None:
        """Every failure is stored. A cell's first is also logged, at once."""
        record = {
            "cell": self._cells[press]["cell"],
            "sample_id": sample.id,
            "message": failure.message,
            "out_of_memory": failure.out_of_memory,
        }
        name = str(self._job.presses[press])
        if name not in self.outcome.failures:
            self.outcome.failures[name] = failure.message
            record["traceback"] = failure.traceback
            log.error(f"{name} failed on sample {sample.id}:\n{failure.traceback}")
        self._writer.write("error", [record])


def _environment(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    return {"python": platform.python_version(), "torch": str(torch.__version__), "device": name}


def _stored_answers(
    folder: Path,
    cells: Sequence[store.Record],
    stored: Mapping[str, store.Record],
    lacking: Collection[tuple[int, str]],
) -> dict[tuple[int, str], dict[str, Any]]:
    """By a cell's index and a sample's digest, as `lacking` is: a row's columns but its score.

    The metric and the data are part of a cell's key, so that scores by two metrics never mix. But
    they change no answer, so correcting either should cost no time on a GPU.
    """
    own = {cell["answers"]: index for index, cell in enumerate(cells)}
    siblings = {key: own[x["answers"]] for key, x in stored.items() if x.get("answers") in own}
    if not (siblings and lacking):
        return {}
    columns = {name: kind for name, kind in STORED_TYPES.items() if name != "score"}
    found: dict[tuple[int, str], dict[str, Any]] = {}
    for batch in store.read(folder, columns, siblings).rows.to_batches():
        for row in batch.to_pylist():
            key = siblings[row["cell"]], row["digest"]
            answer = {name: row[name] for name in columns if row[name] is not None}
            if key in lacking and len(answer) > len(found.get(key, ())):  # the one with the most
                found[key] = answer
    return found


def _log_reasons(cells: Sequence[Mapping[str, Any]], stored: Mapping[str, Any]) -> None:
    """Why a job's `cells` are computed again, though the folder seems to hold them already."""
    earlier = [_facts(cell) for cell in reversed(list(stored.values()))]
    counts: Counter[str] = Counter()
    for facts in (_facts(cell) for cell in cells if cell["cell"] not in stored):
        changes = (_changes(facts, old) for old in earlier if old["name"] == facts["name"])
        explained = [changed for changed in changes if changed and changed <= _CAUSES.keys()]
        if explained:
            fewest = min(explained, key=len)
            counts[", ".join(text for key, text in _CAUSES.items() if key in fewest)] += 1
    for causes, count in counts.items():
        log.warning(
            f"{count} cells are computed again, as this has changed since their rows were stored: "
            f"{causes}. The old rows stay, under another `setting` or `press_options`."
        )


def _facts(cell: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "code": None,  # which early releases did not record
        **flatten(cell["config"]),
        "name": [cell.get(x) for x in ("press", "ratio", "budget", "byte_fraction", "bits")],
        "fingerprint": cell["options"].get("fingerprint"),
    }


def _changes(new: Mapping[str, Any], old: Mapping[str, Any]) -> set[str]:
    """An option that only one of them has may have come with a release, and is passed over."""
    return {key for key in (new.keys() & old.keys()) - _NOT_KEYED if new[key] != old[key]}


# ---- The part of a context that is stored with a question, for the report to show.

_CHARACTERS = 2000


def passage_of(sample: Sample) -> str:
    """The text around the first reference that the context holds, or else its opening."""
    said = [f"{x['role']}: {x['content']}" for x in sample.messages if x.get("content")]
    context = "\n\n".join(filter(None, [*said, sample.context]))
    places = (context.find(x) for x in sample.references if isinstance(x, str))
    middle = next((place for place in places if place >= 0), 0)
    start = max(0, min(middle - _CHARACTERS // 2, len(context) - _CHARACTERS))
    stop = start + _CHARACTERS
    return f"{'… ' * (start > 0)}{context[start:stop]}{' …' * (stop < len(context))}"
