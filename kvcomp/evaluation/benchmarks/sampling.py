"""The options for answers that are sampled, and not decoded greedily."""

from dataclasses import dataclass, replace

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.options import check_positive


@dataclass(kw_only=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 0.95
    repeats: int = 1  # sampled answers to each question

    def _check_sampling(self) -> None:
        check_positive("benchmark.repeats", self.repeats)
        if not (isinstance(self.temperature, int | float) and self.temperature >= 0):
            raise ValueError(f"benchmark.temperature must be 0 or more; got {self.temperature!r}.")
        if not (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1):
            raise ValueError(f"benchmark.top_p must be above 0 and at most 1; got {self.top_p!r}.")
        if self.repeats > 1 and not self.temperature:
            raise ValueError("Greedy repeats are all alike. Set benchmark.temperature, e.g. 0.6.")

    def _repeated(self, sample: Sample) -> list[Sample]:
        """A sample for each answer to draw. Its id seeds the draw."""
        if self.temperature:
            options = {"temperature": float(self.temperature), "top_p": self.top_p}
            sample = replace(sample, generation={**sample.generation, "do_sample": True, **options})
        return [replace(sample, id=f"{sample.id}-{run}") for run in range(self.repeats)]
