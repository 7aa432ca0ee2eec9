"""The harness's prompts as requests to the engine.

The harness has put them into the chat template, and tokenised them. What is left is to divide each
into the context that is compressed and the question after it, and to read the task's settings.
"""

import logging
import re
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from torch import Tensor

from kvcomp.engine.context import PlannedContext
from kvcomp.engine.request import Request
from kvcomp.engine.sampling import Decoding
from kvcomp.errors import UnsupportedError
from kvcomp.evaluation.final_answer import ReplyReader
from kvcomp.evaluation.harness.arguments import Settings
from kvcomp.model.chat import MARKER, ChatTemplate, Marks, in_standard_form
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt.builder import Prompt
from kvcomp.prompt.encoder import shared_start
from kvcomp.prompt.questions import Question

log = logging.getLogger(__name__)

# The engine ignores these in a model's own generation config, and `HFLM` follows them.
_FROM_THE_MODEL = ("repetition_penalty", "num_beams")


@dataclass(frozen=True)
class ContextTokens:
    """Requests with equal ones share one compressed context."""

    packed_ids: bytes  # all of a task's contexts are held at once, and as ints take 9 times this
    question_length: int = 0  # of the last ids, which a press that needs the question is shown
    template: ChatTemplate | None = None  # for a press that replays the context
    # If this is given, the ids and this token are scored as the text streams through in chunks.
    next_token: int | None = None
    is_compressed: bool = True

    @classmethod
    def to_score(cls, ids: Sequence[int], is_compressed: bool) -> "ContextTokens":
        return cls(_packed(ids[:-1]), next_token=ids[-1], is_compressed=is_compressed)

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def _ids(self) -> memoryview:
        return memoryview(self.packed_ids).cast("i")

    @property
    def seed(self) -> int:
        """For a press that draws from torch's generators. No batch or process changes it."""
        return zlib.crc32(self.packed_ids)

    def planned(self, settings: Settings, virtual: Tensor | None) -> PlannedContext:
        """`virtual` has the embeddings that a prompt-tuned model reads before any input."""
        tokens, is_scored = Tokens.of(self._ids.tolist(), Span.TEXT), self.next_token is not None
        tokens.spans[len(tokens) - self.question_length :] = Span.QUESTION
        if virtual is not None:
            tokens = Tokens.of_embeddings(virtual) + tokens
        return PlannedContext(
            Prompt(tokens),
            settings.press if self.is_compressed else None,
            settings.spec.bits if self.is_compressed else None,
            settings.rolling_chunk_size if is_scored else settings.prefill_chunk_size,
            self.template,
            self.seed,
            in_16_bits=settings.spec.in_16_bits and self.is_compressed,
            scores_tokens=is_scored,
            next_token=self.next_token,
        )


def _packed(ids: Sequence[int]) -> bytes:
    return array("i", ids).tobytes()


@dataclass(frozen=True)
class Item:
    """As the engine's `Request`, but for a context that is known only by its tokens."""

    number: int  # of the harness's request. The windows of one text have the same.
    context: ContextTokens
    question: Question | None = None
    decoding: Decoding | None = None
    seed: int | None = None  # for sampling


def requests_of(
    settings: Settings, items: Sequence[Item], virtual: Tensor | None
) -> Iterator[Request]:
    """Context by context, so that each is freed soon.

    A tag has the item's index, and whether it is the first on its context.

    The longest and the shortest go first. One may not fit into memory, and the other may be too
    short for the press, and neither should be found out hours into a run.
    """
    groups: dict[ContextTokens, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(item.context, []).append(index)
    contexts = sorted(groups, key=len, reverse=True)
    if len(contexts) > 2:
        contexts.insert(1, contexts.pop())
    for context in contexts:
        plan, seed, indices = context.planned(settings, virtual), context.seed, groups[context]
        for index in indices:
            item, tag = items[index], (index, index == indices[0])
            own_seed = seed if item.seed is None else item.seed
            yield Request.of(plan, item.question, item.decoding, seed=own_seed, tag=tag)


class PromptSplitter:
    """For the prompts of one call. `encode` is how the harness has tokenised them."""

    def __init__(
        self, settings: Settings, template: ChatTemplate, encode: Callable[[str], list[int]]
    ) -> None:
        self._settings, self._chat = settings, template
        self._encode = lru_cache(maxsize=64)(encode)  # neighbours tend to share their context
        self._truncated = 0

    def split(
        self, text: str, ids: list[int], room: int, continuation: list[int] | None = None
    ) -> tuple[ContextTokens, Question]:
        """Of the last `room` ids, which must be at least two.

        The last token is never in the context. There it would attend to all entries, and the first
        token of the answer, which is the whole of a one-letter choice, would not feel the press.
        """
        dropped = max(0, len(ids) - room)
        self._truncated += dropped > 0
        last = len(ids) - 1
        question = min(max(self._question_start(text, ids), dropped + 1), last)
        end = last if self._settings.query_aware else question
        context = ContextTokens(_packed(ids[dropped:end]), end - question, self._template_of(text))
        return context, Question(Tokens.of(ids[end:], Span.QUESTION), continuation)

    def warn_of_truncation(self) -> None:
        if self._truncated:
            log.warning(
                f"{self._truncated} requests do not fit into max_length, so their prompts lose "
                "their first tokens before they are compressed."
            )

    def _question_start(self, text: str, ids: list[int]) -> int:
        """A token that holds characters from both sides belongs to the question."""
        if (pattern := self._settings.question_pattern) is None:
            return len(ids)
        starts = [match.start() for match in re.finditer(pattern, text.rstrip())]
        if not starts:
            raise ValueError(
                f"question_pattern={pattern!r} is not found in the prompt that ends in "
                f"{text[-200:]!r}. It must match in every prompt; join alternatives with |."
            )
        return len(shared_start(self._encode(text[: starts[-1]]), ids))

    def _template_of(self, text: str) -> ChatTemplate | None:
        """A press that replays a context asks for it as a chat only if the prompt is a chat."""
        press = self._settings.press
        if press is None or not press.has_finish:
            return None
        is_chat = self._turn_end is not None and self._turn_end in text
        return self._chat if is_chat else replace(self._chat, wanted=False)

    @cached_property
    def _turn_end(self) -> str | None:
        """Such as <|im_end|>."""
        return next(iter(self._chat.before_reply().split()), None)


class _HarnessDecoding(Decoding):
    stops_only_in_answer = True


class Generation:
    """For the requests that have the same `gen_kwargs`, which mean what they do to `HFLM`.

    `opened` has the marks of the reasoning that their prompts end within, if they do.
    """

    def __init__(
        self, lm: HFLM, parts: ModelParts, gen_kwargs: Mapping[str, Any], opened: Marks | None
    ) -> None:
        self._lm, self._parts, self._opened = lm, parts, opened
        self._tokenizer = in_standard_form(lm.tokenizer)
        self._reader = ReplyReader(self._tokenizer)
        think_end = lm.think_end_token  # text, a token's id or None
        if isinstance(think_end, int):
            think_end = self._tokenizer.decode([think_end])
        self._reasoning_end = think_end or (opened[1] if opened else None)
        options = dict(normalize_gen_kwargs(dict(gen_kwargs), lm.max_gen_toks))
        stops = handle_stop_sequences(options.pop("until"), eos=lm.tokenizer.eos_token)
        self._stops = [stop for stop in stops if stop]
        self._max_new_tokens = options.pop("max_gen_toks")
        self._max_total = options.pop("max_length", None)  # of the prompt and the answer
        self.prompt_room: int = lm.max_length - self._max_new_tokens
        if self._max_new_tokens < 1 or self.prompt_room < 2:
            raise ValueError(
                f"max_gen_toks must be at least 1, and leave a prompt two of max_length="
                f"{lm.max_length} tokens; got {self._max_new_tokens}."
            )
        if options.setdefault("num_return_sequences", 1) != 1:
            raise UnsupportedError(
                "num_return_sequences is not supported. For several samples, give the task repeats."
            )
        if not options["do_sample"]:
            options.pop("temperature", None)
        for name in _FROM_THE_MODEL:
            if (value := getattr(parts.root.generation_config, name, None)) is not None:
                options.setdefault(name, value)
        self._options = options | {"stop_strings": self._stops or None}
        self._decodings: dict[int, Decoding] = {}

    def decoding(self, prompt_length: int) -> Decoding:
        count = self._max_new_tokens
        if self._max_total is not None and (count := self._max_total - prompt_length) < 1:
            raise ValueError(
                f"The task's max_length={self._max_total} leaves no room after a prompt of "
                f"{prompt_length} tokens. Give max_gen_toks in its place."
            )
        if count not in self._decodings:
            self._decodings[count] = _HarnessDecoding(
                self._parts, self._tokenizer, count, self._options, None, self._reasoning_end
            )
        return self._decodings[count]

    def text(self, ids: Sequence[int]) -> str:
        """What follows any reasoning, up to the first stop string."""
        think_end = self._lm.think_end_token
        if think_end is None and (
            self._opened or self._reader.reasoning.opened_by(self._tokenizer.decode(ids))
        ):
            prompt_end = self._opened[0] if self._opened else ""
            return self._reader.read(ids, prompt_end, self._stops).final_answer
        if not isinstance(think_end, int):
            return postprocess_generated_text(self._lm.tok_decode(ids), self._stops, think_end)
        start = max((place + 1 for place, x in enumerate(ids) if x == think_end), default=0)
        answer = self._lm.tok_decode(ids[start:]).lstrip()
        return postprocess_generated_text(answer, self._stops, None)


class HarnessTemplate:
    """What kvcomp must know of the chat template that the harness has put its prompts in."""

    def __init__(self, lm: Any) -> None:
        variables = dict(lm.chat_template_args)
        thinking = variables.pop("enable_thinking", None)
        self.chat = ChatTemplate(lm.tokenizer, None, bool(thinking), variables=variables)
        self.chat.check_variables()
        self._before_reply = ""
        if self.chat.exists:
            with suppress(Exception):  # then the harness cannot have used the template either
                asked = lm.apply_chat_template([{"role": "user", "content": MARKER.format(0)}])
                self._before_reply = asked.partition(MARKER.format(0))[2]
        self._opened = self.chat.reasoning.left_open(self._before_reply)
        self._closing = self.chat.reasoning.closing_after(self._before_reply)

    def reasoning_opened_in(self, prompt: str) -> Marks | None:
        return self._opened if self._awaits_reply(prompt) else None

    def up_to_answer(self, prompt: str) -> str:
        """For a prompt that is followed by text to score, which is no reasoning."""
        return prompt + self._closing if self._awaits_reply(prompt) else prompt

    def _awaits_reply(self, prompt: str) -> bool:
        return bool(self._before_reply) and prompt.endswith(self._before_reply)


class RequestError(ValueError):
    """It says which document has caused it. `number` counts the requests of one call from 0."""

    def __init__(self, number: int, reason: str) -> None:
        super().__init__(number, reason)
        self.number, self.reason, self.place = number, reason, f"Request {number}"

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@contextmanager
def checking_request(number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, UnsupportedError) as error:
        raise RequestError(number, str(error)) from error


@contextmanager
def naming_documents(requests: Sequence[Instance]) -> Iterator[None]:
    """The harness hands some methods only texts and tokens, so those know a request by number."""
    try:
        yield
    except RequestError as error:
        if (request := requests[error.number]).task_name is not None:
            error.place = f"Task {request.task_name}, doc_id {request.doc_id}"
        raise
