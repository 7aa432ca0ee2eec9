"""One job: find what its cells still lack, compute that, and store it as it finishes."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from kvcomp.engine.position_span import closes_gaps
from kvcomp.errors import Failure
from kvcomp.evaluation.benchmarks.base import Benchmark, Sample, name_of
from kvcomp.evaluation.results.store import Record
from kvcomp.evaluation.sweep import identity
from kvcomp.evaluation.sweep.answers import Answerer
from kvcomp.evaluation.sweep.build import build_benchmark, build_press
from kvcomp.evaluation.sweep.cost import CostMeter
from kvcomp.evaluation.sweep.job_store import JobStore, Untimed, by_prefill
from kvcomp.evaluation.sweep.memory import peak_memory
from kvcomp.evaluation.sweep.model import Model, model_of
from kvcomp.evaluation.sweep.samples import draw_samples
from kvcomp.evaluation.sweep.scoring import Scorer
from kvcomp.evaluation.sweep.spec import Job, Outcome, SweepObjects

log = logging.getLogger(__name__)

_QUIET_SECONDS = 15  # between progress lines, where no terminal redraws them


def run_job(job: Job, objects: SweepObjects) -> Outcome:
    setting = job.setting
    benchmark, model = build_benchmark(setting.benchmark, objects), model_of(job, objects)
    scorer = Scorer(benchmark, setting, objects.metric)
    with identity.cells_of(job, objects, model.describe(), benchmark, scorer) as cells:
        return _fill(job, cells, model, benchmark, scorer)


def _fill(
    job: Job, cells: list[Record], model: Model, benchmark: Benchmark, scorer: Scorer
) -> Outcome:
    setting, name = job.setting, name_of(benchmark)
    presses = cache(lambda: list(map(build_press, job.presses)))

    def draw(limit: int | None, any_press: bool = False) -> list[Sample]:
        """What a benchmark refuses as too long is left to each cell, if one may reach that far."""
        try:
            return draw_samples(benchmark, setting, model.tokenizer, model.max_length, limit)
        except ValueError:
            if model.max_length is None or not (any_press or any(map(closes_gaps, presses()))):
                raise
        return draw_samples(benchmark, setting, model.tokenizer, None, limit)

    samples = draw(setting.limit)
    scorer.check(samples)
    store = JobStore(job, cells, samples, scorer, model.device)
    store.drop_stale(partial(draw, any_press=True))  # the folder may hold other presses

    contexts = by_prefill(samples, setting.query_aware)[job.shard :: setting.shards]
    own = [sample for context in contexts for sample in context]
    store.add_passages(own)
    store.reuse_answers(own)
    pending = [work for context in contexts if (work := store.pending(context))]
    total = len(own) * len(cells)
    done = total - sum(len(item.presses) for work in pending for item in work)
    shard = f", shard {job.shard + 1} of {setting.shards}" if setting.shards > 1 else ""
    log.info(
        f"{setting.model.name} on {name}{shard}: {len(cells)} cells, "
        f"{total - done} answers to compute, {done} stored."
    )
    if pending:
        answerer = Answerer(model.pipeline(), presses(), job.presses, setting)
        start = time.monotonic()
        with (
            peak_memory(*model.devices()) as peak,
            _progress("answer", total, done) as bar,
            closing(answerer.run(pending)) as results,
        ):
            for result in results:
                bar.update(store.add(result))
        store.close(total - done, time.monotonic() - start, peak.bytes)
    if setting.cost and (untimed := [x for context in contexts for x in store.untimed(context)]):
        store.sync()  # so that no other thread is at work while runs are timed
        log.info(f"Measuring cost: {len(untimed)} runs of one cell on one context.")
        _measure_costs(CostMeter(model.pipeline(), presses(), job.presses, setting), store, untimed)
    store.sync()
    return store.outcome


def _measure_costs(meter: CostMeter, store: JobStore, untimed: Sequence[Untimed]) -> None:
    found_sizes = store.found_sizes(untimed)

    def measure(press: int, sample: Sample, alone: bool, batch_sizes: list[int]) -> None:
        size = found_sizes.get((press, sample.id))
        if alone:
            store.add_cost("cost", press, sample, meter.measure(press, sample, size))
        if batch_sizes:
            in_batch = meter.throughput_meter(press, sample, size)
            for count in batch_sizes:
                measured = {"batch_size": count, "tokens_per_second": in_batch.measure(count)}
                store.add_cost("throughput", press, sample, measured)

    with _progress("run", len(untimed)) as bar:
        for lacking in untimed:
            try:
                measure(*lacking)
            except Exception as error:
                store.fail(lacking.press, lacking.sample, Failure.of(error))
            bar.update()


@contextmanager
def _progress(unit: str, total: int, done: int = 0) -> Iterator[Any]:
    interval = 0.1 if sys.stderr.isatty() else _QUIET_SECONDS
    with (
        logging_redirect_tqdm(),
        tqdm(total=total, initial=done, unit=unit, mininterval=interval, smoothing=0) as bar,
    ):
        yield bar
