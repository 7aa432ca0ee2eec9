"""What a job's folder holds already, what is pending, and the records of what has been done."""

import logging
import platform
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from kvcomp.errors import Failure
from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.results import store
from kvcomp.evaluation.results.columns import SIZE_COLUMNS, STORED_TYPES
from kvcomp.evaluation.results.names import flatten
from kvcomp.evaluation.sweep import identity
from kvcomp.evaluation.sweep.prompts import context_id
from kvcomp.evaluation.sweep.scoring import Scorer
from kvcomp.evaluation.sweep.spec import Job, Outcome

log = logging.getLogger(__name__)

BASELINE = 0  # its index among a job's presses
_PASSAGE_CHARACTERS = 2000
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


@dataclass(frozen=True)
class PendingSample:
    """A sample, and the cells that have yet to answer it."""

    sample: Sample
    cells: tuple[int, ...]
    fidelity: bool
    diagnostics: bool

    @property
    def needed(self) -> tuple[int, ...]:
        """Fidelity and diagnostics compare a cell with the baseline."""
        compares = self.fidelity or self.diagnostics
        return tuple(sorted({BASELINE, *self.cells})) if compares else self.cells


class PendingCost(NamedTuple):
    """What a cell lacks of its cost on a context."""

    cell: int
    sample: Sample
    alone: bool  # the cost of one call to the pipeline
    batch_sizes: list[int]


@dataclass(frozen=True)
class Result:
    """An answer is reported when it ends, and again with its fidelity and its diagnostics."""

    sample: Sample
    cell: int
    columns: dict[str, Any] | None  # of its row: the prediction, and what was measured
    failure: Failure | None = None  # with columns, it was fidelity or diagnostics that failed


class JobStore:
    """`records` describe the job's cells. Everywhere else, a cell is its index among these."""

    def __init__(
        self,
        job: Job,
        records: list[store.Record],
        samples: Sequence[Sample],
        scorer: Scorer,
        device: torch.device,
    ) -> None:
        self._job, self._records, self._scorer = job, records, scorer
        self._cell_ids = [record["cell"] for record in records]
        self._digests = {sample.id: identity.sample_digest(sample) for sample in samples}
        self._stored, self._done = store.read_progress(Path(job.out), self._cell_ids)
        self._answered: set[tuple[str, str]] = set()
        self._scores: dict[tuple[str, str], float | None] = {}
        self._context_ids: dict[str, str] = {}  # by sample id; each is a digest of a long text
        self._writer = store.Writer(Path(job.out), _environment(device))
        self.outcome = Outcome(self._cell_ids[BASELINE])

        _log_reasons(records, self._stored.cells)
        self._writer.write("cell", [x for x in records if x["cell"] not in self._stored.cells])
        listing: dict[str, Any] = {
            "setting": records[BASELINE]["setting"],
            "digests": self._digests,
            "complete": False,  # even with no limit, a benchmark may give more under a high one
        }
        if self._stored.note_samples(**listing):
            self._writer.write("samples", [listing])

    # Before any answer: what the folder holds, and what it lacks.

    def drop_stale(self, draw: Callable[[int | None], Sequence[Sample]]) -> None:
        """Unlist the stored questions that `draw`, which takes a limit, no longer gives."""
        setting = self._records[BASELINE]["setting"]
        stored = self._stored.samples[setting]
        drawn = dict(self._digests)
        # A higher limit only adds samples, so unchanged data is confirmed without preparing it all.
        for limit in (len(stored), None):
            if stored.keys() <= drawn.keys():
                break
            try:
                drawn = {x.id: identity.sample_digest(x) for x in draw(limit)} | drawn
            except Exception as error:  # on samples that this job was not asked for
                if limit is None:
                    log.warning(f"The stored questions beyond the limit are not checked. {error}")
                    drawn = stored | drawn
        kept = {name: digest for name, digest in stored.items() if drawn.get(name) == digest}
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
        for (cell, cell_id), sample in product(enumerate(self._cell_ids), samples):
            row = self._done.rows.get(self._key(cell, sample))
            if row is None or (sample.references and "score" not in row):
                lacking[cell, self._digests[sample.id]] = sample
                unscored.update([] if row is None else [cell_id])
        # The job's own cells may be large, and are read only if they hold such a row.
        complete = set(self._cell_ids) - unscored
        sources = {key: x for key, x in self._stored.cells.items() if key not in complete}
        found = _stored_answers(Path(self._job.out), self._records, sources, lacking)
        for (cell, digest), columns in found.items():
            sample = lacking[cell, digest]
            self.add(Result(sample, cell, columns))
            # With "score", so that a metric that has just failed is not tried twice in a run.
            self._done.rows[self._key(cell, sample)] = frozenset({*columns, "score"})
        if found:
            log.info(f"{len(found)} stored answers were scored again, and not generated again.")

    def pending(self, samples: Sequence[Sample]) -> list[PendingSample]:
        """Of one context. Earlier turns come first, as later ones go on from them."""
        setting, found = self._job.setting, []
        for sample in sorted(samples, key=lambda sample: len(sample.history)):
            has_no_measure = not (sample.references or sample.measures_perplexity)
            wanted = {
                "score": bool(sample.references),
                "kl_divergence": has_no_measure if setting.fidelity is None else setting.fidelity,
                "attention_error": setting.diagnostics,
            }
            needed = {name for name, is_wanted in wanted.items() if is_wanted}
            rows = [self._done.rows.get((x, self._digests[sample.id])) for x in self._cell_ids]
            cells = tuple(cell for cell, row in enumerate(rows) if row is None or not needed <= row)
            if cells:  # a new row replaces the old one, so it must have all that the old one has
                needed = needed.union(*(rows[cell] or () for cell in cells))
                measures = "kl_divergence" in needed, "attention_error" in needed
                found.append(PendingSample(sample, cells, *measures))
        return found

    # As answers come.

    def add(self, result: Result) -> None:
        """If the metric fails, the row is kept without a score, and the next run tries again."""
        sample, columns, failure = result.sample, result.columns, result.failure
        if columns is not None and failure is None:
            key, row = self._key(result.cell, sample), self._row(result.cell, sample) | columns
            try:
                if key not in self._scores:  # a metric may be a model, and a row may come twice
                    self._scores[key] = self._scorer.score(row["prediction"], sample)
                row["score"] = self._scores[key]
            except Exception as error:
                failure = Failure.of(error)
            self._writer.write("row", [row])
            self._answered.add(key)
        if failure is not None:
            self.fail(result.cell, sample, failure)

    def _row(self, cell: int, sample: Sample) -> store.Record:
        """The columns that do not depend on the answer."""
        if sample.id not in self._context_ids:
            self._context_ids[sample.id] = context_id(sample)
        return {
            "cell": self._cell_ids[cell],
            "digest": self._digests[sample.id],
            "sample_id": sample.id,
            "context_id": self._context_ids[sample.id],
            "task": sample.task,
            "question": sample.question,
            "references": list(sample.references),
            "details": dict(sample.details),
        }

    def fail(self, cell: int, sample: Sample, failure: Failure) -> None:
        """Every failure is stored. A cell's first is also logged, at once."""
        record = {
            "cell": self._cell_ids[cell],
            "sample_id": sample.id,
            "message": failure.message,
            "out_of_memory": failure.out_of_memory,
        }
        name = str(self._job.presses[cell])
        if name not in self.outcome.failures:
            self.outcome.failures[name] = failure.message
            record["traceback"] = failure.traceback
            log.error(f"{name} failed on sample {sample.id}:\n{failure.traceback}")
        self._writer.write("error", [record])

    def add_totals(self, answers: int, seconds: float, peak_bytes: int) -> None:
        log.info(f"Took {seconds:.0f} s, and at most {peak_bytes / 1e6:.0f} MB beside the model.")
        totals = {"answers": answers, "seconds": seconds, "peak_memory_bytes": peak_bytes}
        self._writer.write("job", [{"cells": self._cell_ids, **totals}])

    def sync(self) -> None:
        self._writer.sync()

    # After the answers: the cost.

    def pending_costs(self, contexts: Sequence[Sequence[Sample]]) -> list[PendingCost]:
        """Of the cells that have answered a context's first question."""
        firsts, found = (min(own, key=lambda x: len(x.history)) for own in contexts), []
        for first, cell in product(firsts, range(len(self._cell_ids))):
            key = self._key(cell, first)
            timed = self._stored.throughputs.get(key, {})
            sizes = [size for size in self._job.timed_batch_sizes if timed.get(size) is None]
            alone = key not in self._done.costs
            if (key in self._done.rows or key in self._answered) and (alone or sizes):
                found.append(PendingCost(cell, first, alone, sizes))
        return found

    def found_sizes(self, pending: Sequence[PendingCost]) -> dict[tuple[int, str], store.Record]:
        """By cell and sample id: the columns with the sizes at which each met its fractions."""
        specs = self._job.presses
        sized = (x for x in pending if specs[x.cell].size_paths or specs[x.cell].read_paths)
        if not (wanted := {self._key(x.cell, x.sample): (x.cell, x.sample.id) for x in sized}):
            return {}
        columns = dict.fromkeys(("found_budget", "found_ratio", "found_read_budget"), pa.float64())
        stored = store.read(Path(self._job.out), columns, {cell_id for cell_id, _ in wanted})
        return {
            wanted[key]: row
            for row in stored.rows.to_pylist()
            if (key := (row["cell"], row["digest"])) in wanted
        }

    def add_cost(self, kind: str, cell: int, sample: Sample, measured: store.Record) -> None:
        cell_id, digest = self._key(cell, sample)
        self._writer.write(kind, [{"cell": cell_id, "digest": digest, **measured}])

    def _key(self, cell: int, sample: Sample) -> tuple[str, str]:
        return self._cell_ids[cell], self._digests[sample.id]


def passage_of(sample: Sample) -> str:
    """The text around the first reference that the context holds, or else its opening."""
    said = [f"{x['role']}: {x['content']}" for x in sample.messages if x.get("content")]
    context = "\n\n".join(filter(None, [*said, sample.context]))
    places = (context.find(x) for x in sample.references if isinstance(x, str))
    middle = next((place for place in places if place >= 0), 0)
    start = max(0, min(middle - _PASSAGE_CHARACTERS // 2, len(context) - _PASSAGE_CHARACTERS))
    stop = start + _PASSAGE_CHARACTERS
    return f"{'… ' * (start > 0)}{context[start:stop]}{' …' * (stop < len(context))}"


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
        "name": [cell.get(x) for x in ("press", *SIZE_COLUMNS, "bits")],
        "fingerprint": cell["options"].get("fingerprint"),
    }


def _changes(new: Mapping[str, Any], old: Mapping[str, Any]) -> set[str]:
    """An option that only one of them has may have come with a release, and is passed over."""
    return {key for key in (new.keys() & old.keys()) - _NOT_KEYED if new[key] != old[key]}
