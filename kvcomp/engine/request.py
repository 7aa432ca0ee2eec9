"""What goes into `Engine.generate`, and what comes out."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvcomp.engine.context import UNCHANGED, Change, Context, PlannedContext
from kvcomp.engine.position_span import check_position_span
from kvcomp.engine.sampling import Decoding, Likelihood, StopReason
from kvcomp.engine.selection.reads import BytesRead
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Tokens
from kvcomp.press.base import Press
from kvcomp.prompt.questions import Question


@dataclass(frozen=True, eq=False)
class Request:
    """One question on one context. Give `decoding` to get an answer, or `given_answer` to get the
    logits along it, or a `continuation` to get its likelihood. With none of these, the context is
    only compressed.
    """

    context: Context | PlannedContext
    question: Tokens | None = None  # up to where the answer starts
    decoding: Decoding | None = None
    given_answer: Sequence[int] | None = None
    decoding_press: Press | None = None  # in place of the context's own
    seed: int | None = None  # for sampling, and for a press that draws from torch's generators
    streamer: Any = None  # as for `generate`
    tag: Any = None  # the caller's own, to tell the answers apart
    continuation: Sequence[int] | None = None  # at least one token
    # If given, even as 0, written tokens get a likelihood too, before any rule of the `decoding`.
    # A likelihood then has so many of the likeliest tokens in each place.
    top_tokens: int | None = None
    # Once it is set, the call that gave this request ends with a `CancelledError`.
    cancel: threading.Event | None = None

    @classmethod
    def of(
        cls,
        context: Context | PlannedContext,
        question: Question | None,
        decoding: Decoding | None = None,
        **options: Any,
    ) -> "Request":
        """For what `tokenize_question` gives. With no question, the context is only compressed."""
        if question is None:
            return cls(context, **options)
        return cls(context, question.lead, decoding, continuation=question.continuation, **options)

    @property
    def forced_ids(self) -> Sequence[int] | None:
        """What is fed after the question, if the model does not choose it."""
        return self.given_answer if self.continuation is None else self.continuation[:-1]

    @property
    def most_new_tokens(self) -> int:
        if (forced := self.forced_ids) is not None:
            return len(forced)
        return 0 if self.decoding is None else self.decoding.max_new_tokens

    @property
    def needs_row(self) -> bool:
        return self.forced_ids is not None or self.most_new_tokens > 0


def check_fits(
    parts: ModelParts,
    name: str,
    context: Context | PlannedContext,
    questions: Sequence[Question],
    max_new_tokens: int,
    decoding_press: Press | None = None,
) -> None:
    """Refuse questions that are sure to pass the model's limit, before they cost a prefill."""
    own = context.press if isinstance(context, PlannedContext) else context.decoding_press
    lengths = [  # a continuation's last token is never fed
        (len(x.lead), max_new_tokens if x.continuation is None else len(x.continuation) - 1)
        for x in questions
    ]
    span = context.position_span
    for question, answer in sorted(lengths, key=sum, reverse=True) or [(0, 0)]:
        check_position_span(parts, name, span, question, answer, decoding_press or own)


@dataclass(frozen=True, eq=False)
class Answer:
    context: Context
    ids: list[int]  # without the end token
    stop_reason: StopReason
    # What the row held when the model attended, at each step: its context, its own entries and
    # its decoding press's queries. Spare room belongs to the batch, and is not counted.
    peak_cache_bytes: int
    mean_cache_bytes: float
    logits: Tensor | None = None  # [len(given_answer) + 1, vocabulary]: for each, and after them
    likelihood: Likelihood | None = None  # of a continuation, or of `ids` and any `end_token`
    change: Change = UNCHANGED  # by its press while decoding, to entries that a later step read
    bytes_read: BytesRead | None = None  # if the engine `counts_reads`, and the request had a step
    end_token: int | None = None  # if one ended the answer
