"""What a benchmark gives the runner."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar

from kvcomp.evaluation.metrics import score_row
from kvcomp.evaluation.metrics.registry import BENCHMARKS

# What a chat template that prints the date sees, so that a prompt is the same on every day.
PROMPT_DATE = datetime(2025, 1, 15, 12)


@dataclass(frozen=True)
class Sample:
    """One question. Samples with equal contexts share a prefill.

        Sample("q1", "harbour", context, "\\nWhich pier?", references=["3"])

    The model writes an answer, unless `choices`, `continuation` or `streamed_chunk_size` is given:
    each of those asks for a likelihood instead. The question follows the context with nothing
    between them, so it usually begins with a line break.
    """

    id: str  # unique in its benchmark, and the same in every run whatever the limit
    task: str
    context: str  # a list of chat messages is taken too, and is split into `messages` and this
    question: str
    references: Sequence[Any]  # JSON values; empty where there is no label
    answer_prefix: str = ""
    max_new_tokens: int = 50
    use_chat_template: bool = True
    generation: Mapping[str, Any] = field(default_factory=dict)  # e.g. stop tokens, sampling
    history: Sequence[tuple[str, str]] = ()  # earlier turns on this context: (question, answer)
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON: for the metric and for plots
    # Chat messages that precede the user's message with the context, and are compressed with it.
    messages: Sequence[Mapping[str, Any]] = ()
    tools: Sequence[Mapping[str, Any]] = ()  # JSON schemas, for the chat template
    choices: Sequence[str] = ()  # the likeliest is the prediction; `references` has the right ones
    continuation: str | None = None  # a text whose perplexity is measured after the question
    # Measure the perplexity of the context itself, read in chunks of so many tokens. The press
    # runs after each chunk.
    streamed_chunk_size: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.references, str):  # one reference, and not one for each character
            object.__setattr__(self, "references", [self.references])
        given: Any = self.context
        if isinstance(given, list | tuple):
            messages, text = [*self.messages, *given], ""
            if given and _is_plain_user_message(given[-1]):
                text = messages.pop()["content"]
            object.__setattr__(self, "messages", messages)
            object.__setattr__(self, "context", text)

    @property
    def measures_perplexity(self) -> bool:
        return self.continuation is not None or self.streamed_chunk_size is not None


def _is_plain_user_message(message: Any) -> bool:
    return (
        isinstance(message, Mapping)
        and {key for key, value in message.items() if value is not None} == {"role", "content"}
        and message["role"] == "user"
        and isinstance(message["content"], str)
    )


class Benchmark(ABC):
    """A source of samples. Its constructor's arguments are the keys of its config.

    class Capitals(kvcomp.Benchmark):
        def samples(self):
            return [kvcomp.Sample("fr", "capitals", atlas, "\\nFrance's capital?", ["Paris"])]
    """

    name: ClassVar[str]  # in results; by default the class's own. A built-in one's gives its metric
    version: ClassVar[int] = 1  # rises whenever equal options would give other samples

    def __new__(cls, *arguments: Any, **options: Any) -> "Benchmark":
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            known = [parameter.name for parameter in parameters]
            for option in sorted(options.keys() - set(known)):
                raise ValueError(
                    f"The benchmark {name_of(cls)} has no option {option!r}. "
                    f"Its options: {', '.join(known)}."
                )
        return super().__new__(cls)

    def check(self) -> None:  # noqa: B027  (a subclass need not check anything)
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

        `limit` is spread evenly over the tasks, and raising it only adds samples. A subclass may
        declare only the arguments that it needs, and kvcomp then applies `limit` for it.
        """

    def score(self, prediction: str, sample: Sample) -> float:
        """From 0 to 1, for a sample with references. By default it is token F1, or the metric of
        `benchmark=file` that `sample.details["metric"]` names. Among choices, it is accuracy.
        """
        if sample.choices:
            return float(prediction in sample.references)
        rules = self.name if name_of(self) in BENCHMARKS else "file"
        score = score_row(rules, sample.task, prediction, sample.references, sample.details)
        assert score is not None, "only a sample with references is scored"
        return score


def name_of(benchmark: Benchmark | type[Benchmark]) -> str:
    kind = benchmark if isinstance(benchmark, type) else type(benchmark)
    return str(getattr(benchmark, "name", kind.__name__))
