"""Which steps of a run are replayed from a CUDA graph, and when a new graph is recorded.

With few tokens, a GPU finishes a step's kernels sooner than Python can launch them. A graph serves
every step of up to so many rows and leading tokens, whichever contexts the rows read.
"""

import logging
from collections.abc import Collection, Mapping
from functools import cache, cached_property

import torch
from torch import nn

from kvcomp.attention.gpu.tables import is_readable
from kvcomp.cache.segment import TAIL_LIMIT
from kvcomp.engine.forward import RowInput
from kvcomp.engine.recorded_step import GraphSize, NotRecordableError, RecordedStep
from kvcomp.engine.rows import RowTable
from kvcomp.engine.runtime import Runtime

log = logging.getLogger(__name__)

# Recording costs a few ordinary steps. So at least this many must remain, and lie between two.
_STEPS_PER_RECORDING = 8
_STEPS_AFTER_NO_MEMORY = 256
_FREE_ROWS = 64  # up to here, spare rows cost a GPU next to nothing: it waits for the weights
_ROOM_STEP = 64  # tails grow by this many tokens, as each growth outdates the graphs
# Beyond the last, an 8B model's step takes an H100 about as long as Python takes to launch it.
_LEADING_TOKENS = (0, 128, 256, 512)


class StepGraphs:
    """There is a graph without leading tokens for each power of two of rows, and one for each
    other number of `_LEADING_TOKENS`, as wide as the batch has been. Each has a stream and memory
    of its own.
    """

    def __init__(self, runtime: Runtime, table: RowTable) -> None:
        self._runtime, self._table = runtime, table
        self._steps: dict[GraphSize, RecordedStep] = {}
        self._since_recording = _STEPS_PER_RECORDING
        self._steps_with_leading = 0
        self.is_on = (
            runtime.cuda_graphs
            and runtime.parts.input_device.type == "cuda"
            and runtime.backend not in ("eager", "sdpa")
        )

    def ready_for(self, steps_left: Mapping[RowInput, int], remembers: bool) -> RecordedStep | None:
        """A graph that is pointed at these rows, each of which has at most so many steps.

        It must keep queries and hidden states if a row `remembers` them. Rows may change slots.
        """
        self._since_recording += 1
        self._drop_outdated()
        row_inputs = steps_left.keys()
        if (size := self._size_for(row_inputs)) is None:
            return None
        self._steps_with_leading += size.leading > 0
        if self._has_hooks():
            self._steps.clear()
        fitting, larger = list[GraphSize](), list[GraphSize]()
        for own in sorted(self._steps, key=sum):
            if own.slots >= size.slots and own.leading >= size.leading:
                is_near = own.leading == size.leading and own.slots <= max(size.slots, _FREE_ROWS)
                (fitting if is_near else larger).append(own)
        if graph := self._first_to_serve(fitting, row_inputs, remembers):
            return graph
        # There is no telling how many questions will come, but by how many have.
        uses = self._steps_with_leading if size.leading else max(steps_left.values())
        # While rows keep bringing new selectors, a graph would be outdated before it had paid off.
        if min(self._since_recording, uses, self._table.lanes.settled_calls) < _STEPS_PER_RECORDING:
            return self._first_to_serve(larger, row_inputs, remembers)
        if not is_readable(self._table.attention_plan(self._table.slots)):  # later rows may be
            _warn_once("no kernel reads narrowed keys or a press's own codec in place")
            return None
        longest = max(x.row.tail_length + len(x.ids) + n - 1 for x, n in steps_left.items())
        room = min(TAIL_LIMIT, -(-longest // _ROOM_STEP) * _ROOM_STEP)
        self._record(row_inputs, size, room, remembers)
        return self._steps.get(size)

    def _size_for(self, row_inputs: Collection[RowInput]) -> GraphSize | None:
        """None if no graph can serve the step."""
        table, leading = self._table, 0
        if len(row_inputs) < len(table) or not table.has_all_layers(self._runtime.parts.layers):
            return None
        for own in (x for x in row_inputs if x.tokens is not None or len(x.ids) > 1):
            is_text = own.tokens is None or not (own.tokens.embeddings or own.tokens.images)
            if not (is_text and own.into_tail) or own.row.tail_length:
                return None
            if own.lane is not None and len(own.ids) > 1:  # each token would need the row's index
                return None
            leading += len(own.ids) - 1
        if leading > _LEADING_TOKENS[-1]:
            return None
        slots = 1 << (len(row_inputs) - 1).bit_length()
        if leading:
            slots = max([slots, *(x.slots for x in self._steps if x.leading)])
        return GraphSize(slots, next(x for x in _LEADING_TOKENS if x >= leading))

    def _first_to_serve(
        self, sizes: list[GraphSize], row_inputs: Collection[RowInput], remembers: bool
    ) -> RecordedStep | None:
        graphs = (self._steps[size] for size in sizes)
        return next((x for x in graphs if x.point_at(row_inputs, self._table, remembers)), None)

    def _record(
        self, row_inputs: Collection[RowInput], size: GraphSize, room: int, remembers: bool
    ) -> None:
        self._since_recording, table = 0, self._table
        for own in list(self._steps):
            if own.leading == size.leading and (own.leading or own.slots == size.slots):
                del self._steps[own]
        try:
            self._check_model()
            table.compact()
            tails = table.fix_tails(size.slots, room)
            self._drop_outdated()
            self._steps[size] = RecordedStep(
                self._runtime, row_inputs, table, tails, size, remembers
            )
        except NotRecordableError as error:
            _warn_once(str(error))
            self.is_on = False
            self.release()
        except torch.OutOfMemoryError:
            _warn_once("there is no memory for one at present")
            self._since_recording = -_STEPS_AFTER_NO_MEMORY
            self.release()

    def _drop_outdated(self) -> None:
        self._steps = {
            size: step
            for size, step in self._steps.items()
            if self._table.has_tails(step.tails) and not step.runs.is_outdated
        }

    def release(self) -> None:
        """Free the graphs, and let the tails shrink again."""
        self._steps.clear()
        self._table.release_tails()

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
