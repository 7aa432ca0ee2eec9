"""Checking what presses compute, without a wait for the device at each check."""

import torch
from torch import Tensor


class Checks:
    """A check that is put off passes for now. If one turns out to fail, the presses are run again
    with none put off, so that the error is raised where it arose.
    """

    def __init__(self, put_off: bool = False) -> None:
        self._faults: list[Tensor] | None = [] if put_off else None

    def fails(self, faults: Tensor) -> bool:
        """Whether a boolean tensor of faults is known by now to hold any."""
        if self._faults is None:
            return bool(faults.any())
        self._faults.append(faults.any())
        return False

    def settle(self) -> bool:
        """Whether all that were put off have passed, in one read. No later one is put off."""
        faults, self._faults = self._faults, None
        return not faults or not torch.stack([x.to(faults[0].device) for x in faults]).any()
