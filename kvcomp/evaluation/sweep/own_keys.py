"""The fingerprints of a user's own objects, taken once for all the jobs of a command.

Using an object may change it: a metric fills a cache, or a benchmark loads its data. That is no
edit, and must not part the shards of a sweep, or a sweep from the next one in the same process.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from kvcomp.evaluation.sweep.build import build_benchmark, importing_from
from kvcomp.evaluation.sweep.content_keys import code_and_state, fingerprint, table_rows
from kvcomp.evaluation.sweep.given import given
from kvcomp.evaluation.sweep.plan import Job
from kvcomp.evaluation.sweep.scoring import Scorer

# The key that an object had in a sweep, by the fingerprint that this sweep left it with.
_key_before_use: dict[str, str] = {}


@contextmanager
def with_own_keys(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """The jobs must run within the block."""
    objects, shared = given(), {}
    in_model = frozenset() if objects.model is None else objects.model.module_ids
    with ExitStack() as in_use:

        def key_of(item: Any) -> str:
            return in_use.enter_context(_key_in_use(partial(code_and_state, item, in_model)))

        if objects.model is not None:
            shared["model_edits"] = in_use.enter_context(_key_in_use(objects.model.edits))
        if objects.data is not None:
            shared["benchmark_fingerprint"] = fingerprint(table_rows(objects.data))
        if objects.benchmark is not None:
            shared["benchmark_fingerprint"] = key_of(objects.benchmark)

        by_scorer: dict[str, dict[str, str]] = {}
        keyed = []
        for job in jobs:
            if (name := repr((job.setting.benchmark, job.setting.metric))) not in by_scorer:
                with importing_from(job.import_paths):
                    code = Scorer(build_benchmark(job.setting.benchmark), job.setting).own_code
                    by_scorer[name] = {} if code is None else {"metric_fingerprint": key_of(code)}
            keyed.append(replace(job, own_keys=shared | by_scorer[name]))
        yield keyed


@contextmanager
def _key_in_use(describe: Callable[[], Iterable[Any]]) -> Iterator[str]:
    found = fingerprint(describe())
    key = _key_before_use.get(found, found)
    try:
        yield key
    finally:
        _key_before_use[fingerprint(describe())] = key
