"""What a benchmark gives the runner."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar

# What a chat template that prints the date sees, so that a prompt is the same on every day.
PROMPT_DATE = datetime(2025, 1, 15, 12)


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


class Benchmark(ABC):
    """A source of samples. Its constructor's arguments are the keys of its config."""

    name: ClassVar[str]  # selects the metric
    version: ClassVar[int] = 1  # rises whenever equal options would give other samples

    def __new__(cls, *arguments: Any, **options: Any) -> "Benchmark":
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            known = [parameter.name for parameter in parameters]
            for option in sorted(options.keys() - set(known)):
                raise ValueError(
                    f"The benchmark {cls.name} has no option {option!r}. "
                    f"Its options: {', '.join(known)}."
                )
        return super().__new__(cls)

    @abstractmethod
    def check(self) -> None:
        """Read and validate the options, the data and the metric's libraries, without a model."""

    @abstractmethod
    def samples(
        self,
        tokenizer: Any,
        max_length: int | None = None,
        limit: int | None = None,
        seed: int = 0,
        query_aware: bool = False,
    ) -> list[Sample]:
        """Samples that fit in `max_length` positions, with their template and their answer.

        `limit` is spread evenly over the tasks, and raising it only adds samples.
        """
