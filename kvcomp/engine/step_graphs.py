"""Which steps of a run are replayed from a CUDA graph, and when a new graph is recorded.

With few rows, a GPU finishes a step's kernels sooner than Python can launch them. A graph serves
every step in which all rows feed one token and no press runs, whichever contexts the rows read.
"""

import logging
from collections.abc import Sequence
from functools import cache, cached_property

import torch
from torch import nn

from kvcomp.attention.gpu.fixed import FixedReads
from kvcomp.cache.reads import Reads
from kvcomp.cache.row_table import TAIL_LIMIT, RowTable
from kvcomp.engine.cuda_graph import NotRecordableError
from kvcomp.engine.forward import Feed
from kvcomp.engine.recorded_step import RecordedStep, ReplayedCall
from kvcomp.engine.runtime import Runtime

log = logging.getLogger(__name__)

# Recording costs a few ordinary steps. So at least this many must remain, and lie between two.
_STEPS_PER_RECORDING = 8
_STEPS_AFTER_NO_MEMORY = 256
_FREE_ROWS = 64  # up to here, spare rows cost a GPU next to nothing: it waits for the weights
_ROOM_STEP = 64  # tails grow by this many tokens, as each growth outdates the graphs


class StepGraphs:
    def __init__(self, runtime: Runtime, table: RowTable) -> None:
        self._runtime, self._table = runtime, table
        self._steps: dict[int, RecordedStep] = {}  # by their bucket: a power of two of rows
        self._since_recording = _STEPS_PER_RECORDING
        self._is_on = runtime.cuda_graphs and runtime.parts.input_device.type == "cuda"

    def replay(self, feeds: Sequence[Feed], steps_left: Sequence[int]) -> ReplayedCall | None:
        """Run the step from a graph, or return None. `steps_left` is at most, for each feed."""
        if not self._is_on:
            return None
        self._since_recording += 1
        self._steps = {k: x for k, x in self._steps.items() if self._table.has_tails(x.tails)}
        if not self._suits(feeds):
            return None
        if self._has_hooks():
            self._steps.clear()
        bucket, reads = 1 << (len(feeds) - 1).bit_length(), self._table.reads(self._table.rows)
        for rows in sorted(self._steps):
            fits = bucket <= rows <= max(bucket, _FREE_ROWS)
            if fits and (call := self._steps[rows].replay(feeds, reads)):
                return call
        if min(self._since_recording, max(steps_left)) < _STEPS_PER_RECORDING:
            return None
        if not FixedReads(reads, bucket).recordable:  # later rows may be
            _warn_once("no kernel reads narrowed keys or a press's own codec in place")
            return None
        longest = max(x.row.tail_length + n for x, n in zip(feeds, steps_left, strict=True))
        self._record(feeds, reads, bucket, min(TAIL_LIMIT, -(-longest // _ROOM_STEP) * _ROOM_STEP))
        return self._steps[bucket].replay(feeds, reads) if bucket in self._steps else None

    def _record(self, feeds: Sequence[Feed], reads: Reads, bucket: int, room: int) -> None:
        self._since_recording = 0
        self._steps.pop(bucket, None)
        try:
            self._check_model()
            tails = self._table.fix_tails(bucket, room)
            self._steps[bucket] = RecordedStep(self._runtime, feeds, reads, tails, bucket)
        except NotRecordableError as error:
            _warn_once(str(error))
            self._is_on = False
            self.release()
        except torch.OutOfMemoryError:
            _warn_once("there is no memory for one at present")
            self._since_recording = -_STEPS_AFTER_NO_MEMORY
            self.release()

    def release(self) -> None:
        """Free the graphs, and let the tails shrink again."""
        self._steps.clear()
        self._table.release_tails()

    def _suits(self, feeds: Sequence[Feed]) -> bool:
        return (
            self._runtime.backend not in ("eager", "sdpa")
            and [feed.row for feed in feeds] == self._table.rows
            # A row's first step brings its question, which may hold images or embeddings.
            and all(x.tokens is None and x.into_tail for x in feeds)
            and self._table.has_all_layers(self._runtime.parts.layers)
        )

    def _check_model(self) -> None:
        parts = self._runtime.parts
        if parts.recurrent or not parts.takes_position_ids or parts.rope_switch is not None:
            raise NotRecordableError("the model's step depends on how long its rows are")
        if any(x.device != parts.input_device for x in parts.root.parameters()):
            raise NotRecordableError("the model is offloaded, or split over several devices")
        if parts.root.dtype.itemsize != 2 or torch.is_autocast_enabled("cuda"):
            raise NotRecordableError("the model is not in half precision, or autocast is on")
        if self._has_hooks():
            raise NotRecordableError("the model has forward hooks, which a replay would not call")

    def _has_hooks(self) -> bool:
        if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            return True
        return any(module._forward_hooks or module._forward_pre_hooks for module in self._modules)

    @cached_property
    def _modules(self) -> list[nn.Module]:
        return list(self._runtime.parts.root.modules())


@cache
def _warn_once(reason: str) -> None:
    log.warning(
        f"Steps run without CUDA graphs, which is slower with few rows: {reason}. "
        "Pass cuda_graphs=False to skip the attempt."
    )
