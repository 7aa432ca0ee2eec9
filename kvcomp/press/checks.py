"""Checking what presses compute, without a wait for the device at each check."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor


class Check(NamedTuple):
    faults: Tensor  # [layers]: how many entries of each are at fault
    layers: tuple[int, ...]
    message: str  # "{layer}" and "{count}" in it stand for the first layer at fault, and its faults
    kind: type[Exception]


class Checks:
    """On a GPU, the checks of a whole forward call are read together, once it is over."""

    def __init__(self) -> None:
        self.put_off: list[Check] | None = None

    def add(self, check: Check) -> None:
        if self.put_off is not None and not check.faults.is_cpu:
            self.put_off.append(check)
        elif error := errors_of([check])[0]:
            raise error

    @contextmanager
    def putting_off(self) -> Iterator[list[Check]]:
        """Collect the block's checks. If it fails, a check that failed is named as the cause."""
        self.put_off = collected = list[Check]()
        try:
            yield collected
        except Exception:
            if cause := next(filter(None, errors_of(collected)), None):
                raise cause from None
            raise
        finally:
            self.put_off = None


def errors_of(checks: Sequence[Check]) -> list[Exception | None]:
    """For each check, its error if it has failed. All take one wait for the device."""
    if not checks:
        return []
    faults = [check.faults.to(checks[0].faults.device) for check in checks]
    counts = iter((faults[0] if len(faults) == 1 else torch.cat(faults)).tolist())
    return [_error(check, list(islice(counts, len(check.layers)))) for check in checks]


def _error(check: Check, counts: list[int]) -> Exception | None:
    for layer, count in zip(check.layers, counts, strict=True):
        if count:
            message = check.message.replace("{layer}", str(layer))
            return check.kind(message.replace("{count}", str(count)))
    return None
