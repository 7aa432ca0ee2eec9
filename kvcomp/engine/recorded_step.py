"""A step in which each row feeds one token, recorded as a CUDA graph for a fixed number of rows.

Everything that differs from step to step lies in tensors that keep their addresses: the inputs
here, the table's tails, and the tables in which `FixedReads` says what each row reads. Spare rows
read nothing, and write to slots that no row has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kvcomp.attention.backends import attend
from kvcomp.attention.gpu.fixed import FixedReads
from kvcomp.attention.interface import AttentionInput, Layout
from kvcomp.cache.reads import Reads
from kvcomp.cache.recent import InputRecord, Lookback, TokenInputs
from kvcomp.cache.row_table import Tails
from kvcomp.cache.transfer import upload
from kvcomp.engine.cuda_graph import Graph, NotRecordableError, RefusingWaits
from kvcomp.engine.forward import Feed
from kvcomp.engine.hooks import NewEntries, attention_hooked
from kvcomp.engine.runtime import Runtime
from kvcomp.engine.storing_call import StoringCall
from kvcomp.model import caches
from kvcomp.model.calls import CACHE_KEYWORD
from kvcomp.press.base import Press

_ANY_POSITION = 2**31  # so that a window is always applied
_AGREEMENT = 1e-3  # of a replay with the same kernels launched one by one, as a share of the norm
# By model, once it has been tried: why its step cannot be recorded, or None.
_obstacles: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class _Outputs:
    logits: Tensor  # [rows, vocabulary]
    record: InputRecord | None = None  # for decoding presses


class ReplayedCall:
    """What a replay leaves for the rows. A step reads it as it reads a `ForwardCall`."""

    def __init__(self, outputs: _Outputs, feeds: Sequence[Feed]) -> None:
        self._logits = outputs.logits[: len(feeds)].clone()
        by_limit: dict[int | None, list[Feed]] = {}
        for feed in feeds:
            if feed.lookback != 0:
                by_limit.setdefault(feed.lookback, []).append(feed)
        self._remembered: dict[Feed, tuple[InputRecord, range]] = {}
        for own in by_limit.values():
            assert outputs.record is not None
            record = outputs.record.select([x.row.slot for x in own])
            self._remembered |= {x: (record, range(at, at + 1)) for at, x in enumerate(own)}

    def logits(self, wanted: Sequence[int]) -> Tensor:
        return self._logits

    def lookback_after(self, feed: Feed, before: Lookback) -> Lookback:
        if feed.lookback == 0:
            return before
        return before.plus(*self._remembered[feed], feed.lookback)

    def recurrent_states(self, number: int) -> caches.RecurrentStates:
        return {}


class RecordedStep:
    def __init__(
        self, runtime: Runtime, feeds: Sequence[Feed], reads: Reads, tails: Tails, rows: int
    ) -> None:
        """Record a step of `rows` rows, or raise `NotRecordableError`. The feeds are in slot order.

        Their step runs several times here. That does no harm, as each run rewrites the same slots.
        """
        model = runtime.parts.root
        if obstacle := _obstacles.get(model):
            raise NotRecordableError(obstacle)
        self.rows, self.tails = rows, tails
        self.remembers = any(feed.lookback != 0 for feed in feeds)
        self._device = runtime.parts.input_device
        self._inputs = torch.empty(4, rows, 1, dtype=torch.long, device=self._device)
        self._fixed, self._graph = FixedReads(reads, rows), Graph(self._device)
        self._fill(feeds)

        def run(cache_length: int) -> _Outputs:
            call = _FixedCall(runtime, self._inputs, reads, self._fixed, tails, self.remembers)
            return call.run(cache_length)

        with self._graph.on_own_stream():
            expected = run(max(feed.row.seen for feed in feeds)).logits[: len(feeds)].float()
            if not self._fixed.recordable:
                raise NotRecordableError("the Triton kernel cannot run")
            try:
                self._record(run, expected, is_first=model not in _obstacles)
            except NotRecordableError as error:
                _obstacles[model] = str(error)
                raise
            _obstacles[model] = None

    def _record(self, run: Callable[[int], _Outputs], expected: Tensor, is_first: bool) -> None:
        """A graph freezes the cache's length, so it is given a false one to see if it minds."""
        if is_first:
            with RefusingWaits():
                run(1)
        self._outputs = self._graph.record(lambda: run(1))
        self._graph.replay()
        error = (self._outputs.logits[: len(expected)] - expected).norm()
        if expected.isfinite().all() and not error <= _AGREEMENT * expected.norm():
            raise NotRecordableError("a replay gives other logits than the model does")

    def replay(self, feeds: Sequence[Feed], reads: Reads) -> ReplayedCall | None:
        """None if these feeds need other launches than those recorded."""
        needs_inputs = any(feed.lookback != 0 for feed in feeds)
        if needs_inputs and not self.remembers:
            return None
        if max(feed.row.tail_length for feed in feeds) >= _room(self.tails):
            return None
        if not self._fixed.update(reads):
            return None
        self._fill(feeds)
        self._graph.replay()
        return ReplayedCall(self._outputs, feeds)

    def _fill(self, feeds: Sequence[Feed]) -> None:
        """Each row's token, RoPE position id, position, and column in its tail."""
        lines = [
            (x.ids[0], x.row.seen + x.row.rope_offset, x.row.seen, x.row.tail_length) for x in feeds
        ]
        lines += [(feeds[0].ids[0], 0, -1, 0)] * (self.rows - len(feeds))
        self._inputs.copy_(upload(lines, self._device).T[..., None])


class _FixedCall(StoringCall):
    """One run of the model that reads only tensors of fixed shapes and addresses."""

    def __init__(
        self,
        runtime: Runtime,
        inputs: Tensor,
        reads: Reads,
        fixed: FixedReads,
        tails: Tails,
        remembers: bool,
    ) -> None:
        super().__init__(runtime.parts, runtime.backend)
        self._reads, self._fixed, self._tails = reads, fixed, tails
        self.compresses = remembers
        self._ids, self._position_ids, positions, columns = inputs
        self.positions = self._position_ids
        ages = columns - torch.arange(_room(tails), device=inputs.device)
        tail_positions = torch.where(ages >= 0, positions - ages, -1)
        self._layout = Layout(positions, tail_positions, _ANY_POSITION, padded=True)
        self._slots, self._columns = torch.arange(len(columns), device=inputs.device), columns[:, 0]
        self._inputs: dict[int, TokenInputs] = {}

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
                position_ids=self._position_ids,
                use_cache=True,
                **{CACHE_KEYWORD: cache},
            ).logits[:, 0]
        return _Outputs(logits, InputRecord.of(self._inputs) if self.compresses else None)

    def attend_and_keep(self, new: NewEntries) -> tuple[Tensor, Any]:
        queries, keys, values = new.in_one_dtype()
        tail_keys, tail_values = (x[: len(queries)] for x in self._tails[new.layer])
        tail_keys[self._slots, :, self._columns] = keys[:, :, 0]
        tail_values[self._slots, :, self._columns] = values[:, :, 0]
        inputs = AttentionInput(
            queries, tail_keys, tail_values, self._layout, new.rule, self._reads, new.layer,
            fixed=self._fixed,
        )  # fmt: skip
        return attend(inputs, self.backend).movedim(3, 1), inputs

    def store(
        self, attended: Any, hidden_states: Tensor, presses: Sequence[Press | None] | None
    ) -> None:
        self._inputs[attended.layer] = TokenInputs(
            attended.queries[:, :, :, 0], hidden_states[:, 0]
        )


def _room(tails: Tails) -> int:
    return min(keys.shape[2] for keys, _ in tails.values())
