"""What a scheduler has in flight: the rows, the contexts that they read, and whose they are."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary, WeakSet

from kvcomp.engine.callers import Caller, Callers, Ticket, free_frames
from kvcomp.engine.context import Context, PlannedContext, outcome_of
from kvcomp.engine.cuda_graphs import StepGraphs
from kvcomp.engine.decode import LaunchedStep, RunningRequest
from kvcomp.engine.memory import MemoryPlan, lane_bytes
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.rows import RowTable
from kvcomp.engine.runtime import Runtime
from kvcomp.errors import Failure


class Batch:
    def __init__(self, runtime: Runtime, memory: MemoryPlan, callers: Callers) -> None:
        self._runtime, self._memory, self.callers = runtime, memory, callers
        self.compressed = WeakSet[PlannedContext]()  # for as long as anyone may ask of them
        self.owners = WeakKeyDictionary[PlannedContext | RunningRequest, Caller]()
        # Each context's copy on the model's devices; None if it lies there already.
        self.placed = WeakKeyDictionary[Context, Context | None]()
        self.ended = 0  # requests, in this step
        self.has_outgrown = False  # whether a row has come to hold more than was set aside
        self._have_no_rows()

    def _have_no_rows(self) -> None:
        self.running: dict[RunningRequest, int] = {}  # with the bytes set aside; the oldest first
        self._tickets: dict[RunningRequest, Ticket] = {}
        # A row whose last step has been launched has left the table, and is still running.
        self.table = RowTable(self._runtime.counts_reads)
        self.graphs = StepGraphs(self._runtime, self.table)
        self._unread: LaunchedStep | None = None

    def in_turn(self) -> list[Caller]:
        """As `Callers.in_turn`, less the newest conversations that would not fit when read.

        They are read a turn each, so all would grow together, and none could give its memory back.
        """
        in_turn = self.callers.in_turn()
        if len(in_turn) < 2:
            return in_turn
        needed, held_back = 0, set[Caller]()
        for caller in filter(set(in_turn).__contains__, self.callers.served):
            plan = caller.waiting[0].request.context
            if isinstance(plan, PlannedContext) and plan.past is not None:
                is_first, needed = not needed, needed + self._memory.prefill_bytes([plan])
                if not (is_first or outcome_of(plan.past) or self._memory.fits(needed)):
                    held_back.add(caller)
        return [x for x in in_turn if x not in held_back]

    def held_bytes(self) -> int:
        """On the devices: the contexts that are alive, and what the rows may come to hold."""
        contexts, on_host = self._contexts(), self._memory.host_bytes
        shared = {id(x.stack.layers): x.stack.layer_bytes - on_host(x) for x in contexts}
        shared |= {id(x.index.parts): x.index_bytes for x in contexts if x.index is not None}
        return sum(shared.values()) + sum(self.running.values()) + self.lane_bytes()

    def lane_bytes(self, *joining: tuple[Request, Context]) -> int:
        """Buffers that earlier rows have left may be larger than these rows need."""
        rows = [(x.request, x.context) for x in self.running if x.context.selector is not None]
        return max(lane_bytes([*rows, *joining]), sum(x.nbytes for x in self.table.lanes.tensors()))

    def waits_for_host(self, more_bytes: int) -> bool:
        """Whether rows must end before so many more bytes may go to host memory."""
        if not (more_bytes and self.running):
            return False
        on_host = self._memory.host_bytes
        shared = {id(x.stack.layers): on_host(x) for x in self._contexts()}
        copies = sum(on_host(x.context) for x in self.running if x.context.is_rounded_later)
        return not self._memory.fits_on_host(sum(shared.values()) + copies + more_bytes)

    def _contexts(self) -> set[Context]:
        compressed = (x.outcome for x in self.compressed if isinstance(x.outcome, Context))
        return {*compressed, *(x.context for x in self.running)}

    def renew_memory_plan(self) -> None:
        """What is set aside for a row is not in memory until the row has grown."""
        grown = sum(max(0, x.cache_bytes - x.context.cache_bytes) for x in self.running)
        self._memory.renew(self.held_bytes() - sum(self.running.values()) + grown)
        for running in self.running:
            if running.press is not None:
                self._memory.watch(running.press, running.peak_bytes)

    def start(self, caller: Caller, ticket: Ticket, context: Context, size: int) -> None:
        if context not in self.placed:
            placed = context.on_devices_of(self._runtime.parts)
            self.placed[context] = None if placed is context else placed
        context = self.placed[context] or context
        running = RunningRequest(caller.runtime, ticket.request, context, ticket.streamed)
        self.table.add(running.row)
        self.running[running], self.owners[running], self._tickets[running] = size, caller, ticket

    def read_step(self, later: LaunchedStep | None = None) -> None:
        """Read the step that is unread, if any. A `later` one then takes its place."""
        step, self._unread = self._unread, later
        if step is None or not step.cache_bytes:
            return
        ends: Mapping[RunningRequest, Answer | Exception]
        try:
            ends = step.read(later)
        except Exception as error:  # such as a fault of the device, which shows only now
            ends = dict.fromkeys(step.cache_bytes, error)
        for running in [x for x in self.running if x in step.cache_bytes]:
            if running.request.streamer is not None:
                self._stream(running)
            if running.press is not None:
                self._memory.watch(running.press, running.peak_bytes)
                if running.cache_bytes > self.running[running]:
                    self.running[running], self.has_outgrown = running.cache_bytes, True
            if running in ends:
                caller, end = self.owners[running], ends[running]
                if isinstance(end, Answer) or caller.keeps_going:
                    self.end_row(running, end if isinstance(end, Answer) else Failure.of(end))
                else:
                    self.stop(caller, end)
        self.remove(list(ends))

    def _stream(self, running: RunningRequest) -> None:
        try:
            if not (caller := self.owners[running]).is_stopped:
                running.stream()
        except Exception as error:
            self.stop(caller, error)

    def end(self, caller: Caller, ticket: Ticket, outcome: Answer | Failure) -> None:
        caller.end(ticket, outcome)
        self.ended += 1

    def end_row(self, running: RunningRequest, outcome: Answer | Failure) -> None:
        self.end(self.owners[running], self._tickets[running], outcome)

    def stop(self, caller: Caller, error: Exception) -> None:
        """The error must not hold the rows of other callers, or the memory that they need."""
        if len(self.callers.joined) > 1 or Failure.of(error).out_of_memory:
            free_frames(error)
        caller.stop(error)

    def dismiss_stopped(self) -> bool:
        """Free what the callers hold that have stopped, and say whether any of them waits."""
        if not (stopped := [x for x in self.callers.served if x.is_stopped]):
            return False
        if any(x.started for x in stopped):
            self.read_step()  # an error loses no answer that has ended
        self.remove([x for x in self.running if self.owners[x] in stopped])
        for plan in [x for x in self.compressed if self.owners[x] in stopped]:
            self.compressed.discard(plan)  # whoever still holds it has it for good
        for caller in stopped:
            caller.dismiss()
        return not all(x.has_left for x in stopped)

    def remove(self, leaving: list[RunningRequest]) -> None:
        self.table.remove([running.row for running in leaving])
        for running in leaving:
            del self.running[running], self._tickets[running]
            if self._unread is not None:
                self._unread.discard(running)

    def put_back(self, keep: int) -> None:
        """The newest rows give up their memory, and will start again from their questions."""
        leaving = list(self.running)[keep:]
        for running in reversed(leaving):
            self._tickets[running].streamed = running.streamed
            self.owners[running].put_back(self._tickets[running])
        self.remove(leaving)

    def start_again(self) -> None:
        """As `put_back` of all rows, after a step that broke off at any point."""
        for running, ticket in self._tickets.items():
            ticket.streamed = running.streamed
        self._have_no_rows()
        for caller in self.callers.served:
            for ticket in reversed(list(caller.started)):
                caller.put_back(ticket)
