"""The options that kvcomp's own benchmarks take, where the model writes answers."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvcomp.evaluation.benchmark import Benchmark, Sample
from kvcomp.evaluation.metrics.registry import check_metrics, metric_names
from kvcomp.evaluation.options import check_choice, listed

_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}  # Hydra leaves them as they were typed


@dataclass(kw_only=True)
class BuiltIn(Benchmark):
    stop_strings: str | Sequence[str] | None = None  # an answer ends before the first of these

    def __post_init__(self) -> None:
        self._stops()  # a bad one is refused before any data is read

    def _stops(self) -> list[str]:
        given = [] if self.stop_strings is None else self.stop_strings
        for text in given if isinstance(given, list | tuple) else [given]:
            if not (isinstance(text, str) and text):
                raise ValueError(
                    f"benchmark.stop_strings must be texts that are not empty; got {text!r}. Put "
                    """each in quotes, as in 'benchmark.stop_strings=["Question:","1."]'."""
                )
        return [re.sub(r"\\[nt\\]", lambda x: _ESCAPES[x[0]], x) for x in listed(given)]

    def samples(
        self,
        tokenizer: Any,
        max_length: int | None = None,
        limit: int | None = None,
        seed: int = 0,
        query_aware: bool = False,
    ) -> list[Sample]:
        self.check()
        samples = self._samples(tokenizer, max_length, limit, seed, query_aware)
        stops = self._stops()
        if not stops:  # no empty entry either: a sample's content keys its stored rows
            return samples
        return [
            x if x.choices else replace(x, generation={**x.generation, "stop_strings": stops})
            for x in samples
        ]

    def all_samples(self) -> Sequence[Sample]:
        """Those of its data, whatever the limit, and uncut. A generated benchmark has no data."""
        return ()

    def _check_metric(self, tasks: Iterable[str], metric: str | None) -> None:
        if metric is not None:
            try:
                check_choice(f"{self.name} metric", metric, metric_names(self.name))
            except ValueError as error:
                raise ValueError(
                    f"{error} A function of your own is given as metric=module.function, without "
                    "'benchmark.'."
                ) from None
        check_metrics(self.name, tasks, metric)

    @abstractmethod
    def _samples(
        self,
        tokenizer: Any,
        max_length: int | None,
        limit: int | None,
        seed: int,
        query_aware: bool,
    ) -> list[Sample]:
        """`samples` of a checked benchmark, without the options of this class."""
