"""`Sample` and `Benchmark`, the contract with a sweep, and which samples a `limit` keeps."""

import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, zip_longest
from typing import Any, ClassVar, TypeVar

from kvcomp.evaluation.benchmarks.registry import built_in_tasks, score_row
from kvcomp.evaluation.option_checks import check_positive

T = TypeVar("T")

# What a chat template that prints the date sees, so that a prompt is the same on every day.
PROMPT_DATE = datetime(2025, 1, 15, 12)


@dataclass(frozen=True)
class Sample:
    """One question of a benchmark, with its context and its right answers.

    ```python
    Sample("q1", "harbour", context, "\\nWhich pier?", references=["3"])
    ```

    The model writes an answer, unless `choices`, `continuation` or `streamed_chunk_size` is given.
    Each of those asks for a likelihood instead.

    Args:
        id: A name that is unique in the benchmark, and the same in every run, whatever the limit.
        task: The name of the sample's task. Tables average each task, and then the tasks.
        context: The text to compress. Samples with equal contexts share a prefill. A list of chat
            messages is taken too, and is split into `messages` and this text.
        question: It follows the context with nothing between them, so it usually begins with a line
            break.
        references: The right answers, as JSON values. The list is empty if there is no label.
        answer_prefix: The first words of the answer, after which the model goes on. They follow
            any reasoning that the chat template opens, which is then empty.
        max_new_tokens: The most tokens that the model may write.
        use_chat_template: If false, the text is fed as it is.
        generation: Arguments of `generate`, such as `stop_strings` or `do_sample`. The checkpoint's
            generation config adds only its end tokens, unless `eos_token_id` is given.
        history: The earlier turns on this context, as `(question, answer)` pairs.
        details: JSON values that are stored with the result, for the metric and for plots.
        messages: Chat messages that precede the user's message with the context, and are compressed
            with it.
        tools: The JSON schemas of tools, for the chat template.
        choices: Texts of which the likeliest is the prediction. `references` has the right ones.
        continuation: A text whose perplexity is measured after the question.
        streamed_chunk_size: If given, the perplexity of the context itself is measured. It is read
            in chunks of this many tokens, and the press runs after each chunk.
        predicts_calls: If true, the prediction is the tool calls that the reply makes, as JSON
            text: `[{"name": ..., "arguments": {...}}]`. It is `[]` if none can be parsed.
    """

    id: str
    task: str
    context: str
    question: str
    references: Sequence[Any]
    answer_prefix: str = ""
    max_new_tokens: int = 50
    use_chat_template: bool = True
    generation: Mapping[str, Any] = field(default_factory=dict)
    history: Sequence[tuple[str, str]] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    messages: Sequence[Mapping[str, Any]] = ()
    tools: Sequence[Mapping[str, Any]] = ()
    choices: Sequence[str] = ()
    continuation: str | None = None
    streamed_chunk_size: int | None = None
    predicts_calls: bool = False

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
        """Whether the sample asks for the perplexity of a text."""
        return self.continuation is not None or self.streamed_chunk_size is not None


def _is_plain_user_message(message: Any) -> bool:
    return (
        isinstance(message, Mapping)
        and {key for key, value in message.items() if value is not None} == {"role", "content"}
        and message["role"] == "user"
        and isinstance(message["content"], str)
    )


class Benchmark(ABC):
    """The base class of a benchmark, which makes samples and scores the answers to them.

    The arguments of its constructor are the keys of its config. A subclass needs only `samples`:

    ```python
    class Capitals(kvcomp.Benchmark):
        def samples(self):
            return [kvcomp.Sample("fr", "capitals", atlas, "\\nFrance's capital?", ["Paris"])]
    ```
    """

    name: ClassVar[str]
    """The benchmark's name in results. By default it is the name of the class.

    If it is the name of a built-in benchmark, `score` uses that benchmark's metric.
    """
    version: ClassVar[int] = 1
    """Raise this number whenever equal options would give other samples than before."""
    turn_by_turn: ClassVar[bool] = False
    """Whether its conversations are compressed after each turn, unless the sweep says otherwise."""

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
        """Raise an error for bad options, data or missing libraries, before a model is loaded."""

    @abstractmethod
    def samples(
        self,
        tokenizer: Any,
        max_length: int | None = None,
        limit: int | None = None,
        seed: int = 0,
        query_aware: bool = False,
    ) -> list[Sample]:
        """Return the samples. A subclass may declare only the arguments that it needs.

        Args:
            tokenizer: The model's tokenizer, with which to measure lengths.
            max_length: The number of positions that a sample must fit in, together with its chat
                template and its answer.
            limit: The most samples to return. It is spread evenly over the tasks, and raising it
                only adds samples. If a subclass does not declare it, kvcomp applies it.
            seed: The sweep's seed, for samples that are drawn at random.
            query_aware: Whether the sweep compresses each question together with its context.
        """

    def score(self, prediction: str, sample: Sample) -> float:
        """Return a score from 0 to 1 for a prediction. Only a sample with references is scored.

        By default it is token F1, or the metric of `benchmark=file` that `sample.details["metric"]`
        names. For a sample with choices, it is accuracy.
        """
        if sample.choices:
            return float(prediction in sample.references)
        rules = self.name if name_of(self) in built_in_tasks() else "file"
        score = score_row(rules, sample.task, prediction, sample.references, sample.details)
        assert score is not None, "only a sample with references is scored"
        return score


def name_of(benchmark: Benchmark | type[Benchmark]) -> str:
    kind = benchmark if isinstance(benchmark, type) else type(benchmark)
    return str(getattr(benchmark, "name", kind.__name__))


def drawn(samples: Sequence[Sample], limit: int | None, seed: int) -> list[Sample]:
    """A seeded draw from each task, in the data's order: files are often sorted by difficulty."""
    ranks = {task: rank for rank, task in enumerate(dict.fromkeys(x.task for x in samples))}

    def lot(sample: Sample) -> tuple[int, bytes]:
        return ranks[sample.task], hashlib.sha256(f"{seed}/{sample.id}".encode()).digest()

    kept = {x.id for x in evenly(sorted(samples, key=lot), limit, lambda sample: sample.task)}
    return [sample for sample in samples if sample.id in kept]


def evenly(items: Sequence[T], limit: int | None, group: Callable[[T], Hashable]) -> list[T]:
    """One item from each group in turn, so that a higher limit only adds items."""
    if limit is None:
        return list(items)
    check_positive("limit", limit)
    groups: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(group(item), []).append(index)
    turns = [i for i in chain.from_iterable(zip_longest(*groups.values())) if i is not None]
    return [items[index] for index in turns[:limit]]
