"""What attention needs so that a step can be recorded as a CUDA graph, and replayed on new rows."""

from weakref import ref

from kvcomp.attention.gpu.gather_plan import Plan, Shape, is_readable, share_out
from kvcomp.cache.reads import AttentionPlan


class GraphPlan:
    """Reads whose tables stay at the same addresses, so that a CUDA graph can be replayed on them.

    Give it to a step of `rows` rows as `AttentionInput.fixed`. The rows beyond those of `reads`
    read no segment. Run the step once, and record it if `recordable` is still true then. Before
    each replay, call `update`. It keeps no context alive.
    """

    def __init__(
        self, reads: AttentionPlan, rows: int, likely: AttentionPlan | None = None
    ) -> None:
        """The kernel is also compiled for the storages in `likely`, which later reads may have."""
        if len(reads.stacks) > rows:
            raise ValueError(f"{len(reads.stacks)} rows do not fit into a step of {rows}.")
        self.rows, self.recordable = rows, is_readable(reads)
        self._reads, self._likely = ref(reads), None if likely is None else ref(likely)
        self._plans: dict[Shape, Plan] = {}

    def plan(self, reads: AttentionPlan, shape: Shape) -> Plan | None:
        """Made when the step first runs, as layers may differ in their heads and devices."""
        if shape not in self._plans and is_readable(reads):
            later = set[int]()
            if self._likely and (likely := self._likely()) and is_readable(likely):
                later = share_out(likely, shape._replace(rows=len(likely.stacks))).storages
            self._plans[shape] = Plan(share_out(reads, shape), shape, True, later)
        return self._plans.get(shape)

    def update(self, reads: AttentionPlan) -> bool:
        """Point the recorded launches at `reads`, with no wait.

        If they cannot serve those, nothing changes and the answer is False. Record again then.
        """
        if reads is self._reads():
            return self.recordable
        if not (self.recordable and len(reads.stacks) <= self.rows and is_readable(reads)):
            return False
        changes = [(x, share_out(reads, x.shape, x.tile_size)) for x in self._plans.values()]
        if not all(plan.has_room_for(work) for plan, work in changes):
            return False
        for plan, work in changes:
            plan.write(work)
        self._reads = ref(reads)
        return True
