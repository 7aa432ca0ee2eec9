"""What a benchmark gives the runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sample:
    """One question. Samples with equal contexts share a prefill."""

    id: str  # unique in its benchmark, and the same in every run whatever the limit
    task: str
    context: str
    question: str
    references: Sequence[Any]  # JSON values; empty where there is no label
    answer_prefix: str = ""
    max_new_tokens: int = 50
    use_chat_template: bool = True
    generation: Mapping[str, Any] = field(default_factory=dict)  # e.g. stop tokens, sampling
    history: Sequence[tuple[str, str]] = ()  # earlier turns on this context: (question, answer)
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON: for the metric and for plots
