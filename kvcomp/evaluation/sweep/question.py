"""One question while its cells answer it: what has come back, and the results that it makes."""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from torch import Tensor

from kvcomp.engine.context import Context, PlannedContext
from kvcomp.engine.diagnostics import Diagnosis
from kvcomp.engine.request import Answer
from kvcomp.errors import Failure
from kvcomp.evaluation.results.comparison import joined
from kvcomp.evaluation.sweep.byte_axis.sizing import Sizing
from kvcomp.evaluation.sweep.prompts import TokenizedSample
from kvcomp.evaluation.sweep.work import PendingSample, Result
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press

Measured = dict[str, Any] | Failure  # some columns of a row, or why it lacks them


@dataclass(eq=False)
class Question:
    """For fidelity, the baseline answers, then gives its logits along that answer, and then every
    cell gives its own. Each of these is asked for when the one before has come.
    """

    work: PendingSample
    asking: TokenizedSample
    contexts: dict[int, PlannedContext]  # by press, of those that are asked
    sizings: dict[int, Sizing]  # of the context that the press compressed, before any later turn
    results: dict[int, Result] = field(default_factory=dict)  # of the cells that have answered
    # By press, and then by the number of the choice: a cell's answer is all of these.
    parts: dict[int, dict[int, Answer | Failure]] = field(default_factory=dict)
    # For diagnostics, by press: the context that it answered on, or its failure.
    answered_on: dict[int, Context | Failure] = field(default_factory=dict)
    # For fidelity: what precedes the baseline's answer, and the baseline's logits along it.
    lead: Tokens | None = None
    baseline_logits: Tensor | None = None
    _measures: dict[int, dict[str, Measured]] = field(default_factory=dict)  # by press and name

    def add_part(
        self, press: int, number: int, answer: Answer | Failure
    ) -> list[Answer] | Failure | None:
        """The cell's answers in their order, or its first failure; None until all have come."""
        own = self.parts.setdefault(press, {})
        own[number] = answer
        if len(own) < max(1, len(self.asking.continuations)):
            return None
        in_order = [x for _, x in sorted(self.parts.pop(press).items())]
        failure = next((x for x in in_order if isinstance(x, Failure)), None)
        return failure or [x for x in in_order if isinstance(x, Answer)]

    def add_result(self, result: Result) -> list[Result]:
        self.results[result.press] = result
        return [result, *self._with_measures(result.press)]

    def add_measure(self, name: str, press: int, measured: Measured) -> list[Result]:
        self._measures.setdefault(press, {})[name] = measured
        return self._with_measures(press)

    def fail_measure(self, name: str, failure: Failure) -> list[Result]:
        """In every cell, as when the baseline has failed."""
        return [x for press in self.work.presses for x in self.add_measure(name, press, failure)]

    def _with_measures(self, press: int) -> list[Result]:
        """The cell's result again, once its answer and all that is measured on it are known."""
        result, measures = self.results.get(press), self._measures.get(press, {}).values()
        wanted = self.work.fidelity + self.work.diagnostics
        if result is None or not wanted or len(measures) < wanted:
            return []
        if failure := next((x for x in measures if isinstance(x, Failure)), None):
            return [replace(result, failure=failure)]
        columns = [x for own in measures if isinstance(own, dict) for x in own.items()]
        return [replace(result, measures=dict(columns))]


def press_columns(press: Press | None, answers: list[Answer]) -> dict[str, Any]:
    """What tables must say beside the name of the press that gave these answers."""
    if press is None:
        return {}
    changes = [answers[0].context.change, *(answer.change for answer in answers)]
    columns: dict[str, Any] = {"press_changed_nothing": not any(x.happened for x in changes)}
    if remarks := joined(part.differs_from_paper for part in press.walk()):
        columns["differs_from_paper"] = remarks
    return columns


def diagnosis_columns(diagnosis: Diagnosis) -> dict[str, Any]:
    """The mean of each measure, and its values by head, as JSON text and to 4 digits."""
    columns: dict[str, Any] = {}
    for name, layers in vars(diagnosis).items():
        texts = (",".join(f"{value:.4g}" for value in heads) for heads in layers)
        columns[f"{name}_by_head"] = f"[{','.join(f'[{text}]' for text in texts)}]"
        columns[name] = fmean(value for heads in layers for value in heads)
    return columns
