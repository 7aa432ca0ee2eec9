"""What a cell costs: the time and memory of one call, and the tokens per second of a batch."""

import copy
import gc
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from kvcomp.engine.context import PlannedContext
from kvcomp.engine.engine import Engine
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.sampling import Decoding
from kvcomp.evaluation.benchmarks.base import Sample
from kvcomp.evaluation.sweep.build import FoundSize, resized
from kvcomp.evaluation.sweep.model import free_memory
from kvcomp.evaluation.sweep.options import Setting
from kvcomp.evaluation.sweep.peak_memory import peak_memory, peak_tensor_bytes
from kvcomp.evaluation.sweep.prompts import SamplePrompts, first_question, prompt_context
from kvcomp.evaluation.sweep.spec import PressSpec
from kvcomp.integrations.pipeline.pipeline import KVPressPipeline
from kvcomp.model.config import position_limit
from kvcomp.model.generation import only_as_given
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press
from kvcomp.prompt.builder import Prompt
from kvcomp.prompt.encoder import TextEncoder

log = logging.getLogger(__name__)

_LEAST_TOKENS = 16  # so that the steps that are timed come after any that record a CUDA graph


class CostMeter:
    """What a cell costs alone: one call to the public pipeline, with nothing shared.

    Every cell writes all of `max_new_tokens`, greedily, so that all do the same work. A
    conversation is timed on its first turn. On several GPUs, the peaks of memory are added up.
    """

    def __init__(
        self,
        pipe: KVPressPipeline,
        presses: Sequence[Press | None],
        specs: Sequence[PressSpec],
        setting: Setting,
    ) -> None:
        self._pipe, self._presses, self._specs, self._setting = pipe, presses, specs, setting
        devices = {weights.device for weights in pipe.model.parameters()}
        self._accelerators = [x for x in devices if x.type not in ("cpu", "meta")]
        self._warm: set[int] = set()

    def measure(
        self, cell: int, sample: Sample, size: Mapping[str, Any] | None = None
    ) -> dict[str, float | None]:
        """`size` has the columns of the sizes that met the cell's fractions on this sample."""
        press, spec = self._sized(cell, size), self._specs[cell]
        if cell not in self._warm:
            self._time(press, spec, sample)
            self._warm.add(cell)
        gc.collect()  # what an earlier run left would be freed in this one, and lower its peak
        if self._accelerators:
            with peak_memory(*self._accelerators) as peak:
                times = self._time(press, spec, sample)
            return {**times, "peak_memory_bytes": peak.bytes}
        # Counting allocations slows the CPU down, so that run is not the one that is timed.
        counted = peak_tensor_bytes(lambda: self._time(press, spec, sample))
        return {**self._time(press, spec, sample), "peak_memory_bytes": counted}

    def throughput_meter(
        self, cell: int, sample: Sample, size: Mapping[str, Any] | None = None
    ) -> "ThroughputMeter":
        press = self._sized(cell, size)
        return ThroughputMeter(self._pipe, press, self._specs[cell], self._setting, sample)

    def _sized(self, cell: int, size: Mapping[str, Any] | None) -> Press | None:
        press, spec = self._presses[cell], self._specs[cell]
        for paths, name in (
            (spec.size_paths, "found_budget"),
            (spec.read_paths, "found_read_budget"),
        ):
            if paths:
                assert press is not None and size is not None
                press = resized(press, paths, FoundSize(int(size[name]), size["found_ratio"]))
        return press

    def _time(
        self, press: Press | None, spec: PressSpec, sample: Sample
    ) -> dict[str, float | None]:
        """Every cell writes equally many tokens, wherever its answer would have ended."""
        clock, tokens = Clock(self._accelerators), max(sample.max_new_tokens, 1)
        model = self._setting.model
        is_templated = sample.use_chat_template and model.use_chat_template
        start = clock.now()
        self._pipe(
            prompt_context(sample),
            tools=list(sample.tools) or None,
            question=first_question(sample),
            answer_prefix=sample.answer_prefix,
            press=press,
            bits=spec.bits,
            _in_16_bits=spec.in_16_bits,
            query_aware=self._setting.query_aware,
            prefill_chunk_size=self._setting.prefill_chunk_size,
            eos_token_id=[],
            _only_as_given=True,
            max_new_tokens=tokens,
            streamer=clock,
            use_chat_template=is_templated,
            chat_template_kwargs=model.chat_template_kwargs if is_templated else None,
            enable_thinking=model.enable_thinking,
            backend=model.backend,
            cuda_graphs=model.cuda_graphs,
        )
        first, *later = clock.arrivals
        return {
            "first_token_seconds": first - start,
            "seconds_per_token": (later[-1] - first) / len(later) if later else None,
        }


class ThroughputMeter:
    """For one cell on one sample. The context is compressed once, for all batch sizes.

    Each answer has its own copy of it, as it would in a server whose users each bring a document.
    Answers on one shared context would read it once for all, and hide its size.
    """

    def __init__(
        self,
        pipe: KVPressPipeline,
        press: Press | None,
        spec: PressSpec,
        setting: Setting,
        sample: Sample,
    ) -> None:
        parts = ModelParts.of(pipe.model)
        self._spec, self._setting = spec, setting
        self._engine = Engine(parts, setting.model.backend, cuda_graphs=setting.model.cuda_graphs)
        prompts = SamplePrompts(parts, TextEncoder(pipe.tokenizer), pipe.processor, sample, setting)
        prompt, [question] = prompts.ask(first_question(sample), sample.answer_prefix)
        plan = PlannedContext(
            prompt, press, spec.bits, setting.prefill_chunk_size, prompts.template, setting.seed,
            in_16_bits=spec.in_16_bits,
        )  # fmt: skip
        # All of the question but its last token is fed now, so that all answers start in one step.
        lead, last = question.lead, len(question.lead) - 1
        if last:
            plan = replace(plan, prompt=Prompt(lead.cut(0, last)), past=plan, chunk_size=None)
        [(_, answer)] = self._engine.generate([Request(plan)])
        assert isinstance(answer, Answer)
        self._context, self._last_token = answer.context, lead.cut(last, last + 1)

        tokens = max(sample.max_new_tokens, _LEAST_TOKENS)
        if (limit := position_limit(parts.decoder.config)) is not None:
            tokens = min(tokens, limit - self._context.position_span.next_id - 1)
        if tokens < 4:
            raise ValueError("The context leaves no room for the four tokens that a timing needs.")
        endless = only_as_given(parts.root, {"eos_token_id": []})
        self._decoding = Decoding(parts, pipe.tokenizer, tokens, endless)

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

    def _requests(self, count: int, clock: "Clock") -> Iterator[Request]:
        """A copy is made when the engine reads its request, so only while there is room."""
        for number in range(count):
            context = self._context
            if number:
                context = replace(context, stack=copy.deepcopy(context.stack))
            streamer = clock if number == count - 1 else None
            yield Request(context, self._last_token, self._decoding, streamer=streamer)


class Clock:
    """A streamer that notes when each token arrives, once these devices have finished."""

    def __init__(self, accelerators: Sequence[torch.device]) -> None:
        self._accelerators = accelerators
        self.arrivals: list[float] = []

    def now(self) -> float:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def put(self, tokens: Any) -> None:
        if tokens.numel():  # the prompt comes first, and is empty
            self.arrivals.append(self.now())

    def end(self) -> None:
        pass
