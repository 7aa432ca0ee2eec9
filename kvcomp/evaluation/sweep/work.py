"""The questions that a job has yet to ask, and which of them share a prefill."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvcomp.errors import Failure
from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.identity import digest
from kvcomp.evaluation.sweep.plan import Setting

BASELINE = 0  # its index among a job's presses


@dataclass(frozen=True)
class Work:
    """A question, and the indices of the presses that have yet to answer it."""

    sample: Sample
    presses: tuple[int, ...]
    fidelity: bool

    @property
    def needed(self) -> tuple[int, ...]:
        """Fidelity is measured on the baseline's answer."""
        return tuple(sorted({BASELINE, *self.presses})) if self.fidelity else self.presses


@dataclass
class Result:
    """An answer is reported when it ends, and again once its fidelity is known."""

    sample: Sample
    press: int
    answer: dict[str, Any] | None  # the columns of its row: the prediction, and what was measured
    failure: Failure | None = None  # with an answer, it was the fidelity that failed
    fidelity: dict[str, float] = field(default_factory=dict)


def context_id(sample: Sample) -> str:
    """Questions with a blank context, such as maths problems, have nothing in common."""
    return digest([sample.context, "" if sample.context.strip() else first_question(sample)])


def seen_question(sample: Sample, query_aware: bool) -> str | None:
    return first_question(sample) if query_aware else None


def by_prefill(samples: Sequence[Sample], query_aware: bool) -> list[list[Sample]]:
    """The samples, in groups that share a prefill."""
    groups = defaultdict(list)
    for x in samples:
        groups[context_id(x), x.use_chat_template, seen_question(x, query_aware)].append(x)
    return list(groups.values())


def prompt_arguments(sample: Sample, setting: Setting) -> dict[str, Any]:
    """The pipeline's arguments that every call about this sample takes."""
    return {
        "use_chat_template": sample.use_chat_template and setting.model["use_chat_template"],
        "enable_thinking": setting.model["enable_thinking"],
        "backend": setting.model["backend"],
        "cuda_graphs": setting.cuda_graphs,
    }


def first_question(sample: Sample) -> str:
    return sample.history[0][0] if sample.history else sample.question
