"""Checking what presses compute, without a wait for the device at each check."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomp.cache.transfer import Download


class Check(NamedTuple):
    faults: Tensor  # [rows * layers]: how many entries of each are at fault
    rows: tuple[int, ...]  # as `RowFacts.key`
    layers: tuple[int, ...]
    message: str  # "{layer}" and "{count}" in it stand for a layer at fault, and its faults
    kind: type[Exception]


class Checks:
    """On a GPU, the checks of a whole forward call are read together, once it is over."""

    def __init__(self) -> None:
        self.put_off: list[Check] | None = None

    def add(self, check: Check) -> None:
        if self.put_off is not None and not check.faults.is_cpu:
            self.put_off.append(check)
        elif error := _first_error([check]):
            raise error

    @contextmanager
    def putting_off(self) -> Iterator[list[Check]]:
        """Collect the block's checks. If it fails, a check that failed is named as the cause."""
        self.put_off = collected = list[Check]()
        try:
            yield collected
        except Exception:
            if cause := _first_error(collected):
                raise cause from None
            raise
        finally:
            self.put_off = None


class Verdicts:
    """The outcomes of some checks, on their way to the host. Reading them takes one wait."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self._checks, self._counts = checks, None
        if faults := [check.faults.to(checks[0].faults.device) for check in checks]:
            self._counts = Download(faults[0] if len(faults) == 1 else torch.cat(faults))

    def errors(self) -> Iterator[tuple[int, int, Exception]]:
        """For each layer at fault in each row: the check's number, the row and the error."""
        counts = [] if self._counts is None else self._counts.tolist()
        if not any(counts):
            return
        left = iter(counts)
        for number, check in enumerate(self._checks):
            for row, layer in product(check.rows, check.layers):
                if count := next(left):
                    message = check.message.replace("{layer}", str(layer))
                    yield number, row, check.kind(message.replace("{count}", str(count)))


def _first_error(checks: Sequence[Check]) -> Exception | None:
    return next((error for _, _, error in Verdicts(checks).errors()), None)
