"""One job: find what its cells still lack, compute that, and store it as it finishes.

`job_store.py` says what is pending, and `answers.py` asks the engine for it. On the way there,
`prompts.py` makes the tokens. On the way back, `measures.py` makes the columns of each row.
"""

import logging
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from kvcomp.engine.position_span import closes_gaps
from kvcomp.errors import Failure
from kvcomp.evaluation.benchmarks.base import Benchmark, Sample, name_of
from kvcomp.evaluation.sweep import identity
from kvcomp.evaluation.sweep.answers import Answerer
from kvcomp.evaluation.sweep.build import build_benchmark, build_press
from kvcomp.evaluation.sweep.cost import CostMeter
from kvcomp.evaluation.sweep.job_store import JobStore, PendingCost, PendingSample
from kvcomp.evaluation.sweep.model import Model, model_of
from kvcomp.evaluation.sweep.options import Setting
from kvcomp.evaluation.sweep.peak_memory import peak_memory
from kvcomp.evaluation.sweep.prompts import by_prefill
from kvcomp.evaluation.sweep.samples import draw_samples
from kvcomp.evaluation.sweep.scoring import Scorer
from kvcomp.evaluation.sweep.spec import Job, Outcome, SweepObjects
from kvcomp.press.base import Press

log = logging.getLogger(__name__)

_QUIET_SECONDS = 15  # between progress lines, where no terminal redraws them
_STEPS_TO_ESTIMATE = 64  # or a tenth of all, if that is fewer


def run_job(job: Job, objects: SweepObjects) -> Outcome:
    setting = job.setting
    benchmark = build_benchmark(setting.benchmark, objects)
    model = model_of(setting.model, job.workers, objects.model)
    scorer = Scorer(benchmark, setting, objects.metric)
    presses = cache(lambda: list(map(build_press, job.presses)))
    with identity.cells_of(job, objects, model.describe(), benchmark, scorer) as cells:
        draw = partial(_draw, benchmark, setting, model)
        samples = draw(lambda: any(map(closes_gaps, presses())), setting.limit)
        scorer.check(samples)
        if any(sample.predicts_calls for sample in samples):
            model.check_reads_calls()
        store = JobStore(job, cells, samples, scorer, model.device)
        store.drop_stale(partial(draw, lambda: True))  # the folder may hold other presses

        contexts = by_prefill(samples, setting.query_aware)[job.shard :: setting.shards]
        own = [sample for context in contexts for sample in context]
        store.add_passages(own)
        store.reuse_answers(own)
        pending = list(filter(None, map(store.pending, contexts)))
        count = sum(len(item.cells) for context in pending for item in context)
        shard = f", shard {job.shard + 1} of {setting.shards}" if setting.shards > 1 else ""
        log.info(
            f"{setting.model.name} on {name_of(benchmark)}{shard}: {len(cells)} cells, "
            f"{count} answers to compute, {len(own) * len(cells) - count} stored."
        )
        if pending:
            store.add_totals(count, *_answer(job, model, presses(), store, pending))
        if setting.cost and (costs := store.pending_costs(contexts)):
            _measure_costs(job, model, presses(), store, costs)
        store.sync()
        return store.outcome


def _draw(
    benchmark: Benchmark,
    setting: Setting,
    model: Model,
    may_pass_limit: Callable[[], bool],
    limit: int | None,
) -> list[Sample]:
    """What a benchmark refuses as too long is left to each cell, if one may get that far."""
    try:
        return draw_samples(benchmark, setting, model.tokenizer, model.max_length, limit)
    except ValueError:
        if model.max_length is None or not may_pass_limit():
            raise
    return draw_samples(benchmark, setting, model.tokenizer, None, limit)


def _answer(
    job: Job,
    model: Model,
    presses: Sequence[Press | None],
    store: JobStore,
    pending: Sequence[Sequence[PendingSample]],
) -> tuple[float, int]:
    """Return the seconds that it took, and the most bytes that it held beside the model."""
    pipe, start = model.pipeline(), time.monotonic()
    with (
        peak_memory(*model.devices()) as peak,
        logging_redirect_tqdm(),
        closing(ProgressBar(pending)) as progress,
    ):
        answerer = Answerer(pipe, presses, job.presses, job.setting, progress.note_compressed)
        with closing(answerer.run(pending)) as results:
            for result in results:
                store.add(result)
                progress.note_answered(result.sample, result.cell)
    return time.monotonic() - start, peak.bytes


def _measure_costs(
    job: Job,
    model: Model,
    presses: Sequence[Press | None],
    store: JobStore,
    pending: Sequence[PendingCost],
) -> None:
    store.sync()  # so that no other thread is at work while runs are timed
    log.info(f"Measuring cost: {len(pending)} runs of one cell on one context.")
    meter = CostMeter(model.pipeline(), presses, job.presses, job.setting)
    found_sizes = store.found_sizes(pending)

    def measure(cell: int, sample: Sample, alone: bool, batch_sizes: list[int]) -> None:
        size = found_sizes.get((cell, sample.id))
        if alone:
            store.add_cost("cost", cell, sample, meter.measure(cell, sample, size))
        if batch_sizes:
            in_batch = meter.throughput_meter(cell, sample, size)
            for count in batch_sizes:
                measured = {"batch_size": count, "tokens_per_second": in_batch.measure(count)}
                store.add_cost("throughput", cell, sample, measured)

    with logging_redirect_tqdm(), _bar(total=len(pending), unit="run") as bar:
        for lacking in pending:
            try:
                measure(*lacking)
            except Exception as error:
                store.fail(lacking.cell, lacking.sample, Failure.of(error))
            bar.update()


class ProgressBar:
    """A bar that counts the contexts that cells have compressed, and the answers they have given.

    Either stage may take nearly all of the time, so each has an estimate of its own. The time since
    the last event goes to the stage of the next. Only the host's clock is read.
    """

    def __init__(self, pending: Sequence[Sequence[PendingSample]]) -> None:
        self._context_of = {x.sample.id: number for number, own in enumerate(pending) for x in own}
        answers = {(x.sample.id, cell) for own in pending for x in own for cell in x.cells}
        self._compressing = _Stage({(self._context_of[name], cell) for name, cell in answers})
        self._answering = _Stage(set(answers))
        self._last_event = time.monotonic()
        total = self._compressing.total + self._answering.total
        self._bar = _bar(total=total, bar_format=self._format(), miniters=1)

    def note_compressed(self, sample: Sample, cell: int) -> None:
        self._note(self._compressing, (self._context_of[sample.id], cell))

    def note_answered(self, sample: Sample, cell: int) -> None:
        self._note(self._answering, (sample.id, cell))
        self.note_compressed(sample, cell)  # for a cell that has failed before it got so far

    def close(self) -> None:
        self._bar.close()

    def _note(self, stage: "_Stage", step: Hashable) -> None:
        if step in stage.left:  # a context may be compressed again, and a row comes with fidelity
            stage.left.remove(step)
            now = time.monotonic()
            stage.seconds, self._last_event = stage.seconds + now - self._last_event, now
            self._bar.bar_format = self._format()
            self._bar.update()

    def _format(self) -> str:
        """A plus sign says that the time of one stage is not known yet."""
        compressing, answering = self._compressing, self._answering
        estimates = [x.seconds_left for x in (compressing, answering)]
        left = tqdm.format_interval(seconds := sum(filter(None, estimates)))
        if None in estimates:
            left = f"{left}+" if seconds else "?"
        counts = f"{compressing} compressed, {answering} answered"
        return f"{{percentage:3.0f}}%|{{bar}}| {counts} [{{elapsed}}<{left}]"


class _Stage:
    def __init__(self, steps: set[Hashable]) -> None:
        self.left, self.total, self.seconds = steps, len(steps), 0.0

    @property
    def seconds_left(self) -> float | None:
        """None at first, as the first few steps have paid for a whole batch."""
        done = self.total - len(self.left)
        if done < min(_STEPS_TO_ESTIMATE, self.total / 10):
            return None
        return self.seconds / done * len(self.left)

    def __str__(self) -> str:
        return f"{self.total - len(self.left)}/{self.total}"


def _bar(**options: Any) -> Any:
    interval = 0.1 if sys.stderr.isatty() else _QUIET_SECONDS
    return tqdm(mininterval=interval, smoothing=0, **options)
