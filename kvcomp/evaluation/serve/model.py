"""The model that is served: its one engine, its press, and how a request's answers are written."""

import copy
import random
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from kvcomp.engine.context import Context, PlannedContext
from kvcomp.engine.engine import Engine
from kvcomp.engine.memory import usable_bytes
from kvcomp.engine.position_span import closes_gaps
from kvcomp.engine.request import Answer, Request, check_fits
from kvcomp.engine.runtime import lock_of
from kvcomp.engine.sampling import Decoding
from kvcomp.errors import UnsupportedError
from kvcomp.evaluation.serve.jobs import Job
from kvcomp.evaluation.serve.pool import Pool
from kvcomp.evaluation.serve.protocol import ApiError, Sampling
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.config import position_limit
from kvcomp.model.generation import StockRules, only_as_given
from kvcomp.model.parts import ModelParts
from kvcomp.model.peft_adapters import active_configs, check_runs_in_engine
from kvcomp.model.replies import response_template_of
from kvcomp.press.base import Press
from kvcomp.prompt.builder import Prompt, PromptBuilder
from kvcomp.prompt.encoder import TextEncoder
from kvcomp.prompt.questions import Question

_KEPT_DECODINGS = 64
_SLICE = 2**14  # characters
_TOKENS_OF_A_CUT = 32  # far more than cutting a text in two adds to its tokens
_TOKENIZING_AT_ONCE = 4  # requests. More would only take the interpreter from the running batch
_CHARACTERS_OF_A_TOKEN = 5  # a little more than most texts have
_LEAST_TEMPERATURE = 1e-5  # below it, dividing the logits may overflow


@dataclass(frozen=True)
class Settings:
    """What the command line says, apart from the model and the press."""

    name: str  # as the user gave it
    fingerprint: str = "kvcomp"
    bits: int | None = None
    prefill_chunk_size: int | None = None
    seed: int = 0  # of a press that draws random numbers
    batch_size: int | None = None
    backend: str | None = None
    cuda_graphs: bool = True
    max_tokens: int = 16384  # for a request that gives none. The engine sets memory aside for it
    pool_bytes: int | None = None  # None is a share of the free memory


class ServedModel:
    """Any thread may use it. Its weights must not change."""

    def __init__(
        self, model: Any, template: ChatTemplate, press: Press | None, settings: Settings
    ) -> None:
        self.press, self.settings, self.started = press, settings, int(time.time())
        is_folder = Path(settings.name).expanduser().is_dir()
        self.name = Path(settings.name).expanduser().resolve().name if is_folder else settings.name
        self.parts = parts = ModelParts.of(model)
        check_runs_in_engine(active_configs(parts))
        self.position_limit = position_limit(parts.decoder.config)
        self.engine = Engine(parts, settings.backend, cuda_graphs=settings.cuda_graphs)
        self.engine.runtime.prepare(press)

        # The clock stands still, or a prompt's tokens would change at midnight.
        template.check_variables()
        self.template = replace(template, now=datetime.now())
        # Presses encode during a step, with the template's tokenizer. Requests have their own.
        self._encoder = encoder = SharedEncoder(template.tokenizer)
        self.tokenizer, self.tokenizing = (
            encoder.tokenizer,
            threading.Semaphore(_TOKENIZING_AT_ONCE),
        )
        self.builder = PromptBuilder(
            parts, replace(self.template, tokenizer=self.tokenizer), encoder, escape=True
        )
        self._most_tokens = None if closes_gaps(press) else self.position_limit  # in a prompt
        self.response_template = response_template_of(self.tokenizer, parts.root.config)
        self._decodings = lru_cache(_KEPT_DECODINGS)(self._new_decoding)
        pool_bytes = settings.pool_bytes
        self.pool = Pool(usable_bytes(parts) // 4 if pool_bytes is None else pool_bytes)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name, self.settings.name):
            message = f"This server has only the model {self.name!r}."
            raise ApiError(message, "model", "model_not_found", 404)

    def plan(self, prompt: Prompt, **options: Any) -> PlannedContext:
        """A first context, under the server's press. `options` are `PlannedContext`'s."""
        own = self.settings
        plan = {"bits": own.bits, "chunk_size": own.prefill_chunk_size, "seed": own.seed}
        return PlannedContext(prompt, self.press, **{"template": self.template, **plan, **options})

    def requests(
        self,
        context: Context | PlannedContext,
        question: Question,
        body: Sampling,
        max_tokens: int | None,
        stops_in_reasoning: bool = True,
    ) -> list[Request]:
        """One for each of the `n` choices. With no `max_tokens`, an answer takes what fits."""
        if max_tokens is None:
            max_tokens = self._room_after(context, question)
        self.check_fits(context, question, max_tokens)
        decoding = self._decodings(_Rules.of(body, max_tokens, stops_in_reasoning))
        seeds = random.Random(None if body.seed is None else str(body.seed))
        return [
            Request.of(
                context,
                question,
                decoding,
                seed=seeds.getrandbits(62) if decoding.samples else self.settings.seed,
            )
            for _ in range(body.n)
        ]

    def check_text(self, text: str) -> None:
        """Refuse a text that is far too long, at the cost of one that just fits."""
        if (most := self._most_tokens) is None or len(text) <= most * _CHARACTERS_OF_A_TOKEN:
            return
        if self._encoder.surely_exceeds(text, most):
            raise self._too_long(f"The prompt has more, in at least {len(text):,} characters.")

    def check_count(self, tokens: int) -> None:
        if self._most_tokens and tokens > self._most_tokens + 1:  # the last may only be scored
            raise self._too_long(f"The prompt has {tokens} tokens.")

    def check_fits(
        self, context: Context | PlannedContext, question: Question, max_tokens: int
    ) -> None:
        try:
            check_fits(self.parts, "The prompt", context, [question], max_tokens)
        except ValueError:
            count = context.length + len(question.lead) + len(question.continuation or ())
            raise self._too_long(
                f"The prompt has {count} tokens, and its answer up to {max_tokens}."
            ) from None

    def _room_after(self, context: Context | PlannedContext, question: Question) -> int:
        most, press = self.settings.max_tokens, self.press
        span = context.position_span.after_answer(len(question.lead), most, press)
        if self.position_limit is None or span.needed <= self.position_limit:
            return most
        taken = context.position_span.next_id + len(question.lead)
        return max(1, min(most, self.position_limit - taken))

    def _too_long(self, reason: str) -> ApiError:
        message = f"This model's maximum context length is {self.position_limit} tokens. {reason}"
        return ApiError(message, code="context_length_exceeded")

    def _new_decoding(self, rules: "_Rules") -> Decoding:
        with lock_of(self.parts):
            return _ServedDecoding(self.parts, self.template, rules)

    def answers(
        self,
        requests: Sequence[Request],
        job: Job,
        on_token: Callable[[int, int], None] | None = None,
    ) -> list[Answer]:
        """In the requests' order, from the batch that all clients share.

        `on_token` gets a request's index and each token of its `Answer.ids`. It is called between
        two steps of that batch, in any thread, so it must be quick.
        """
        job.check_is_wanted()
        own = [replace(x, cancel=job.cancel, tag=i) for i, x in enumerate(requests)]
        if on_token is not None:
            own = [replace(x, streamer=_Streamer(x, on_token)) if x.decoding else x for x in own]
        found: dict[int, Any] = {}
        try:
            for request, answer in self.engine.generate_shared(own, self.settings.batch_size):
                found[request.tag] = answer
        except (ValueError, UnsupportedError) as error:
            if not _is_our_refusal(error):
                raise
            if "the model's limit" in str(error):  # a press may keep more than was foreseen
                raise self._too_long(str(error)) from None
            raise ApiError(str(error)) from None
        return [found[index] for index in range(len(own))]

    def envelope(self, kind: str, prefix: str) -> dict[str, Any]:
        """The fields that a reply, or all chunks of a stream, begin with."""
        return {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self.name,
            "system_fingerprint": self.settings.fingerprint,
        }


class SharedEncoder(TextEncoder):
    """Any thread may use it, and its `tokenizer`, with no lock.

    A tokenizer changes its state when told to read special tokens as text. So there is one copy
    that always does, and one that never does.
    """

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(copy.deepcopy(tokenizer))
        self.tokenizer.split_special_tokens = False
        self._literal = TextEncoder(copy.deepcopy(tokenizer))
        for literal in (False, True):  # the first call sets that state
            self._split("a", 0, 1, literal)

    def _split(self, text: str, start: int, stop: int, literal: bool) -> list[tuple[int, int, int]]:
        split = self._literal._split if literal else super()._split
        return split(text, start, stop, literal)

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """It reads no further than it must, and lets other threads run meanwhile."""
        for start in range(0, len(text), _SLICE):
            [encoded] = self.tokenizer.backend_tokenizer.encode_batch_fast(
                [text[start : start + _SLICE]], add_special_tokens=False
            )
            if (tokens := tokens - len(encoded) + _TOKENS_OF_A_CUT) < 0:
                return True
        return False


def _is_our_refusal(error: Exception) -> bool:
    """Such as of a budget that the system prompt fills. Other code's messages may hold anything."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("kvcomp", "presses")


def check_press(press: Press | None) -> None:
    if press is not None and (needy := press.having("needs_question")) is not None:
        raise ValueError(
            f"{type(needy).__name__} needs to see the question, and the server compresses a "
            "conversation before its question is known. Use a sweep with query_aware=true."
        )


def usage_of(
    prompt_tokens: int, answers: Iterable[Answer], cached_tokens: int = 0
) -> dict[str, Any]:
    """OpenAI's counts, in which an end token is written too, and what the cache held."""
    answers = list(answers)
    written = sum(len(x.ids) + (x.stop_reason == "end_token") for x in answers)
    contexts = {x.context for x in answers if x.context.length}
    peaks = [*(x.peak_cache_bytes for x in answers), *(x.peak_bytes for x in contexts)]
    compressed = sum(x.length for x in contexts)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": written,
        "total_tokens": prompt_tokens + written,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "context_tokens": compressed,
        "kept_fraction": sum(x.kept_fraction * x.length for x in contexts) / max(compressed, 1),
        "cache_bytes": sum(x.cache_bytes for x in contexts),
        "peak_cache_bytes": max(peaks, default=0),
    }


class _Rules(NamedTuple):
    """Requests with equal rules share a `Decoding`, and so have their tokens chosen together."""

    max_tokens: int
    options: tuple[tuple[str, Any], ...]  # of `generate`
    penalties: tuple[float, float]
    stops_in_reasoning: bool

    @classmethod
    def of(cls, body: Sampling, max_tokens: int, stops_in_reasoning: bool) -> "_Rules":
        options: dict[str, Any] = {"repetition_penalty": body.repetition_penalty}
        if body.stop:
            options["stop_strings"] = tuple(body.stop)
        if body.temperature >= _LEAST_TEMPERATURE:
            options |= {"do_sample": True, "temperature": body.temperature, "top_p": body.top_p}
            options |= {"top_k": max(body.top_k, 0) or None, "min_p": body.min_p or None}
        penalties = body.frequency_penalty, body.presence_penalty
        return cls(max_tokens, tuple(options.items()), penalties, stops_in_reasoning)


class _ServedDecoding(Decoding):
    stops_only_in_answer = True

    def __init__(self, parts: ModelParts, template: ChatTemplate, rules: _Rules) -> None:
        self._penalties = rules.penalties
        options = only_as_given(parts.root, dict(rules.options))
        super().__init__(parts, template.tokenizer, rules.max_tokens, options, template.processor)
        if self.stop_strings is not None and rules.stops_in_reasoning:
            self.stop_strings.reasoning.marks = []

    def rules_for(self, prompt: Tensor) -> StockRules:
        if not any(self._penalties):
            return super().rules_for(prompt)
        own = transformers.LogitsProcessorList([_Penalties(prompt.shape[1], *self._penalties)])
        return StockRules.of(self._parts.root, prompt, {**self._settings, "logits_processor": own})


@dataclass(frozen=True)
class _Penalties(transformers.LogitsProcessor):
    """OpenAI's two, which count only the tokens of the answer."""

    prompt_length: int
    frequency: float
    presence: float

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        written = input_ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add_(1, written, scores.new_ones(written.shape))
        return scores - self.frequency * counts - self.presence * counts.clamp(max=1)


class _Streamer:
    def __init__(self, request: Request, on_token: Callable[[int, int], None]) -> None:
        assert request.decoding is not None
        self._index, self._ends, self._on_token = request.tag, request.decoding.end_tokens, on_token

    def put(self, ids: Tensor) -> None:
        for token in ids.flatten().tolist():
            if token not in self._ends:
                self._on_token(self._index, token)

    def end(self) -> None:
        pass
