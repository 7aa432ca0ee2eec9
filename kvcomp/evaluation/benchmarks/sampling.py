"""The options for answers that are sampled, and not decoded greedily."""

from dataclasses import dataclass, replace

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.options import check_positive


@dataclass(kw_only=True)
class Sampling:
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
        """A sample for each answer to draw. Its id seeds the draw."""
        if self.temperature:
            options = {"temperature": float(self.temperature), "top_p": self.top_p, **self._cutoffs}
            sample = replace(sample, generation={**sample.generation, "do_sample": True, **options})
        return [replace(sample, id=f"{sample.id}-{run}") for run in range(self.repeats)]
