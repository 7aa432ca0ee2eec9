"""`run_sweep`: the `kvcomp` command as a function, for notebooks."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pandas as pd

from kvcomp.evaluation import cli
from kvcomp.evaluation.benchmarks.base import Benchmark
from kvcomp.evaluation.results.load import load_results
from kvcomp.evaluation.sweep import overrides
from kvcomp.evaluation.sweep.errors import SweepError, explain
from kvcomp.evaluation.sweep.given import giving
from kvcomp.evaluation.sweep.given_objects import take_objects
from kvcomp.evaluation.sweep.registration import registered
from kvcomp.press.base import Press


def run_sweep(
    *arguments: str,
    out: str | os.PathLike[str],
    presses: Mapping[str, Press] | None = None,
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    metric: Callable[..., float] | None = None,
    benchmark: Benchmark | None = None,
) -> pd.DataFrame:
    """Run a sweep in this process, as the command `kvcomp ARGUMENTS out=OUT` would.

    Args:
        *arguments: The command's own arguments, such as `"ratio=0.5,0.75"`.
        out: The results folder. What it holds already is not computed again.
        presses: Presses of your own, by the names that `"press=..."` then lists. A press without a
            size takes the sweep's `ratio`, `budget` or `byte_fraction`.
        model: A loaded model, or a pipeline.
        tokenizer: That model's tokenizer, if it cannot be loaded by the model's name.
        data: A `datasets.Dataset` or a DataFrame, with the columns of `benchmark=file`.
        metric: A function of `(prediction, references)` that gives a score from 0 to 1.
        benchmark: A `kvcomp.Benchmark` to run, in place of a config's name.

    Returns:
        All the results in the folder, as [`load_results`][kvcomp.load_results] gives them.
    """
    for word in arguments:
        if not isinstance(word, str):
            raise TypeError(f'Arguments are text, such as "ratio=0.5,0.75"; got {word!r}.')
        if word.startswith("out="):
            raise ValueError("Give the results folder as the keyword out=.")
    objects, added = take_objects(arguments, model, tokenizer, data, metric, benchmark)
    with registered(presses or {}), giving(objects), _logging_restored():
        try:
            cli.run([*arguments, *added, f"out={overrides.literal(os.fspath(out))}"])
        except Exception as error:
            raise SweepError(explain(error)) from error
    return load_results(out)


@contextmanager
def _logging_restored() -> Iterator[None]:
    """Hydra points the root logger at a job's file, and resets the loggers in its config."""
    below = [name for name in logging.root.manager.loggerDict if name.startswith("kvcomp.")]
    loggers = map(logging.getLogger, ["", "kvcomp", "submitit", *below])
    before = [(log, log.handlers[:], log.level, log.propagate) for log in loggers]
    try:
        yield
    finally:
        for log, handlers, level, propagate in before:
            for handler in set(log.handlers) - set(handlers):
                handler.close()
            log.handlers[:], log.propagate = handlers, propagate
            log.setLevel(level)
