"""A needle in a haystack: recall one 7-digit number, by its depth and the prompt's length."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.benchmarks.built_in import BuiltIn
from kvcomp.evaluation.benchmarks.length import Meter, check_lengths
from kvcomp.evaluation.benchmarks.prose import Supply, sentences
from kvcomp.evaluation.benchmarks.selection import evenly
from kvcomp.evaluation.options import check_positive, listed, positive_list


@dataclass(kw_only=True)
class Needle(BuiltIn):
    name = "needle"

    lengths: int | Sequence[int] = (512, 1024)  # tokens: the whole prompt and its answer
    depths: float | Sequence[float] = (0.1, 0.3, 0.5, 0.7, 0.9)  # the share of text before it
    repeats: int = 2

    def check(self) -> None:
        positive_list("benchmark.lengths", self.lengths)
        check_positive("benchmark.repeats", self.repeats)
        for depth in listed(self.depths) or [self.depths]:
            if isinstance(depth, bool) or not isinstance(depth, int | float) or not 0 <= depth <= 1:
                raise ValueError(
                    f"benchmark.depths must be from 0 (the start) to 1 (the end); got {depth!r}."
                )

    def _samples(
        self,
        tokenizer: Any,
        max_length: int | None,
        limit: int | None,
        seed: int,
        query_aware: bool,
    ) -> list[Sample]:
        lengths, depths = listed(self.lengths), listed(self.depths)
        check_lengths(lengths, max_length)
        # Each length starts at another depth, so that a small limit still sees all depths.
        grid = [
            (length, float(depths[(step + row * len(depths) // len(lengths)) % len(depths)]), run)
            for row, length in enumerate(lengths)
            for run in range(self.repeats)
            for step in range(len(depths))
        ]
        meter = Meter(tokenizer)
        points = sorted(evenly(grid, limit, lambda point: point[0]))
        return [_sample(meter, seed, *point) for point in points]


def _sample(meter: Meter, seed: int, length: int, depth: float, run: int) -> Sample:
    name = f"{length}-{depth}-{run}"
    number = str(random.Random(f"{seed}/{name}/number").randrange(10**6, 10**7))
    haystack = Supply(sentences, f"{seed}/{name}")

    def build(size: int) -> Sample:
        text = haystack.first(size)
        text.insert(round(depth * size), f"The secret number is {number}.")
        return Sample(
            id=name,
            task="needle",
            context=" ".join(text),
            question="\n\nWhat is the secret number?",
            answer_prefix="The secret number is",
            references=[number],
            max_new_tokens=12,
            details={"depth": depth, "length": length},
        )

    return meter.largest(build, length)
