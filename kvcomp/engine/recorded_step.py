"""A step, recorded as a CUDA graph for a fixed number of tokens.

The model gets each token as a sequence of its own. First comes a token for each slot of the table:
its row's last, which attends to the row's segments and its tail. Then come the *leading* tokens,
of the rows that feed several, such as a question. Those rows' tails were empty, so a leading token
attends to its row's segments, and to the leading tokens of that row up to itself.

Everything that differs from step to step lies in tensors that keep their addresses: the inputs
here, the table's tails, and the `GraphTables`, which say what each token reads. Spare
tokens read nothing.
"""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kvcomp.attention.backend import attend
from kvcomp.attention.gpu.tables import GraphPlan
from kvcomp.attention.inputs import AttentionInput, AttentionRule, Layout
from kvcomp.attention.plan import EMPTY_PLAN, AttentionPlan
from kvcomp.cache.transfer import upload
from kvcomp.engine.forward import OnLayer, RowInput, counting_from, last_tokens, lookback_recorder
from kvcomp.engine.hooks import NewEntries, StoringCall, attention_hooked
from kvcomp.engine.layer_views import AttendedLayer
from kvcomp.engine.rows import InputRecord, Remembered, Row, RowTable, Tails, TokenInputs
from kvcomp.engine.runtime import Runtime
from kvcomp.engine.selection.call import RecordedRuns, RunOutcome, Selecting, dense_plans
from kvcomp.model import caches
from kvcomp.model.calls import CACHE_KEYWORD
from kvcomp.press.base import Press

_ANY_POSITION = 2**31  # so that a window is always applied
_AGREEMENT = 1e-3  # of a replay with the same kernels launched one by one, as a share of the norm
# By model, once it has been tried: why its step cannot be recorded, or None.
_obstacles: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
_ONE_AT_A_TIME = threading.Lock()  # as PyTorch asks of captures in one process
_STREAM_POOL = 32  # `torch.cuda.Stream()` hands out so many in turn
_taken_streams: set[Any] = set()
_free_streams: defaultdict[torch.device, list[Any]] = defaultdict(list)

Result = TypeVar("Result")


class NotRecordableError(Exception):
    """Its message says what a CUDA graph cannot hold."""


class GraphSize(NamedTuple):
    slots: int
    leading: int  # tokens


@dataclass(frozen=True, eq=False)
class _Outputs:
    """The next replay overwrites these, so whatever outlasts a step is copied out of them."""

    logits: Tensor  # [tokens, vocabulary]
    record: InputRecord  # for decoding presses; without any, it has no tokens
    rules: dict[int, AttentionRule]  # by layer, in the order in which they ran
    selections: list[RunOutcome]


class RecordedStep:
    def __init__(
        self,
        runtime: Runtime,
        row_inputs: Collection[RowInput],
        table: RowTable,
        tails: Tails,
        size: GraphSize,
        remembers: bool,
    ) -> None:
        """Record the rows' step, or raise `NotRecordableError`.

        It runs several times here. That does no harm, as each run rewrites the same columns. If
        it `remembers`, it keeps the queries and hidden states of all layers.
        """
        model = runtime.parts.root
        if obstacle := _obstacles.get(model):
            raise NotRecordableError(obstacle)
        self.size, self.tails, self.remembers = size, tails, remembers
        self._device = runtime.parts.input_device
        self._inputs = torch.empty(5, sum(size), dtype=torch.long, device=self._device)
        self._graph, self._parts = Graph(self._device), runtime.parts
        self.runs = RecordedRuns(table.lanes.groups, self._device)
        by_layers = {
            layers: None if plan is None else GraphPlan(plan, size.slots)
            for layers, plan in self._dense_plans(row_inputs, table).items()
        }
        plans, leading = [*by_layers.values()], None
        if size.leading:
            likely = table.attention_plan(table.slots)
            plans.append(leading := GraphPlan(_leading_plan(row_inputs), size.leading, likely))
        self._tables = [None if plan is None else plan.tables for plan in plans]
        real = upload(self._fill(row_inputs, table), self._device)

        def run(cache_length: int) -> _Outputs:
            selecting = Selecting(runtime.parts, runtime.backend, self.runs.runs, by_layers)
            call = _FixedCall(runtime, self._inputs, selecting, leading, tails, remembers)
            return call.run(cache_length)

        with self._graph.on_own_stream():
            first = run(max(x.row.seen for x in row_inputs))
            unfit = [x for x in plans if x and not x.recordable]
            if unfit or any(x.used_reference for x in first.selections):
                raise NotRecordableError("the Triton kernel cannot run")
            logits, selects = first.logits, bool(first.selections)
            del first
            try:
                self._record(run, logits, real, is_first=selects or model not in _obstacles)
            except NotRecordableError as error:
                if not selects:  # or it may be the press's doing, and not the model's
                    _obstacles[model] = str(error)
                raise
            _obstacles[model] = None

    def _record(
        self, run: Callable[[int], _Outputs], logits: Tensor, real: Tensor, is_first: bool
    ) -> None:
        """A graph freezes the cache's length, so it is given a false one to see if it minds."""
        if is_first:
            with _RefusingWaits():
                run(1)
        self.outputs = self._graph.record(lambda: run(1))
        self._graph.replay()
        real = real.to(logits.device)
        error, norm = (
            torch.linalg.vector_norm(x, dim=1, dtype=torch.float32)[real].norm()
            for x in (self.outputs.logits - logits, logits)
        )
        if norm.isfinite() and not error <= _AGREEMENT * norm:
            raise NotRecordableError("a replay gives other logits than the model does")

    def point_at(self, row_inputs: Collection[RowInput], table: RowTable, remembers: bool) -> bool:
        """Before each replay. False if these rows need other launches than those recorded."""
        if remembers and not self.remembers:
            return False
        if max(x.row.tail_length + len(x.ids) for x in row_inputs) > _room(self.tails):
            return False
        if len(table.slots) > self.size.slots:
            table.compact()
        if not self.runs.serves([x.lane for x in row_inputs if x.lane]):
            return False
        plans = [*self._dense_plans(row_inputs, table).values()]
        plans += [_leading_plan(row_inputs)] if self.size.leading else []
        return all(
            plan is None if tables is None else tables.update(plan or EMPTY_PLAN)
            for tables, plan in zip(self._tables, plans, strict=True)
        )

    def replay(self, row_inputs: Collection[RowInput], table: RowTable) -> np.ndarray:
        """Returns where the `outputs` have each of the rows' tokens."""
        places = self._fill(row_inputs, table)
        self._graph.replay()
        return places

    def _dense_plans(
        self, row_inputs: Collection[RowInput], table: RowTable
    ) -> Mapping[tuple[int, ...], AttentionPlan | None]:
        """Of the slots."""
        lanes = {x.row.slot: x.lane for x in row_inputs if x.lane}
        plan = table.attention_plan(table.slots)
        return dense_plans(plan, lanes, self.runs.groups, self._parts.layers)

    def _fill(self, row_inputs: Collection[RowInput], table: RowTable) -> np.ndarray:
        """Each token's id, RoPE position id, position, slot, and column in its tail."""
        rows, size = [x.row for x in row_inputs], self.size
        counts, slots = np.array([len(x.ids) for x in row_inputs]), np.array([x.slot for x in rows])
        # Leading tokens lie in the order of their slots.
        by_slot = np.bincount(slots, counts - 1).astype(np.int64)
        places = counting_from(size.slots + (by_slot.cumsum() - by_slot)[slots], counts)
        places[counts.cumsum() - 1] = slots
        positions = counting_from([row.seen for row in rows], counts)
        lines = np.zeros((5, sum(size)), np.int64)
        lines[0], lines[2] = next(iter(row_inputs)).ids[0], -1
        lines[3, : size.slots] = np.arange(size.slots)
        lines[:, places] = [
            [token for x in row_inputs for token in x.ids],
            positions + np.repeat([row.rope_offset for row in rows], counts),
            positions,
            np.repeat(slots, counts),
            counting_from([row.tail_length for row in rows], counts),
        ]
        # Spare leading tokens write where the first slot's token then does.
        lines[4, size.slots + by_slot.sum() :] = lines[4, 0]
        self._inputs[0].copy_(table.upload_ids(lines[0], self._device))
        self._inputs[1:].copy_(upload(lines[1:], self._device))
        self.runs.point_at({x.lane: x.row.slot for x in row_inputs if x.lane})
        return places


def _leading_plan(row_inputs: Collection[RowInput]) -> AttentionPlan:
    leading = sorted((x for x in row_inputs if len(x.ids) > 1), key=lambda x: x.row.slot)
    return AttentionPlan([x.row.stacks for x in leading for _ in x.ids[1:]])


class GraphCall:
    """A step uses it as it uses a `ForwardCall`. The graph has been pointed at the rows."""

    def __init__(
        self,
        graph: RecordedStep,
        row_inputs: Sequence[RowInput],
        table: RowTable,
        on_layer: OnLayer | None,
    ) -> None:
        self._graph, self._row_inputs = graph, row_inputs
        self._table, self._on_layer = table, on_layer
        self._starts = [0, *accumulate([len(x.ids) for x in row_inputs])]

    def logits(self, wanted: Sequence[int]) -> Tensor:
        """They hold until the next replay. `on_layer` gets the layers once all have run."""
        graph, outputs = self._graph, self._graph.outputs
        self._places = graph.replay(self._row_inputs, self._table)
        if self._on_layer is not None:
            record = outputs.record.select(self._places) if graph.remembers else outputs.record
            new = record.by_layer()
            for layer, rule in outputs.rules.items():
                self._on_layer(AttendedLayer(layer, rule, new[layer], None, graph.tails[layer]))
        places = self._places[last_tokens(self._starts, wanted)]
        if (places == np.arange(len(places))).all():
            return outputs.logits[: len(places)]
        return outputs.logits.index_select(0, upload(places, outputs.logits.device))

    def selections(self) -> list[RunOutcome]:
        pairs = zip(self._graph.outputs.selections, self._graph.runs.keys, strict=True)
        return [outcome._replace(keys=keys) for outcome, keys in pairs]

    def remembered(self) -> dict[Row, Remembered]:
        recorder = lookback_recorder(self._row_inputs, self._starts)
        record, wanted = self._graph.outputs.record, recorder.tokens.items()
        return recorder.remembered({x: record.select(self._places[own]) for x, own in wanted})


class _FixedCall(StoringCall):
    """One run of the model that reads only tensors of fixed shapes and addresses."""

    compresses = True

    def __init__(
        self,
        runtime: Runtime,
        inputs: Tensor,
        selecting: Selecting,
        leading: GraphPlan | None,
        tails: Tails,
        remembers: bool,
    ) -> None:
        super().__init__(runtime.parts, runtime.backend)
        self._selecting, self._tails, self._remembers = selecting, tails, remembers
        self._plans = EMPTY_PLAN, leading or EMPTY_PLAN  # the slots' are those of `selecting`
        self._ids, self.positions = inputs[:2, :, None]
        count = 0 if leading is None else len(leading.stacks)
        self._sizes = [inputs.shape[1] - count, count][: 1 + bool(count)]  # slots, leading tokens
        blocks = inputs[2:].split(self._sizes, dim=1)
        self._tail_places = [(slots, columns) for _, slots, columns in blocks]
        positions, _, columns = blocks[0][..., None]
        ages = columns - torch.arange(_room(tails), device=inputs.device)
        tail_positions = torch.where(ages >= 0, positions - ages, -1)
        self._layouts = [Layout(positions, tail_positions, _ANY_POSITION, padded=True)]
        for positions, slots, _ in blocks[1:]:
            own_positions = torch.where(slots[:, None] == slots, positions, -1)
            layout = Layout(positions[:, None], own_positions, _ANY_POSITION, padded=True)
            self._layouts.append(layout)
        self._inputs: dict[int, TokenInputs] = {}
        self._rules: dict[int, AttentionRule] = {}

    def run(self, cache_length: int) -> _Outputs:
        parts = self.parts
        if any(layer.temperature is not None for layer in parts.layers.values()):
            cache_length = 1  # what it makes of the length is corrected, and must round alike
        cache = self.cache = caches.PassThroughCache(
            parts.decoder.config, parts.layers, cache_length
        )
        with attention_hooked(parts, lambda given: self if given is cache else None):
            logits = parts.root(
                input_ids=self._ids,
                position_ids=self.positions,
                use_cache=True,
                **{CACHE_KEYWORD: cache},
            ).logits[:, 0]
        return _Outputs(logits, InputRecord.of(self._inputs), self._rules, self._selecting.finish())

    def attend_and_keep(self, new: NewEntries) -> tuple[Tensor, Any]:
        queries, *entries = new.in_one_dtype()
        keys, values = (
            self._write(tail, x[:, :, 0])
            for tail, x in zip(self._tails[new.layer], entries, strict=True)
        )
        by_block = [
            AttentionInput(
                own, keys[block], values[block], self._layouts[block], new.rule,
                self._plans[block], new.layer,
            )
            for block, own in enumerate(queries.split(self._sizes))
        ]  # fmt: skip
        return self._attend_by_block(by_block), (queries, by_block)

    def _write(self, tail: Tensor, new: Tensor) -> list[Tensor]:
        """Store keys or values `[tokens, H, D]`, and return each block's `[tokens, H, T, D]`."""
        blocks = new.split(self._sizes)
        for (slots, columns), own in reversed(list(zip(self._tail_places, blocks, strict=True))):
            tail[slots, :, columns] = own
        shared = (x.contiguous().transpose(0, 1).expand(len(x), -1, -1, -1) for x in blocks[1:])
        return [tail[: self._sizes[0]], *shared]

    def attend_again(
        self, attended: Any, queries: Tensor, rule: AttentionRule
    ) -> tuple[Tensor, Any]:
        pairs = zip(attended[1], queries.split(self._sizes), strict=True)
        by_block = [inputs.asked_by(own, rule) for inputs, own in pairs]
        return self._attend_by_block(by_block), (queries, by_block)

    def _attend_by_block(self, by_block: list[AttentionInput]) -> Tensor:
        outputs = [self._selecting.attend(by_block[0])]
        outputs += [attend(inputs, self.backend) for inputs in by_block[1:]]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).movedim(3, 1)

    def store(
        self, attended: Any, hidden_states: Tensor, presses: Sequence[Press | None] | None
    ) -> None:
        queries, [inputs, *_] = attended
        new = TokenInputs(queries[:, :, :, 0], hidden_states[:, 0])
        if not self._remembers:  # packing a full tail needs only their shapes
            new = TokenInputs(*(x.new_empty(0, *x.shape[1:]) for x in new))
        self._inputs[inputs.layer], self._rules[inputs.layer] = new, inputs.rule


def _room(tails: Tails) -> int:
    return min(keys.shape[2] for keys, _ in tails.values())


class Graph:
    """A CUDA graph with a stream that no other live graph has.

    cuBLAS keeps a workspace for each stream, whose address a graph records. PyTorch frees it with
    any graph that was recorded on that stream, so graphs that shared one would outlive theirs.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _take_stream(device)
        self._held = [torch.cuda.CUDAGraph()]
        free = _free_streams[device]
        weakref.finalize(self, _give_back, self._held, self._stream, free).atexit = False

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """A function must run here once before it is recorded, to set up its libraries."""
        with _ONE_AT_A_TIME, torch.cuda.device(self._device):
            usual = torch.cuda.current_stream()
            # The stream's last graph may still be running, in memory that this one will be given.
            torch.cuda.synchronize()
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                usual.wait_stream(self._stream)

    def record(self, function: Callable[[], Result]) -> Result:
        """Within `on_own_stream`. Each `replay` fills the tensors of the result anew."""
        collects = gc.isenabled()
        gc.disable()  # freeing any other graph meanwhile would spoil the capture
        try:
            with torch.cuda.graph(
                self._held[0], stream=self._stream, capture_error_mode="thread_local"
            ):
                return function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # a kernel may wait where `_RefusingWaits` cannot see it
            raise NotRecordableError(f"the capture failed ({error})") from error
        finally:
            if collects:
                gc.enable()

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            self._held[0].replay()


def _take_stream(device: torch.device) -> Any:
    with _ONE_AT_A_TIME:
        if _free_streams[device]:
            return _free_streams[device].pop()
        for _ in range(_STREAM_POOL):
            if (stream := torch.cuda.Stream(device)) not in _taken_streams:
                _taken_streams.add(stream)
                return stream
    raise NotRecordableError("every CUDA stream has a graph already")


def _give_back(held: list[Any], stream: Any, free: list[Any]) -> None:
    held.clear()  # first, as this frees the stream's workspace
    free.append(stream)


class _RefusingWaits(TorchDispatchMode):
    """Raises at an operation that needs the host, which a graph cannot hold.

    Try a function under this first: a capture that fails can leave the device's random generator
    unusable. Unlike `torch.cuda.set_sync_debug_mode`, it affects only this thread.
    """

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _needs_host(operation, args, kwargs):
            raise NotRecordableError(f"the step's {operation} waits for the device")
        if operation._can_decompose():  # in inference mode, its parts would go unseen
            with self:
                return operation.decompose(*args, **kwargs)
        return operation(*args, **kwargs)


def _needs_host(operation: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    aten, packet = torch.ops.aten, operation.overloadpacket
    if packet in (aten.index, aten.index_put, aten.index_put_):
        indices = [x for x in args[1] if x is not None]
        return any(x.dtype == torch.bool or x.device != args[0].device for x in indices)
    if packet is aten._to_copy:
        return kwargs.get("device", args[0].device).type != args[0].device.type
    if packet is aten.copy_:
        return isinstance(args[1], Tensor) and args[0].device != args[1].device
    if packet is aten.repeat_interleave and kwargs.get("output_size") is not None:
        return False
    return Tag.data_dependent_output in operation.tags or Tag.dynamic_output_shape in operation.tags
