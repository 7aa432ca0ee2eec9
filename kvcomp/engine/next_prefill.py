"""The scheduler's rule for which waiting contexts to compress in one call."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from kvcomp.engine import prefill
from kvcomp.engine.context import Context, PlannedContext
from kvcomp.engine.memory import MemoryPlan
from kvcomp.engine.request import Request
from kvcomp.model.parts import ModelParts
from kvcomp.prompt.builder import Prompt


@dataclass
class _Candidate:
    """One row of a prefill."""

    first: PlannedContext
    plans: dict[PlannedContext, None] = field(default_factory=dict)  # all that share the row
    row_bytes: int = 0  # that their requests will need


def next_prefill(
    parts: ModelParts, memory: MemoryPlan, waiting: Iterable[Request], held: int, can_wait: bool
) -> list[PlannedContext]:
    """The context that the first request needs, and later ones for as long as they fit.

    `held` bytes are taken. If even the first does not fit, there are none while rows that
    `can_wait` are still running.
    """
    candidates = _candidates(memory, waiting)
    first_key = prefill.call_key(parts, candidates[0].first)
    chosen: list[PlannedContext] = []
    tokens = 0
    for candidate in candidates:
        plan = candidate.first
        if prefill.call_key(parts, plan) != first_key:
            continue
        tokens += _tokens_in_a_call(plan)
        held += memory.prefill_bytes(candidate.plans)
        if (chosen or can_wait) and not memory.fits(held, tokens, tokens * plan.scores_tokens):
            break
        if chosen and tokens > memory.max_tokens:
            break
        chosen += candidate.plans
        held += candidate.row_bytes
    return chosen


def _tokens_in_a_call(plan: PlannedContext) -> int:
    return min(len(plan.prompt.tokens), plan.chunk_size or plan.length)


def _candidates(memory: MemoryPlan, waiting: Iterable[Request]) -> list[_Candidate]:
    """Look a whole batch ahead, so that one prefill serves many rows as they come free.

    The last prompt is followed to its last request, so that all its presses share the prefill.
    """
    found: dict[Hashable, _Candidate] = {}
    prompts: set[Prompt] = set()
    tokens = 0
    for number, request in enumerate(waiting):
        plan = _first_uncompressed(request.context)
        if plan is None or plan.prompt not in prompts:
            if number >= memory.max_rows or tokens > memory.max_tokens:
                break
            if plan is None:
                continue
            prompts.add(plan.prompt)
            tokens += _tokens_in_a_call(plan)
        candidate = found.setdefault(prefill.row_key(plan), _Candidate(plan))
        candidate.plans[plan] = None
        candidate.row_bytes += memory.row_bytes(request)
    return list(found.values())


def _first_uncompressed(context: Context | PlannedContext) -> PlannedContext | None:
    """The plan itself, or the earliest of its pasts that is still to be compressed."""
    earliest = None
    past: Context | PlannedContext | None = context
    while isinstance(past, PlannedContext) and past.outcome is None:
        earliest, past = past, past.past
    return earliest
