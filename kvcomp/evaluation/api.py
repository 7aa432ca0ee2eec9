"""`run_sweep`: the `kvcomp` command as a function, for notebooks."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pandas as pd

from kvcomp.evaluation import cli
from kvcomp.evaluation.results.load import load_results
from kvcomp.evaluation.sweep import overrides
from kvcomp.evaluation.sweep.errors import SweepError, explain
from kvcomp.evaluation.sweep.registration import registered
from kvcomp.press.base import Press


def run_sweep(
    *arguments: str, out: str | os.PathLike[str], presses: Mapping[str, Press] | None = None
) -> pd.DataFrame:
    """Run `kvcomp ARGUMENTS out=OUT` in this process, and return all of the folder's results.

    `presses` gives names to presses of your own, for `press=` to list. One without a size takes
    the sweep's `ratio`, `budget` or `byte_fraction`.
    """
    for word in arguments:
        if not isinstance(word, str):
            raise TypeError(f'Arguments are text, such as "ratio=0.5,0.75"; got {word!r}.')
        if word.startswith("out="):
            raise ValueError("Give the results folder as the keyword out=.")
    with registered(presses or {}), _logging_restored():
        try:
            cli.run([*arguments, f"out={overrides.literal(os.fspath(out))}"])
        except Exception as error:
            raise SweepError(explain(error)) from error
    return load_results(out)


@contextmanager
def _logging_restored() -> Iterator[None]:
    """Hydra points the root logger at a job's file."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        yield
    finally:
        for handler in set(root.handlers) - set(handlers):
            handler.close()
        root.handlers[:] = handlers
        root.setLevel(level)
