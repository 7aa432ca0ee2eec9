"""`ContextView.generate`: a scheduler of its own answers a press's prompts, inside the prefill.

The scheduler runs presses, so `finishing.py` cannot import this. It finds it in the call's `Phase`.
"""

import random
from collections.abc import Sequence

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList, TemperatureLogitsWarper

from kvcomp.engine.callers import Caller, Callers
from kvcomp.engine.context import Context
from kvcomp.engine.memory import MemoryPlan
from kvcomp.engine.position_span import PositionSpan
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.rows import Row
from kvcomp.engine.runtime import Runtime
from kvcomp.engine.sampling import Decoding
from kvcomp.engine.scheduler import Scheduler
from kvcomp.model.generation import StockRules
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.press.context_view import Ids, Sampling
from kvcomp.prompt.builder import Prompt


def continuations(
    parts: ModelParts,
    backend: str,
    row: Row,
    prompts: Sequence[Ids],
    sampling: Sampling,
    cuda_graphs: bool = False,
) -> list[list[int]]:
    """The ids that follow each prompt, on a row that holds its context as one stack."""
    text = Tokens(torch.zeros(row.seen, dtype=torch.long), torch.zeros(row.seen, dtype=torch.uint8))
    [stack], offsets = row.stacks, (row.model_rope_offset, row.press_rope_offset)
    context = _CheckedContext(Prompt(text), stack, row.recurrent_states, *offsets, model={})
    decoding, seeds = _PlainDecoding(sampling), random.Random(sampling.seed)
    requests = [
        Request(context, Tokens.of(ids, Span.QUESTION), decoding, seed=seeds.getrandbits(62))
        for ids in prompts
    ]
    runtime = Runtime(parts, backend, keep_going=False, cuda_graphs=cuda_graphs)
    memory = MemoryPlan(parts, None, None, context.cache_bytes)
    answers = Scheduler(runtime, memory, Callers(Caller(runtime, requests)))
    written = {request: x.ids for request, x in answers if isinstance(x, Answer)}
    return [written[request] for request in requests]


class _CheckedContext(Context):
    """Only the number of its tokens is known. Its passes were checked against the model's limit."""

    @property
    def position_span(self) -> PositionSpan:
        return PositionSpan()


class _PlainDecoding(Decoding):
    """It takes nothing from the checkpoint's generation config. Nor does it ask `model.generate`
    for its rules, as the caller may be inside that very method.
    """

    stop_strings, reads_history = None, False

    def __init__(self, sampling: Sampling) -> None:
        self.max_new_tokens, self.end_tokens = sampling.max_new_tokens, sampling.end_tokens
        self.samples = sampling.temperature > 0
        self.is_plain_greedy = not self.samples
        warpers = [TemperatureLogitsWarper(sampling.temperature)] if self.samples else []
        self.rules = StockRules(LogitsProcessorList(warpers), StoppingCriteriaList())
