"""What a cell costs alone: one call to the public pipeline, with nothing shared."""

import gc
import time
from collections.abc import Sequence
from typing import Any

import torch

from kvcomp.evaluation.benchmark import Sample
from kvcomp.evaluation.sweep.byte_axis.resize import FoundSize, resized
from kvcomp.evaluation.sweep.memory import peak_memory, peak_tensor_bytes
from kvcomp.evaluation.sweep.plan import PressSpec, Setting
from kvcomp.evaluation.sweep.work import first_question, prompt_arguments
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
        devices = {weights.device for weights in pipe.model.parameters()}
        self._accelerators = [x for x in devices if x.type not in ("cpu", "meta")]
        self._warm: set[int] = set()

    def measure(
        self, cell: int, sample: Sample, size: FoundSize | None = None
    ) -> dict[str, float | None]:
        """`size` is that which met the cell's byte fraction on this sample."""
        press, spec = self._presses[cell], self._specs[cell]
        if spec.size_options:
            assert press is not None and size is not None
            press = resized(press, spec.size_options, size)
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

    def _time(
        self, press: Press | None, spec: PressSpec, sample: Sample
    ) -> dict[str, float | None]:
        """Every cell writes equally many tokens, wherever its answer would have ended."""
        clock, tokens = _Clock(self._accelerators), max(sample.max_new_tokens, 1)
        start = clock.now()
        self._pipe(
            sample.context,
            question=first_question(sample),
            answer_prefix=sample.answer_prefix,
            press=press,
            bits=spec.bits,
            _in_16_bits=spec.in_16_bits,
            query_aware=self._setting.query_aware,
            prefill_chunk_size=self._setting.prefill_chunk_size,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            streamer=clock,
            **prompt_arguments(sample, self._setting),
        )
        first, *later = clock.arrivals
        return {
            "first_token_seconds": first - start,
            "seconds_per_token": (later[-1] - first) / len(later) if later else None,
        }


class _Clock:
    """A streamer that notes when each token arrives."""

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
