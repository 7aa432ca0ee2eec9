"""What kvcomp's own benchmarks share: how samples are asked for, and options for answers."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from kvcomp.evaluation.benchmarks.base import Benchmark, Sample, drawn
from kvcomp.evaluation.benchmarks.lengths import Meter, Rule, fitted, with_cue
from kvcomp.evaluation.benchmarks.registry import Task, check_metrics, metric_names
from kvcomp.evaluation.option_checks import check_choice, check_positive, listed

_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}  # Hydra leaves them as they were typed


@dataclass(frozen=True)
class Draw:
    """The arguments of `Benchmark.samples`: which samples to give, and what they must fit."""

    meter: Meter  # of the model's tokenizer
    max_length: int | None
    limit: int | None
    seed: int
    query_aware: bool

    def out_of(
        self, samples: Sequence[Sample], max_prompt_tokens: int | None, rule: Rule | str
    ) -> list[Sample]:
        """Those that the limit keeps, cut by `rule` to fit; or refused, with `rule` as advice."""
        chosen, siblings = drawn(samples, self.limit, self.seed), samples
        if self.query_aware:  # questions that a press sees share no prefill, and so no cut
            chosen, siblings = [with_cue(sample, self.meter) for sample in chosen], []
        return fitted(chosen, siblings, self.meter, self.max_length, max_prompt_tokens, rule)

    def check_lengths(self, lengths: list[int]) -> None:
        if self.max_length is not None and max(lengths) > self.max_length:
            raise ValueError(
                f"benchmark.lengths asks for {max(lengths)} tokens, but the model's limit is "
                f"{self.max_length}. Choose lengths up to that."
            )


class BuiltIn(Benchmark):
    """A benchmark of kvcomp's own, which gets the arguments of `samples` as one `Draw`."""

    def samples(
        self,
        tokenizer: Any,
        max_length: int | None = None,
        limit: int | None = None,
        seed: int = 0,
        query_aware: bool = False,
    ) -> list[Sample]:
        self.check()
        draw = Draw(Meter(tokenizer), max_length, limit, seed, query_aware)
        return [self._with_options(sample) for sample in self._samples(draw)]

    @abstractmethod
    def _samples(self, draw: Draw) -> list[Sample]:
        """Those of a benchmark that has been checked."""

    def _with_options(self, sample: Sample) -> Sample:
        """With the options that apply to every sample alike."""
        return sample

    def all_samples(self) -> Sequence[Sample]:
        """Those of its data, whatever the limit, and uncut. A generated benchmark has no data."""
        return ()


@dataclass(kw_only=True)
class Questions(BuiltIn):
    """A benchmark in which the model answers, and the metrics of its `TASKS` score the answers."""

    TASKS: ClassVar[Mapping[str, Task]]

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

    def _with_options(self, sample: Sample) -> Sample:
        stops = self._stops()
        if sample.choices or not stops:  # no empty entry either: its content keys its stored rows
            return sample
        return replace(sample, generation={**sample.generation, "stop_strings": stops})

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


@dataclass(kw_only=True)
class Sampling:
    """The options for answers that are sampled, and not decoded greedily."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 0.95
    top_k: int | None = None  # None sets no limit
    min_p: float | None = None
    repeats: int = 1  # sampled answers to each question

    def _check_sampling(self) -> None:
        check_positive("benchmark.repeats", self.repeats)
        if not (isinstance(self.temperature, int | float) and self.temperature >= 0):
            raise ValueError(f"benchmark.temperature must be 0 or more; got {self.temperature!r}.")
        if not (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1):
            raise ValueError(f"benchmark.top_p must be above 0 and at most 1; got {self.top_p!r}.")
        check_positive("benchmark.top_k", self.top_k, optional=True)
        least = 0 if self.min_p is None else self.min_p
        if not (isinstance(least, int | float) and 0 <= least <= 1):
            raise ValueError(f"benchmark.min_p must be from 0 to 1; got {self.min_p!r}.")
        if self._cutoffs and not self.temperature:
            raise ValueError(
                f"benchmark.{next(iter(self._cutoffs))} would have no effect on greedy answers. "
                "Set benchmark.temperature, e.g. 0.6."
            )
        if self.repeats > 1 and not self.temperature:
            raise ValueError("Greedy repeats are all alike. Set benchmark.temperature, e.g. 0.6.")

    @property
    def _cutoffs(self) -> dict[str, float]:
        given = {"top_k": self.top_k, "min_p": self.min_p}
        return {name: value for name, value in given.items() if value is not None}

    def _repeated(self, sample: Sample) -> list[Sample]:
        """A sample for each repeat. Its id seeds the answer."""
        if self.temperature:
            options = {"temperature": float(self.temperature), "top_p": self.top_p, **self._cutoffs}
            sample = replace(sample, generation={**sample.generation, "do_sample": True, **options})
        return [replace(sample, id=f"{sample.id}-{run}") for run in range(self.repeats)]
