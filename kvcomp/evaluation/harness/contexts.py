"""Dividing the harness's prompts into the context that is compressed, and the tokens after it."""

import logging
import re
import zlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from torch import Tensor

from kvcomp.engine.context import PlannedContext
from kvcomp.evaluation.harness.settings import Settings
from kvcomp.model.chat_template import ChatTemplate
from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt.builder import Prompt
from kvcomp.prompt.shared_start import shared_start

log = logging.getLogger(__name__)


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


class PromptSplitter:
    """For the prompts of one call. `encode` is how the harness has tokenised them."""

    def __init__(
        self, settings: Settings, template: ChatTemplate, encode: Callable[[str], list[int]]
    ) -> None:
        self._settings, self._chat = settings, template
        self._encode = lru_cache(maxsize=64)(encode)  # neighbours tend to share their context
        self._truncated = 0

    def split(self, text: str, ids: list[int], room: int) -> tuple[ContextTokens, Tokens]:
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
        return context, Tokens.of(ids[end:], Span.QUESTION)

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
        if press is None or not press._finishes:
            return None
        is_chat = self._turn_end is not None and self._turn_end in text
        return self._chat if is_chat else replace(self._chat, wanted=False)

    @cached_property
    def _turn_end(self) -> str | None:
        """Such as <|im_end|>."""
        return next(iter(self._chat.before_reply().split()), None)
