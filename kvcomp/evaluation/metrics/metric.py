"""What a metric is, and the libraries that it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

Details = Mapping[str, Any]
RowScore = Callable[[str, Sequence[Any], Details], float]


@dataclass(frozen=True)
class Metric:
    score: RowScore  # (prediction, references, details) -> 0 to 1, by the official rule
    needs: tuple[str, ...] = ()  # modules of the `benchmarks` extra
    probe: Callable[[], None] | None = None  # raises if something else is missing
    # An official rule was made for its authors' prompts. Where it would miss a right reply to a
    # prompt that a sweep sends, this one scores those replies.
    score_reply: RowScore | None = None
    reads_prefix: bool = False  # it looks for an opening, which the answer prefix may hold
    # A right answer, with {} for its reference. None if even that may get less than full marks.
    right_answer: str | None = "{}"

    def check(self, owner: str) -> None:
        missing = [module for module in self.needs if find_spec(module) is None]
        if missing:
            raise ModuleNotFoundError(
                f"Scoring {owner} needs {', '.join(missing)}. "
                "In kvcomp's clone, install the metric libraries with: pip install '.[benchmarks]'"
            )
        if self.probe:
            self.probe()


Tasks = Mapping[str, Mapping[str, Metric]]  # each task's metrics by name; the first is its default


def best(pair: Callable[[str, str], float], *needs: str, **traits: Any) -> Metric:
    """The score against the reference that suits the prediction best."""

    def score(prediction: str, references: Sequence[Any], details: Details) -> float:
        return max(pair(prediction, str(reference)) for reference in references)

    return Metric(score, needs, **traits)


def detail(details: Details, name: str) -> Any:
    if details.get(name) is None:
        raise ValueError(f"this task's metric needs the field {name!r}")
    return details[name]
