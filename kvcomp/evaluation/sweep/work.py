"""The questions that a job has yet to ask, and which of them share a prefill."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvcomp.errors import Failure
from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.plan import Setting
from kvcomp.keys import digest

BASELINE = 0  # its index among a job's presses


@dataclass(frozen=True)
class PendingSample:
    """A question, and the indices of the presses that have yet to answer it."""

    sample: Sample
    presses: tuple[int, ...]
    fidelity: bool
    diagnostics: bool

    @property
    def needed(self) -> tuple[int, ...]:
        """Fidelity and diagnostics compare a cell with the baseline."""
        compares = self.fidelity or self.diagnostics
        return tuple(sorted({BASELINE, *self.presses})) if compares else self.presses


@dataclass
class Result:
    """An answer is reported when it ends, and again with its fidelity and its diagnostics."""

    sample: Sample
    press: int
    answer: dict[str, Any] | None  # the columns of its row: the prediction, and what was measured
    failure: Failure | None = None  # with an answer, it was one of those that failed
    measures: dict[str, Any] = field(default_factory=dict)  # their columns


def context_id(sample: Sample) -> str:
    """Questions with a blank context, such as maths problems, have nothing in common."""
    said = [x for x in sample.messages if x["role"] != "system"]  # which many samples may share
    if said:
        return digest([sample.context, said])
    return digest([sample.context, "" if sample.context.strip() else first_question(sample)])


def prompt_context(sample: Sample) -> Any:
    """As the pipeline takes it: a text, or chat messages."""
    if not sample.messages:
        return sample.context
    last = [{"role": "user", "content": sample.context}] if sample.context else []
    return [*sample.messages, *last]


def seen_question(sample: Sample, query_aware: bool) -> str | None:
    return first_question(sample) if query_aware else None


def by_prefill(samples: Sequence[Sample], query_aware: bool) -> list[list[Sample]]:
    """The samples, in groups that share a prefill."""
    groups = defaultdict(list)
    for x in samples:
        framing = x.use_chat_template, digest([x.messages, x.tools]), x.streamed_chunk_size
        groups[context_id(x), framing, seen_question(x, query_aware)].append(x)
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
