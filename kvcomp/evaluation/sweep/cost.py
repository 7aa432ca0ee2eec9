"""What a cell costs alone: one call to the public pipeline, with nothing shared."""

import gc
from collections.abc import Sequence

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.byte_axis.resize import FoundSize, resized
from kvcomp.evaluation.sweep.clock import Clock
from kvcomp.evaluation.sweep.memory import peak_memory, peak_tensor_bytes
from kvcomp.evaluation.sweep.plan import PressSpec, Setting
from kvcomp.evaluation.sweep.throughput import ThroughputMeter
from kvcomp.evaluation.sweep.work import first_question, prompt_arguments, prompt_context
from kvcomp.integrations.pipeline.pipeline import KVPressPipeline
from kvcomp.press.base import Press


class CostMeter:
    def __init__(
        self,
        pipe: KVPressPipeline,
        presses: Sequence[Press | None],
        specs: Sequence[PressSpec],
        setting: Setting,
    ) -> None:
        self._pipe, self._presses, self._specs, self._setting = pipe, presses, specs, setting
        self._accelerators = Clock.of(pipe.model).accelerators
        self._warm: set[int] = set()

    def measure(
        self, cell: int, sample: Sample, size: FoundSize | None = None
    ) -> dict[str, float | None]:
        """`size` is that which met the cell's byte fraction on this sample."""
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
        self, cell: int, sample: Sample, size: FoundSize | None = None
    ) -> ThroughputMeter:
        press = self._sized(cell, size)
        return ThroughputMeter(self._pipe, press, self._specs[cell], self._setting, sample)

    def _sized(self, cell: int, size: FoundSize | None) -> Press | None:
        press, options = self._presses[cell], self._specs[cell].size_options
        if not options:
            return press
        assert press is not None and size is not None
        return resized(press, options, size)

    def _time(
        self, press: Press | None, spec: PressSpec, sample: Sample
    ) -> dict[str, float | None]:
        """Every cell writes equally many tokens, wherever its answer would have ended."""
        clock, tokens = Clock(self._accelerators), max(sample.max_new_tokens, 1)
        framing = prompt_arguments(sample, self._setting)
        if framing["use_chat_template"]:
            framing["chat_template_kwargs"] = self._setting.model.get("chat_template_kwargs")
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
            **framing,
        )
        first, *later = clock.arrivals
        return {
            "first_token_seconds": first - start,
            "seconds_per_token": (later[-1] - first) / len(later) if later else None,
        }
