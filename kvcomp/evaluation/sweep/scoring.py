"""What gives a prediction its score: the benchmark, or a metric function of the user's own."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kvcomp.errors import explain
from kvcomp.evaluation.benchmarks.base import Benchmark, Sample, name_of
from kvcomp.evaluation.benchmarks.built_in import BuiltIn
from kvcomp.evaluation.benchmarks.published import Published
from kvcomp.evaluation.benchmarks.registry import built_in_tasks, find_metric, score_row
from kvcomp.evaluation.sweep.build import imported
from kvcomp.evaluation.sweep.options import Setting

# The share of a task's rows in which no answer may get full marks. The official rule for
# LongBench's code tasks skips lines with a comment, and about 2% of their references have one.
_ODD_IN_PUBLISHED, _ODD_IN_OWN = 0.1, 0.01
_ROUGE_CHARACTERS = 100
_OTHER_METRIC = (
    "Correct the references, or choose a metric that suits them: benchmark.metric where the "
    "benchmark has several, or metric=module.function."
)


class Scorer:
    def __init__(self, benchmark: Benchmark, setting: Setting, metric: Any = None) -> None:
        """`metric` is the function that `run_sweep` was given."""
        self._benchmark, self._metric = benchmark, metric
        if setting.metric is not None:
            if metric is not None:
                raise ValueError(
                    f"A metric was given as a function, and metric={setting.metric} names another."
                )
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
        """Before any answer, try the metric on right ones. A user's own gets one of each task."""
        if self.own_code is None:
            _check_references(self._benchmark, samples)
            return
        labelled = {x.task: x for x in reversed(samples) if x.references}
        if self._metric is not None and not labelled:
            raise ValueError(f"The metric {self.name} has nothing to score: no row has an answer.")
        for sample in labelled.values():
            try:
                self.score(prediction := str(sample.references[0]), sample)
            except Exception as error:
                raise ValueError(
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


def _check_references(benchmark: Benchmark, samples: Sequence[Sample]) -> None:
    """Refuse references that cannot be read, and data in which right answers would lose marks."""
    odd: dict[str, Sample] = {}  # the first of each task
    for sample in samples:
        try:
            if not _can_be_right(benchmark, sample):
                odd.setdefault(sample.task, sample)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"Sample {sample.id} of {name_of(benchmark)} cannot be scored: "
                f"{str(error).rstrip('.')}. {_OTHER_METRIC}"
            ) from error
    whole = benchmark.all_samples() if isinstance(benchmark, BuiltIn) else ()
    share = _ODD_IN_PUBLISHED if isinstance(benchmark, Published) else _ODD_IN_OWN
    for task, first in odd.items():
        rows = [x for x in whole or samples if x.task == task and x.references]
        count = len(rows)
        for row in rows:
            with suppress(ValueError, TypeError):
                count -= _can_be_right(benchmark, row)
        if count > share * len(rows):
            raise ValueError(
                f"The metric of {name_of(benchmark)} cannot tell a right answer in {count} of the "
                f"{len(rows)} rows of the task {task}, such as sample {first.id}, whose references "
                f"are {list(first.references)!r:.80}. {_OTHER_METRIC}"
            )


def _can_be_right(benchmark: Benchmark, sample: Sample) -> bool:
    """Whether a right answer gets full marks, and an empty one does not."""
    if sample.choices or not sample.references:
        return True
    rules = name_of(benchmark) if name_of(benchmark) in built_in_tasks() else "file"
    metric = find_metric(rules, sample.task, sample.details.get("metric"))
    if metric.right_answer is None:
        return True
    references, texts = sample.references, list(map(str, sample.references))
    if {"rouge", "rouge_score"} & set(metric.needs):  # whose time is quadratic in the length
        references = texts = [text[:_ROUGE_CHARACTERS] for text in texts]

    def is_right(answer: str) -> bool:
        return (score_row(rules, sample.task, answer, references, sample.details) or 0) > 0.999

    if not all(map(str.strip, texts)) and is_right(""):
        return False
    return any(is_right(metric.right_answer.format(x)) for x in [*texts, ", ".join(texts)])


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
    if "." not in path:
        raise ValueError(
            f"metric={path} is no import path, such as my_metrics.overlap. For one of a "
            f"benchmark's own metrics, write benchmark.metric={path}."
        )
    return imported("metric", path)
