"""The tokens per second of one cell, when a batch of answers is written at once.

Each answer has its own copy of the compressed context, as it would in a server whose users each
bring a document. Answers on one shared context would read it once for all, and hide its size.
"""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kvcomp.engine.context import Context, PlannedContext
from kvcomp.engine.engine import Engine
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.sampling import Decoding
from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.clock import Clock
from kvcomp.evaluation.sweep.model import free_memory
from kvcomp.evaluation.sweep.plan import PressSpec, Setting
from kvcomp.evaluation.sweep.prompts import SamplePrompts
from kvcomp.evaluation.sweep.work import first_question
from kvcomp.model.config import position_limit
from kvcomp.model.generation import only_as_given
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press
from kvcomp.prompt.builder import Prompt
from kvcomp.prompt.encoder import TextEncoder

log = logging.getLogger(__name__)

_LEAST_TOKENS = 16  # so that the steps that are timed come after any that record a CUDA graph


class ThroughputMeter:
    """For one cell on one sample. The context is compressed once, for all batch sizes."""

    def __init__(
        self, pipe: Any, press: Press | None, spec: PressSpec, setting: Setting, sample: Sample
    ) -> None:
        self._parts = parts = ModelParts.of(pipe.model)
        self._spec, self._setting = spec, setting
        self._engine = Engine(parts, setting.model["backend"], cuda_graphs=setting.cuda_graphs)
        prompts = SamplePrompts(parts, TextEncoder(pipe.tokenizer), pipe.processor, sample, setting)
        question = prompts.question(replace(sample, question=first_question(sample), history=()))
        self._context = self._with_question(prompts, press, question.cut(0, len(question) - 1))
        self._last_token = question.cut(len(question) - 1, len(question))

        tokens = max(sample.max_new_tokens, _LEAST_TOKENS)
        if (limit := position_limit(parts.decoder.config)) is not None:
            tokens = min(tokens, limit - self._context.reach.next_id - 1)
        if tokens < 4:
            raise ValueError("The context leaves no room for the four tokens that a timing needs.")
        endless = only_as_given(parts.root, {"eos_token_id": []})
        self._decoding = Decoding(parts, pipe.tokenizer, tokens, endless)

    def _with_question(
        self, prompts: SamplePrompts, press: Press | None, question: Tokens
    ) -> Context:
        """With all of the question but its last token, so that all answers start in one step."""
        spec, chunk_size = self._spec, self._setting.prefill_chunk_size
        plan = PlannedContext(
            prompts.context, press, spec.bits, chunk_size, prompts.template, self._setting.seed,
            in_16_bits=spec.in_16_bits,
        )  # fmt: skip
        if len(question):
            plan = replace(plan, prompt=Prompt(question), past=plan, chunk_size=None)
        [(_, answer)] = self._engine.generate([Request(plan)])
        assert isinstance(answer, Answer)
        return answer.context

    def measure(self, batch_size: int) -> float | None:
        """None if so many answers do not fit in memory together."""
        free_memory()
        # It must not wait for the device, which is at the next step when a token arrives.
        clock, tokens = Clock(accelerators=()), self._decoding.max_new_tokens
        limit = self._setting.memory_limit_bytes
        # Answers that ran together end together, so the last has ended when the first comes out.
        next(iter(self._engine.generate(self._requests(batch_size, clock), batch_size, limit)))
        if len(clock.arrivals) < tokens:
            log.warning(f"{self._spec}: {batch_size} answers do not fit in memory together.")
            return None
        # The last token comes early on a GPU, as no step is launched before it is read.
        timed = clock.arrivals[(tokens - 1) // 2 : -1]
        return batch_size * (len(timed) - 1) / (timed[-1] - timed[0])

    def _requests(self, count: int, clock: Clock) -> Iterator[Request]:
        """A copy is made when the engine reads its request, so only while there is room."""
        for number in range(count):
            context = self._context
            if number:
                context = replace(context, stack=copy.deepcopy(context.stack))
            streamer = clock if number == count - 1 else None
            yield Request(context, self._last_token, self._decoding, streamer=streamer)
