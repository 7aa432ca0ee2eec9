"""Running many presses on the questions of one context."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.fidelity import fidelity
from kvcomp.evaluation.sweep.identity import digest
from kvcomp.evaluation.sweep.model import free_memory
from kvcomp.evaluation.sweep.plan import Setting
from kvcomp.pipeline import cells as engine
from kvcomp.pipeline.pipeline import KVPressPipeline
from kvcomp.press.base import Press

BASELINE = 0  # its index among a job's presses
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    """An error as text. The error itself would keep its frames' tensors alive."""

    message: str
    traceback: str
    out_of_memory: bool

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        message = f"{type(error).__name__}: {error}"
        memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
            phrase in message.lower() for phrase in _OUT_OF_MEMORY
        )
        return cls(message, "".join(traceback.format_exception(error)), memory)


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
    sample: Sample
    press: int
    answer: engine.Answer | None
    failure: Failure | None = None  # with an answer, it was the fidelity that failed
    fidelity: dict[str, float] = field(default_factory=dict)


Cells = dict[int, engine.Cell | Failure]


def context_key(sample: Sample, query_aware: bool) -> tuple[str, bool, str | None]:
    """Samples with equal keys share a prefill. A press may see the first question."""
    first = sample.history[0][0] if sample.history else sample.question
    return sample.context, sample.use_chat_template, first if query_aware else None


class ContextRunner:
    def __init__(
        self, pipe: KVPressPipeline, presses: Sequence[Press | None], setting: Setting
    ) -> None:
        self._pipe, self._presses, self._setting = pipe, presses, setting

    def run(self, work: Sequence[Work]) -> Iterator[list[Result]]:
        """Results as they finish. A press that runs out of memory in company is tried alone."""
        shared = len({press for item in work for press in item.presses}) > 1
        again: dict[int, set[str]] = defaultdict(set)
        for results in self._together(work):
            final = []
            for result in results:
                if shared and result.failure and result.failure.out_of_memory:
                    again[result.press].add(result.sample.id)
                else:
                    final.append(result)
            yield final
        for press, ids in again.items():
            free_memory()
            yield from self._together(
                [Work(x.sample, (press,), x.fidelity) for x in work if x.sample.id in ids]
            )

    def _together(self, work: Sequence[Work]) -> Iterator[list[Result]]:
        first = work[0].sample
        root = self._compress(first, sorted({press for item in work for press in item.needed}))
        cells, said = root, []
        for batch in _batches(work):
            history = list(batch[0].sample.history)
            if history[: len(said)] != said:
                cells, said = root, []
            for question, reply in history[len(said) :]:
                asked = "" if self._setting.query_aware and not said else question
                cells = self._add_turn(cells, first, asked, reply)
                said.append((question, reply))
            yield from self._ask(cells, batch)

    def _compress(self, sample: Sample, presses: list[int]) -> Cells:
        context, _, seen = context_key(sample, self._setting.query_aware)
        arguments = self._arguments(sample)
        if self._setting.prefill_chunk_size is not None:
            arguments["prefill_chunk_size"] = self._setting.prefill_chunk_size
        self._seed(context)
        chosen = [self._presses[press] for press in presses]
        return _each(
            presses, lambda: engine.compress_cells(self._pipe, context, chosen, seen, **arguments)
        )

    def _add_turn(self, cells: Cells, sample: Sample, question: str, reply: str) -> Cells:
        arguments = self._arguments(sample)
        return {
            press: cell
            if isinstance(cell, Failure)
            else _attempt(engine.add_turn, self._pipe, cell, question, reply, **arguments)
            for press, cell in cells.items()
        }

    def _ask(self, cells: Cells, batch: Sequence[Work]) -> Iterator[list[Result]]:
        """If a cell fails on several questions, each is asked alone: one may be to blame."""
        samples = [item.sample for item in batch]
        answers = self._answer({press: cells[press] for press in batch[0].needed}, samples)
        failed = {press: cells[press] for press, x in answers.items() if isinstance(x, Failure)}
        for index, item in enumerate(batch):
            found = {
                press: x if isinstance(x, Failure) else x[index] for press, x in answers.items()
            }
            if len(batch) > 1:
                alone = self._answer(failed, [item.sample])
                found |= {
                    press: x if isinstance(x, Failure) else x[0] for press, x in alone.items()
                }
            results = [
                Result(item.sample, press, None, x)
                if isinstance(x := found[press], Failure)
                else Result(item.sample, press, x)
                for press in item.presses
            ]
            if item.fidelity:
                self._add_fidelity(results, cells, found[BASELINE])
            yield results

    def _answer(
        self, cells: Cells, samples: Sequence[Sample]
    ) -> dict[int, list[engine.Answer] | Failure]:
        answers: dict[int, list[engine.Answer] | Failure] = {
            press: cell for press, cell in cells.items() if isinstance(cell, Failure)
        }
        live = {press: cell for press, cell in cells.items() if not isinstance(cell, Failure)}
        first, gigabytes = samples[0], self._setting.memory_limit_gb
        limit = None if gigabytes is None else max(1, int(gigabytes * 1e9))
        arguments = self._arguments(first) | dict(first.generation)
        arguments |= {"answer_prefix": first.answer_prefix, "max_new_tokens": first.max_new_tokens}
        questions = [self._question(sample) for sample in samples]

        def answer(presses: list[int]) -> Sequence[list[engine.Answer] | Exception]:
            self._seed(first.id)
            chosen = [live[press] for press in presses]
            return engine.answer_cells(self._pipe, chosen, questions, limit, **arguments)

        # A sampled answer must not depend on its batch, so it draws from its own seed, alone.
        for presses in [[x] for x in live] if _samples(first) else [list(live)] * bool(live):
            answers |= _each(presses, lambda presses=presses: answer(presses))  # type: ignore[misc]
        return answers

    def _add_fidelity(
        self, results: list[Result], cells: Cells, baseline: engine.Answer | Failure
    ) -> None:
        """Feed every cell the baseline's answer, and its end token's place if it came to one."""
        sample = results[0].sample
        arguments = self._arguments(sample) | {"answer_prefix": sample.answer_prefix}
        ids = [] if isinstance(baseline, Failure) else baseline.ids
        ids = ids[: max(sample.max_new_tokens - 1, 0)]

        def logits(press: int) -> Any:
            cell: Any = cells[press]
            return engine.answer_logits(self._pipe, cell, self._question(sample), ids, **arguments)

        def measure(press: int) -> dict[str, float]:
            return fidelity(reference, reference if press == BASELINE else logits(press))

        reference: Any = baseline if isinstance(baseline, Failure) else _attempt(logits, BASELINE)
        for result in results:
            if result.answer is not None:
                failed = isinstance(reference, Failure)
                measured = reference if failed else _attempt(measure, result.press)
                if isinstance(measured, Failure):
                    result.failure = measured
                else:
                    result.fidelity = measured

    def _question(self, sample: Sample) -> str:
        """What is left to ask: nothing, if the press has seen the question."""
        return "" if self._setting.query_aware and not sample.history else sample.question

    def _arguments(self, sample: Sample) -> dict[str, Any]:
        model = self._setting.model
        return {
            "use_chat_template": sample.use_chat_template and model["use_chat_template"],
            "enable_thinking": model["enable_thinking"],
            "backend": model["backend"],
        }

    def _seed(self, name: str) -> None:
        torch.manual_seed(int(digest([self._setting.seed, name]), 16))


def _batches(work: Sequence[Work]) -> list[list[Work]]:
    """Questions that one call can ask, with earlier turns first."""
    batches = defaultdict(list)
    for item in sorted(work, key=lambda item: len(item.sample.history)):
        x = item.sample
        alone = x.id if _samples(x) else None
        key = [x.history, x.answer_prefix, x.max_new_tokens, dict(x.generation), alone]
        batches[digest([*key, item.needed])].append(item)
    return list(batches.values())


def _samples(sample: Sample) -> bool:
    return bool(sample.generation.get("do_sample"))


def _attempt(function: Callable[..., T], *arguments: Any, **options: Any) -> T | Failure:
    try:
        return function(*arguments, **options)
    except Exception as error:
        return Failure.of(error)


def _each(
    presses: Sequence[int], call: Callable[[], Sequence[T | Exception]]
) -> dict[int, T | Failure]:
    """Each press's value or failure, from a call that gives both, or that fails as a whole."""
    values = _attempt(call)
    if isinstance(values, Failure):
        return dict.fromkeys(presses, values)
    return {
        press: Failure.of(value) if isinstance(value, Exception) else value
        for press, value in zip(presses, values, strict=True)
    }
