"""A job's dealings with the store: what is still to do, and what has been done."""

import logging
import platform
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from kvcomp.errors import Failure
from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.results import store
from kvcomp.evaluation.sweep import identity
from kvcomp.evaluation.sweep.byte_axis.resize import FoundSize
from kvcomp.evaluation.sweep.passage import passage_of
from kvcomp.evaluation.sweep.plan import Job, Outcome
from kvcomp.evaluation.sweep.reasons import log_reasons
from kvcomp.evaluation.sweep.reused_answers import stored_answers
from kvcomp.evaluation.sweep.scoring import Scorer
from kvcomp.evaluation.sweep.stale_samples import still_given
from kvcomp.evaluation.sweep.work import Result, Work, context_id

log = logging.getLogger(__name__)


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

        log_reasons(cells, self._stored.cells)
        self._writer.write("cell", [x for x in cells if x["cell"] not in self._stored.cells])
        listing: dict[str, Any] = {
            "setting": cells[0]["setting"],
            "digests": self._digests,
            "complete": job.setting.limit is None,
        }
        if self._stored.note_samples(**listing):
            self._writer.write("samples", [listing])

    def drop_stale(self, draw: Callable[[int | None], Sequence[Sample]]) -> None:
        """Unlist the stored questions that `draw`, which takes a limit, no longer gives."""
        setting = self._cells[0]["setting"]
        stored = self._stored.samples[setting]
        if (kept := still_given(stored, self._digests, draw)) != stored:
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
        found = stored_answers(Path(self._job.out), self._cells, sources, lacking)
        for (press, digest), answer in found.items():
            result = Result(lacking[press, digest], press, answer)
            self.add(result)
            has = {*answer, "score"}  # a metric that has just failed is not tried twice in a run
            self._done.rows[self._key(press, result.sample)] = frozenset(has)
        if found:
            log.info(f"{len(found)} stored answers were scored again, and not generated again.")

    def pending(self, samples: Sequence[Sample]) -> list[Work]:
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
                work.append(Work(sample, presses, *asked))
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
        sized = ((press, x) for press, x, *_ in rows if self._job.presses[press].size_options)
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
