"""Running many presses on the questions of one context."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.failure import Failure, attempt, attempt_each
from kvcomp.evaluation.sweep.fidelity import fidelity
from kvcomp.evaluation.sweep.identity import digest
from kvcomp.evaluation.sweep.model import free_memory
from kvcomp.evaluation.sweep.plan import Setting
from kvcomp.evaluation.sweep.work import (
    BASELINE,
    Result,
    Work,
    batches,
    is_sampled,
    prompt_arguments,
    seen_question,
)
from kvcomp.pipeline import cells as engine
from kvcomp.pipeline.pipeline import KVPressPipeline
from kvcomp.press.base import Press

Cells = dict[int, engine.Cell | Failure]


class ContextRunner:
    def __init__(
        self,
        pipe: KVPressPipeline,
        presses: Sequence[Press | None],
        bits: Sequence[int | None],
        setting: Setting,
    ) -> None:
        self._pipe, self._presses, self._bits, self._setting = pipe, presses, bits, setting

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
        cells = root
        said: list[tuple[str, str]] = []
        for batch in batches(work):
            history = list(batch[0].sample.history)
            if history[: len(said)] != said:
                cells, said = root, []
            for question, reply in history[len(said) :]:
                asked = "" if self._setting.query_aware and not said else question
                cells = self._add_turn(cells, first, asked, reply)
                said.append((question, reply))
            yield from self._ask(cells, batch)

    def _compress(self, sample: Sample, presses: list[int]) -> Cells:
        context, seen = sample.context, seen_question(sample, self._setting.query_aware)
        arguments = self._arguments(sample)
        if self._setting.prefill_chunk_size is not None:
            arguments["prefill_chunk_size"] = self._setting.prefill_chunk_size
        self._seed(context)
        chosen = [self._presses[press] for press in presses]
        arguments["bits"] = [self._bits[press] for press in presses]
        return attempt_each(
            presses, engine.compress_cells, self._pipe, context, chosen, seen, **arguments
        )

    def _add_turn(self, cells: Cells, sample: Sample, question: str, reply: str) -> Cells:
        arguments = self._arguments(sample)
        return {
            press: cell
            if isinstance(cell, Failure)
            else attempt(engine.add_turn, self._pipe, cell, question, reply, **arguments)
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
        # A sampled answer must not depend on its batch, so it draws from its own seed, alone.
        groups = [[press] for press in live] if is_sampled(first) else [list(live)]
        for presses in filter(None, groups):
            self._seed(first.id)
            chosen = [live[press] for press in presses]
            answers |= attempt_each(
                presses, engine.answer_cells, self._pipe, chosen, questions, limit, **arguments
            )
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

        reference: Any = baseline if isinstance(baseline, Failure) else attempt(logits, BASELINE)
        for result in results:
            if result.answer is not None:
                failed = isinstance(reference, Failure)
                measured = reference if failed else attempt(measure, result.press)
                if isinstance(measured, Failure):
                    result.failure = measured
                else:
                    result.fidelity = measured

    def _question(self, sample: Sample) -> str:
        """What is left to ask: nothing, if the press has seen the question."""
        return "" if self._setting.query_aware and not sample.history else sample.question

    def _arguments(self, sample: Sample) -> dict[str, Any]:
        return prompt_arguments(sample, self._setting)

    def _seed(self, name: str) -> None:
        torch.manual_seed(int(digest([self._setting.seed, name]), 16))
