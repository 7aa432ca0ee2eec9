"""What gives a prediction its score: the benchmark, or a metric function of the user's own."""

import inspect
from collections.abc import Sequence
from typing import Any

from kvcomp.evaluation.benchmark import Benchmark, Sample, name_of
from kvcomp.evaluation.sweep.build import imported
from kvcomp.evaluation.sweep.errors import SweepError, explain
from kvcomp.evaluation.sweep.given import given
from kvcomp.evaluation.sweep.plan import Setting


class Scorer:
    def __init__(self, benchmark: Benchmark, setting: Setting) -> None:
        self._benchmark, self._metric = benchmark, given().metric
        if setting.metric is not None:
            self._metric = _imported(setting.metric)
        if self._metric is None:
            self.name = f"{name_of(benchmark)}.score"
        else:
            self.name = setting.metric or name_of_function(self._metric)
            self._takes_sample = takes_sample(self._metric)

    @property
    def own_code(self) -> Any:
        """The user's function, or the benchmark that scores by rules of its own, if either does."""
        if self._metric is not None:
            return self._metric
        return None if type(self._benchmark).score is Benchmark.score else self._benchmark

    def check(self, samples: Sequence[Sample]) -> None:
        """Before any answer, try a metric of the user's own on a right answer of each task."""
        if self.own_code is None:
            return
        labelled = {x.task: x for x in reversed(samples) if x.references}
        if self._metric is not None and not labelled:
            raise SweepError(f"The metric {self.name} has nothing to score: no row has an answer.")
        for sample in labelled.values():
            try:
                self.score(prediction := str(sample.references[0]), sample)
            except Exception as error:
                raise SweepError(
                    f"The metric {self.name} fails on sample {sample.id}, with its own reference "
                    f"{prediction!r:.80} as the prediction. {explain(error)}"
                ) from error

    def score(self, prediction: str, sample: Sample) -> float | None:
        if not sample.references:
            return None
        if self._metric is None:
            score: Any = self._benchmark.score(prediction, sample)
        else:
            rest = {"sample": sample} if self._takes_sample else {}
            score = self._metric(prediction, list(sample.references), **rest)
        if not hasattr(score, "__float__") or not 0 <= float(score) <= 1:
            raise ValueError(f"A score is a number from 0 to 1; {self.name} gave {score!r:.80}.")
        return float(score)


def takes_sample(metric: Any) -> bool:
    """Whether it is `metric(prediction, references, sample)`. Raises if it is no metric at all."""
    form = "A metric is a function of (prediction, references), and may also take `sample`"
    if not callable(metric) or inspect.isclass(metric):
        raise TypeError(f"{form}; got {metric!r:.80}.")
    signature = inspect.signature(metric)
    rest = {"sample": None} if "sample" in signature.parameters else {}
    try:
        signature.bind("", [], **rest)
    except TypeError:
        raise TypeError(f"{form}; got {name_of_function(metric)}{signature}.") from None
    return bool(rest)


def name_of_function(function: Any) -> str:
    function = getattr(function, "func", function)  # of a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def _imported(path: str) -> Any:
    if given().metric is not None:
        raise SweepError(f"A metric was given as a function, and metric={path} names another.")
    if "." not in path:
        raise SweepError(
            f"metric={path} is no import path, such as my_metrics.overlap. For one of a "
            f"benchmark's own metrics, write benchmark.metric={path}."
        )
    return imported("metric", path)
