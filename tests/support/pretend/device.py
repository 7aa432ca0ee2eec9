"""`PretendCuda` puts the parts together, and stands in for the kernels that only a GPU has."""

import os
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, wraps
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kvcomp.attention import scores, selected, tiled
from kvcomp.attention.gpu import fused_scores, triton_launch
from kvcomp.attention.gpu import ragged as gpu_ragged
from kvcomp.attention.gpu import selected as gpu_selected
from kvcomp.attention.gpu.tables import GraphPlan, GraphTables
from kvcomp.attention.plan import AttentionPlan
from kvcomp.cache import codecs
from kvcomp.cache.addresses import Field, SideField
from kvcomp.engine import recorded_step
from tests.support import flash_stand_in
from tests.support.pretend import graph
from tests.support.pretend.counts import Counts, Tally
from tests.support.pretend.labels import Labels, tensors_in, where
from tests.support.pretend.runtime import replacements


class PretendCuda:
    """While it is entered, this thread has `devices` GPUs, each with `memory` bytes.

    `flash` says whose FlashAttention-2 is stood in for: "torch" or "flash_attn". A Triton launch
    is checked and counted, and `triton` says who computes it:

    - "stand-ins": `stand_ins[kernel name](grid, *arguments)`, or see `computed_by`. This needs no
      Triton.
    - "interpreter": the kernel itself. The process must have started with TRITON_INTERPRET=1.
    - None: nobody, as importing the kernels fails.
    """

    def __init__(
        self, devices=1, capability=(9, 0), memory=80 * 2**30, flash="torch", triton="stand-ins"
    ):
        self._tally = Tally()
        self._labels = Labels(self._tally, devices)
        self._runtime = replacements(self._labels, self._tally, capability, memory)
        self._runtime[torch.cuda] |= graph.replacements(self._tally, self.on_host)
        self._flash, self._triton, self._undo = flash, triton, ExitStack()
        self._skips_launches = False
        self.stand_ins = {}

    def __enter__(self):
        with ExitStack() as undo:
            self.flash_calls = undo.enter_context(flash_stand_in.installed(self._flash))
            if self._flash == "flash_attn":  # torch's kernel is one operation as it is
                attention = self.as_operation(flash_stand_in.attention)
                undo.enter_context(mock.patch.object(flash_stand_in, "attention", attention))
            load = partial(self._load, triton_launch.load)
            undo.enter_context(mock.patch.multiple(triton_launch, load=load, _usable={}))
            streams = {"_taken_streams": set(), "_free_streams": defaultdict(list)}
            undo.enter_context(mock.patch.multiple(recorded_step, **streams))
            for by_device in (codecs._levels, codecs._rotation, gpu_ragged.rotated_tables):
                by_device.cache_clear()  # or real and pretend tensors would meet
                undo.callback(by_device.cache_clear)
            for module, stand_ins in self._runtime.items():
                undo.enter_context(mock.patch.multiple(module, **stand_ins))
            undo.enter_context(self._tally)
            undo.enter_context(self._labels)
            self._undo = undo.pop_all()
        if self._triton == "stand-ins":
            self.computed_by(fused_scores, "over_queries", scores.over_queries)
        return self

    def __exit__(self, *error):
        self._undo.close()

    @contextmanager
    def counting(self):
        """The `Counts` of the block. Blocks may lie inside each other."""
        self._tally.open.append(Counts())
        try:
            yield self._tally.open[-1]
        finally:
            self._tally.open.pop()

    @property
    def queued(self):
        """While counting: the operations that the device may still be busy with, by name."""
        return [name for _, name, _ in self._tally.queue]

    @contextmanager
    def on_host(self):
        """In this block every tensor is the CPU tensor that it really is, and nothing counts."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            yield

    def as_operation(self, function):
        """`function`, as if it were one kernel that leaves its result beside its arguments."""

        @wraps(function)
        def operation(*args, **kwargs):
            device = _device_of(function.__name__, args, kwargs)
            self._tally.operation(function.__name__)
            with self.on_host():
                return self._labels.label(function(*args, **kwargs), device)

        return operation

    def computed_by(self, module, name, reference):
        """Have `module.name` do its own work on the host, but return what `reference` does.

        Its launches are checked and counted and compute nothing, so they need no stand-in.
        """
        launching = getattr(module, name)

        def computed(*args, **kwargs):
            with mock.patch.object(self, "_skips_launches", True):
                output = launching(*args, **kwargs)
            self._tally.record(lambda: output.copy_(reference(*args, **kwargs)))
            with self.on_host():
                return output.copy_(reference(*args, **kwargs))

        self._undo.enter_context(mock.patch.object(module, name, computed))

    def read_by_reference(self):
        """Stand in for the ragged kernel, and for the one that reads selected entries.

        In a graph the first follows `GraphTables`, and the second its input's tensors, as they do.
        """
        latest, update = WeakKeyDictionary(), GraphTables.update

        def noting_update(tables, plan):
            if updated := update(tables, plan):
                latest[tables] = plan
            return updated

        def reference(inputs):
            if isinstance(inputs.plan, GraphPlan):
                stacks = latest.get(inputs.plan.tables, inputs.plan).stacks
                idle = [()] * (len(inputs.queries) - len(stacks))
                inputs = replace(inputs, plan=AttentionPlan([*stacks, *idle]))
            unused = (inputs.layout.tail_positions < 0)[:, None, :, None]  # the kernel loads none
            keys, values = (
                x.masked_fill(unused, 0) for x in (inputs.tail_keys, inputs.tail_values)
            )
            return tiled.attend(replace(inputs, tail_keys=keys, tail_values=values))

        self._undo.enter_context(mock.patch.object(GraphTables, "update", noting_update))
        self.computed_by(gpu_ragged, "attend", reference)
        for name in ("attend", "logits"):
            self.computed_by(gpu_selected, name, partial(_of_selected, getattr(selected, name)))

    def launch(self, name, compute, grid, *args, **kwargs):
        """Every Triton launch comes here. Triton launches on the current device."""
        device = _device_of(name, args, kwargs)
        if device.index != self._labels.current:
            raise AssertionError(f"{name} is launched on cuda:{self._labels.current}, not {device}")
        if not all(type(size) is int and size >= 0 for size in grid) or max([0, *grid[1:]]) > 65535:
            raise AssertionError(f"CUDA has no grid {grid} for {name}")
        self._tally.launch(name)
        if not self._skips_launches:
            self._tally.record(partial(compute, grid, *args, **kwargs))
            with self.on_host():
                compute(grid, *args, **kwargs)

    def _load(self, real_load, kernel):
        name = kernel.rpartition(".")[2]
        if self._triton is None:
            raise ModuleNotFoundError("No module named 'triton' (pretend)")
        if self._triton == "stand-ins":
            return _Launcher(partial(self.launch, name, partial(self._by_stand_in, name)))
        assert self._triton == "interpreter" and os.environ.get("TRITON_INTERPRET") == "1"
        real = real_load(kernel)
        return _Launcher(partial(self.launch, name, lambda grid, *x, **y: real[grid](*x, **y)))

    def _by_stand_in(self, kernel, grid, *args, **kwargs):
        if kernel not in self.stand_ins:
            raise AssertionError(f"The pretend device has no stand-in for the kernel {kernel}")
        self.stand_ins[kernel](grid, *args, **kwargs)


def _of_selected(reference, inputs):
    """The reference reads `segments` and the kernel `lines`, so those must be the same entries."""
    stored, fields = inputs.stored, [Field.ENTRIES, Field.KEYS + SideField.DATA]
    assert all(x.is_contiguous() for x in (stored.counts, stored.places, stored.lines))
    assert inputs.tail_rows.is_contiguous() and inputs.tail_columns.is_contiguous()
    for row, lines in enumerate(stored.lines):
        if not inputs.seen[row].any():  # the kernel reads nothing of an idle row
            continue
        used = lines[lines[:, Field.ENTRIES] > 0]
        held = [[len(x.keys), x.keys.data_ptr()] for x in stored.segments(row) if len(x.keys)]
        assert used[:, fields].tolist() == held, f"The lines of row {row} are not its segments'"
        assert set(used[:, Field.STORAGE].tolist()) <= stored.storages
    return reference(inputs)


class _Launcher:
    """In place of a Triton kernel, which is launched as `kernel[grid](...)`."""

    def __init__(self, launch):
        self._launch = launch

    def __getitem__(self, grid):
        return partial(self._launch, grid if isinstance(grid, tuple) else (grid,))


def _device_of(name, args, kwargs):
    devices = {where(tensor) for tensor in tensors_in((args, kwargs))}
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        raise AssertionError(f"{name} is given tensors on {sorted(map(str, devices))}")
    return devices.pop()
