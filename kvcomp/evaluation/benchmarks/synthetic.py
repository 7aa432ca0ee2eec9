"""A generated suite in RULER's style. Its scores are not comparable with published RULER."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.benchmarks.built_in import BuiltIn
from kvcomp.evaluation.benchmarks.length import Meter, check_lengths
from kvcomp.evaluation.benchmarks.ruler import new_tokens
from kvcomp.evaluation.benchmarks.selection import evenly
from kvcomp.evaluation.benchmarks.synthetic_tasks import TASKS
from kvcomp.evaluation.options import check_positive, chosen_tasks, listed, positive_list


@dataclass(kw_only=True)
class Synthetic(BuiltIn):
    name = "synthetic"

    tasks: str | Sequence[str] | None = None
    lengths: int | Sequence[int] = (4096,)  # tokens: the whole prompt and its answer
    repeats: int = 20  # samples for each task and length
    max_new_tokens: int | None = None  # a cap on RULER's budgets

    def check(self) -> None:
        chosen_tasks(self.name, self.tasks, TASKS)
        positive_list("benchmark.lengths", self.lengths)
        check_positive("benchmark.repeats", self.repeats)
        check_positive("benchmark.max_new_tokens", self.max_new_tokens, optional=True)

    def _samples(
        self,
        tokenizer: Any,
        max_length: int | None,
        limit: int | None,
        seed: int,
        query_aware: bool,
    ) -> list[Sample]:
        check_lengths(listed(self.lengths), max_length)
        grid = [
            (task, length, run)
            for task in chosen_tasks(self.name, self.tasks, TASKS)
            for run in range(self.repeats)
            for length in listed(self.lengths)
        ]
        meter = Meter(tokenizer)
        points = evenly(grid, limit, lambda point: point[0])
        return [_sample(meter, seed, self.max_new_tokens, *point) for point in points]


def _sample(meter: Meter, seed: int, cap: int | None, task: str, length: int, run: int) -> Sample:
    name = f"{task}-{length}-{run}"
    prompt_of = TASKS[task](f"{seed}/{name}")

    def build(size: int) -> Sample:
        return Sample(
            id=name,
            task=task,
            max_new_tokens=min(new_tokens(task), cap or new_tokens(task)),
            details={"length": length},
            **vars(prompt_of(size)),
        )

    return meter.largest(build, length)
