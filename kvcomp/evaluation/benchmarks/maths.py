"""MATH-500 and AIME25, whose long answers test compression during decoding."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.benchmarks.built_in import Sampling
from kvcomp.evaluation.benchmarks.lengths import Meter
from kvcomp.evaluation.benchmarks.metrics import worked_result
from kvcomp.evaluation.benchmarks.published import Templated
from kvcomp.evaluation.data.rows import DataRow

_PROMPT = "{problem}\n\nWork this out in steps, then write the result inside \\boxed{{}}."


@dataclass(kw_only=True)
class _Problems(Sampling, Templated):
    version = 2
    _OWN_PROMPTS = dict.fromkeys(("math500", "aime25"), _PROMPT)
    _DOCUMENT_FIELDS = ("problem", "context")

    def check(self) -> None:
        self._check_sampling()
        super().check()

    def _samples(
        self,
        tokenizer: Any,
        max_length: int | None,
        limit: int | None,
        seed: int,
        query_aware: bool,
    ) -> list[Sample]:
        """`limit` counts problems. A problem is never cut: its answer gets the room left."""
        meter, samples = Meter(tokenizer), []
        for sample in super()._samples(tokenizer, None, limit, seed, query_aware):
            prompt = meter.total(sample) - sample.max_new_tokens
            if max_length is not None and prompt + sample.max_new_tokens > max_length:
                if prompt >= max_length:
                    raise ValueError(
                        f"Sample {sample.id} has {prompt} tokens, but the model's limit is "
                        f"{max_length}."
                    )
                details = {**sample.details, "max_new_tokens": max_length - prompt}
                sample = replace(sample, max_new_tokens=max_length - prompt, details=details)
            samples += self._repeated(sample)
        return samples

    def _rule(self) -> str:
        return "A problem is never truncated: raise benchmark.max_prompt_tokens."

    def _load(self, tasks: list[str]) -> Iterator[tuple[str | None, DataRow]]:
        return ((self.name, row) for row in self._dataset(None))

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        if (sample := self._prepared(task, row)) is None:
            problem = row.text("problem", "question")
            sample = self._from_template(task, row, problem=problem, context=problem)
        answers = map(str, row.values("answer", "expected_answer", "solution"))
        yield replace(
            sample,
            references=[worked_result(answer) or answer for answer in answers],
            max_new_tokens=32_000,
            details={**sample.details, **row.pick("subject", "level")},
        )


@dataclass(kw_only=True)
class Math500(_Problems):
    name = "math500"

    path: str = "HuggingFaceH4/MATH-500"


@dataclass(kw_only=True)
class Aime25(_Problems):
    name = "aime25"

    path: str = "math-ai/aime25"
