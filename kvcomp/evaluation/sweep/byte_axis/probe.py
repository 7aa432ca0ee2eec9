"""Learning each press's `ByteModel` from one prefill of a made-up text.

The text is no part of the benchmark, so a row does not depend on which others a job computes.
"""

import random
import warnings
from collections.abc import Callable, Iterable, Sequence

from kvcomp.engine.context import PlannedContext
from kvcomp.engine.engine import Engine
from kvcomp.engine.request import Answer, Request
from kvcomp.errors import Failure
from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.byte_axis.byte_model import ByteModel
from kvcomp.evaluation.sweep.byte_axis.resize import FoundSize, resized
from kvcomp.evaluation.sweep.plan import PressSpec
from kvcomp.evaluation.sweep.prompts import SamplePrompts
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press

_TOKENS = 256  # beyond a sliding window, if the contexts are
_SENTENCE = "Shelf {} holds {} books, of which {} are on loan. "


class Prober:
    def __init__(
        self,
        engine: Engine,
        prompts_of: Callable[[Sample], SamplePrompts],
        presses: Sequence[Press | None],
        specs: Sequence[PressSpec],
    ) -> None:
        self._engine, self._prompts_of = engine, prompts_of
        self._specs = specs
        # One that has been probed takes its original's place, with whatever it loaded on first use.
        self.presses = list(presses)
        self._window = engine.runtime.parts.window
        self._models: dict[tuple[int, str], ByteModel | Failure] = {}

    def models(self, cells: Iterable[int], tokens: int) -> dict[int, ByteModel | Failure]:
        """For a context of so many tokens. Cells that differ only in their target share one."""
        length = _TOKENS + (self._window if self._window and tokens >= self._window else 0)
        specs = {cell: self._specs[cell] for cell in cells}
        keys = {cell: (length, repr([x.config, x.bits])) for cell, x in specs.items()}
        if unknown := {key: cell for cell, key in keys.items() if key not in self._models}:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they would be of a size that nobody asked for
                found = self._probe(list(unknown.values()), self._prompts(length))
            self._models.update(zip(unknown, found, strict=True))
        return {cell: self._models[key] for cell, key in keys.items()}

    def _probe(self, cells: list[int], prompts: SamplePrompts) -> list[ByteModel | Failure]:
        large = len(prompts.context.tokens) - _TOKENS // 2
        small = max(1, min(large, self._window or large) // 2)
        pairs = [[self._planned(cell, prompts, x) for x in (small, large)] for cell in cells]
        for cell, (plan, _) in zip(cells, pairs, strict=True):
            for twin, spec in enumerate(self._specs):
                if spec.size_options and spec.config == self._specs[cell].config:
                    self.presses[twin] = plan.press
        requests = [Request(plan) for pair in pairs for plan in pair]
        answers = {request.context: x for request, x in self._engine.generate(requests)}
        parts = self._engine.runtime.parts
        return [_model(answers[first], answers[second], large, parts) for first, second in pairs]

    def _planned(self, cell: int, prompts: SamplePrompts, budget: int) -> PlannedContext:
        press, spec, prompt = self.presses[cell], self._specs[cell], prompts.context
        assert press is not None
        press = resized(press, spec.size_options, FoundSize.of(budget, len(prompt.tokens)))
        return PlannedContext(
            prompt, press, spec.bits, template=prompts.template, seed=0, in_16_bits=True
        )

    def _prompts(self, length: int) -> SamplePrompts:
        """Of at least this many tokens, and not many more."""
        draws, text, sentences = random.Random(0), "", 1
        while True:
            for _ in range(sentences):
                text += _SENTENCE.format(*draws.sample(range(1000), 3))
            prompts = self._prompts_of(Sample("probe", "probe", text, "How many?", ()))
            if (missing := length - len(prompts.context.tokens)) <= 0:
                return prompts
            sentences = 1 + missing // len(_SENTENCE)


def _model(
    small: Answer | Failure, large: Answer | Failure, budget: int, parts: ModelParts
) -> ByteModel | Failure:
    if isinstance(small, Failure):
        return small
    if isinstance(large, Failure):
        return large
    try:
        return ByteModel.of(small.context, large.context, budget, parts)
    except ValueError as error:
        return Failure.of(error)
