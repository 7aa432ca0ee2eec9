"""Refusing scores that a press cannot have touched, before any of them is stored.

The harness's table would show the uncompressed model's score under the press's name.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import CacheHook, hash_args

from kvcomp.engine.request import Answer
from kvcomp.errors import UnsupportedError
from kvcomp.evaluation.harness.settings import Settings
from kvcomp.evaluation.harness.stream import Item

_ADVICE = {
    "loglikelihood": (
        "A press that acts while decoding needs a task in which the model writes. Any other needs "
        "a budget below the contexts' length, and a question_pattern that does not match too early."
    ),
    "loglikelihood_rolling": "Lower rolling_chunk_size, or the press's budget.",
    "generate_until": (
        "Lower its budget or its compression_interval, or see that question_pattern does not match "
        "too early."
    ),
}
_NOTE = "kvcomp_press_has_acted"


class Effect:
    """For the requests of one call. Their responses go through `store` to the harness's cache."""

    def __init__(
        self, settings: Settings, kind: str, requests: Sequence[Instance], cache: CacheHook
    ) -> None:
        self._settings, self.kind, self._cache = settings, kind, cache
        self._tasks = [request.task_name for request in requests]
        self._held: list[tuple[Any, Any]] = []
        # A resumed run asks only for what it lacks, and may have stored all that the press changes.
        stored = () if cache.dbdict is None else cache.dbdict
        self._resumed = {x for x in set(self._tasks) if hash_args(_NOTE, [kind, x]) in stored}
        self._is_shown = not settings.compresses  # that the press has an effect
        self.changed: Counter[str] = Counter()  # answers, by task

    def check_reach(self, sizes: Iterable[tuple[Item, int, bool]], cause: str) -> None:
        """`sizes` has each item, its weight in the score, and whether a press can reach it."""
        lead: Counter[str | None] = Counter()
        for item, weight, is_reached in sizes:
            lead[self._tasks[item.number]] += weight if is_reached else -weight
        for task, margin in lead.items():
            if margin < 0 and self._settings.compresses and task not in self._resumed:
                raise UnsupportedError(f"Task {task}: {cause}" if task else cause)

    def note(self, item: Item, answer: Answer) -> None:
        is_rounded = answer.context.bits is not None
        is_changed = is_rounded or (answer.context.change | answer.change).happened
        self.changed[str(self._tasks[item.number])] += is_changed
        if is_changed and not self._is_shown:
            self._is_shown = True
            for task in set(self._tasks):
                self._cache.add_partial(_NOTE, [self.kind, task], True)

    def store(self, arguments: Any, response: Any) -> None:
        """Responses wait until the press has changed one."""
        self._held.append((arguments, response))
        while (self._is_shown or self._resumed) and self._held:
            self._cache.add_partial(self.kind, *self._held.pop())

    def check_shown(self) -> None:
        if self.changed and not (self._is_shown or self._resumed):
            raise UnsupportedError(
                f"{self._settings.spec.name} has changed nothing in any {self.kind} request, so "
                f"the scores would be those of the uncompressed model. {_ADVICE[self.kind]}"
            )
