"""What the host asks of a pretend device: waits, operations and Triton launches."""

import math
import sys
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.pretend.graph import again

_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_VIEWS = {"_unsafe_view", "lift_fresh"}  # that torch does not mark as such
# CUDA's kernels for these return a number to the host, or need one to size or check their result.
_WAITING = {
    "_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select",
    "_unique2", "unique_dim", "unique_consecutive", "bincount", "_linalg_check_errors",
    "_linalg_svd", "_linalg_eigh", "linalg_pinv", "linalg_lstsq", "cholesky_solve", "isin",
}  # fmt: skip


@dataclass
class Counts:
    waits: Counter = field(default_factory=Counter)  # by call site, such as "press/entries.py:97"
    operations: Counter = field(default_factory=Counter)  # by name: all but views, and launches
    launches: Counter = field(default_factory=Counter)  # of Triton kernels, by name
    # For each wait, the operations that it left queued: those issued after the event it awaited.
    left_queued: list[list[str]] = field(default_factory=list)


class Tally(TorchDispatchMode):
    """Sees the operations that a torch function comes to, and adds them to all open `Counts`."""

    def __init__(self):
        super().__init__()
        self.open = []
        self.recording = None  # during a capture, the device's work, as functions that repeat it
        self.on_device = False  # whether the torch function now running is the device's work
        self.host_tensors = []  # those of its arguments that can be read with no wait
        # What no wait has yet seen the end of: (its number, its name, what happens at its end).
        self.queue, self.issued = deque(), 0

    def enqueue(self, name, at_end=None):
        self.issued += 1
        self.queue.append((self.issued, name, at_end))

    def record(self, work):
        if self.recording is not None:
            self.recording.append(work)

    def wait(self, until=math.inf):
        """For all the queue, or for the first `until` operations that were ever issued."""
        if self.recording is not None:
            raise RuntimeError("operation not permitted when stream is capturing (pretend)")
        while self.queue and self.queue[0][0] <= until:
            if at_end := self.queue.popleft()[2]:
                at_end()
        for counts in self.open:
            counts.waits[_call_site()] += 1
            counts.left_queued.append([name for _, name, _ in self.queue])

    def operation(self, name):
        self.enqueue(name)
        for counts in self.open:
            counts.operations[name] += 1

    def launch(self, name):
        self.operation(name)
        for counts in self.open:
            counts.launches[name] += 1

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation._opname
        if self.on_device and (self.open or self.recording is not None):
            if operation.has_kernel_for_dispatch_key(_COMPOSITE):  # whole, in inference mode
                with self:
                    return operation._op_dk(_COMPOSITE, *args, **kwargs)
            if self._waits(name, args, kwargs):
                self.wait()
            if not (operation.is_view or name in _VIEWS):
                self.operation(name)
        result = operation(*args, **kwargs)
        if self.on_device:
            self.record(partial(again, operation, args, kwargs, result))
        return result

    def _waits(self, name, args, kwargs):
        if name == "repeat_interleave":
            return kwargs.get("output_size") is None
        if name in ("masked_fill", "masked_fill_"):  # it reads a value that is given as a tensor
            return self._is_on_device(args[2])
        return name in _WAITING and self._is_on_device(args[0])

    def _is_on_device(self, item):
        return isinstance(item, torch.Tensor) and not any(item is x for x in self.host_tensors)


def _call_site():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return "/".join(frame.f_code.co_filename.split("/")[-2:]) + f":{frame.f_lineno}"
