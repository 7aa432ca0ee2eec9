"""From the text of a question, or of continuations to score, to the tokens that follow a context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt.builder import (
    Prompt,
)
from kvcomp.prompt.encoder import TextEncoder, shared_start

# ---- Continuations to score on one context, each with the tokens that lead up to it.


@dataclass(frozen=True, eq=False)
class Continuation:
    lead: Tokens  # between the context and the first token that is scored
    ids: list[int]


def split_off_continuation(tokens: Tokens, name: str) -> Continuation:
    """From `PromptBuilder.question` with a continuation, whose tokens are the only plain text.

    A token that joins the lead's last characters to the continuation's first is scored.
    """
    count = int((tokens.spans == Span.TEXT).sum())
    if not count:
        raise ValueError(f"{name} is empty, so there is nothing to score.")
    return Continuation(tokens.cut(0, len(tokens) - count), tokens.ids[-count:].tolist())


def with_last_space_pending(prompt: Prompt, encoder: TextEncoder) -> Prompt:
    """For a context that a continuation follows directly.

    Most tokenizers join a space to the next word, and a model finds that word very unlikely after
    a lone space. So such a space is tokenised with the continuation.
    """
    tokens, end = prompt.tokens, len(prompt.tokens) - 1
    if prompt.templated or end < 1 or torch.any(tokens.spans[-2:] != Span.TEXT):
        return prompt
    last_two = tokens.ids[-2:].tolist()  # a decoder may drop a space that its text begins with
    space = encoder.decode(last_two).removeprefix(encoder.decode(last_two[:1]))
    if not space or space.strip(" "):
        return prompt
    return replace(prompt, tokens=replace(tokens.cut(0, end), images=tokens.images), pending=space)


def with_question_seen(
    prompt: Prompt, continuations: Sequence[Continuation]
) -> tuple[Prompt, list[Continuation]]:
    """As `with_question`, for the part of the leads that all continuations share."""
    shared = len(shared_start(*(x.lead.ids.tolist() for x in continuations)))
    seen, _ = with_question(prompt, continuations[0].lead.cut(0, shared))
    moved = len(seen.tokens) - len(prompt.tokens)
    return seen, [replace(x, lead=x.lead.cut(moved, len(x.lead))) for x in continuations]


def with_last_token_held_back(
    prompt: Prompt, continuations: Sequence[Continuation]
) -> tuple[Prompt, list[Continuation]]:
    """Where nothing else precedes a continuation, the context's last token leads up to it.

    In the prefill, that token would attend to all entries, and the first token of a continuation,
    which is the whole of a one-letter choice, would not feel the press.
    """
    tokens, end = prompt.tokens, len(prompt.tokens) - 1
    if all(len(x.lead) for x in continuations):
        return prompt, list(continuations)
    if end == 0 or tokens.spans[end] == Span.IMAGE:
        raise ValueError(
            "A continuation needs a token before it that is not compressed, and this context has "
            "only one token, or ends in an image. Give a question."
        )
    held, kept = tokens.cut(end, end + 1), replace(tokens.cut(0, end), images=tokens.images)
    return replace(prompt, tokens=kept), [replace(x, lead=held + x.lead) for x in continuations]


def with_question(prompt: Prompt, question: Tokens) -> tuple[Prompt, Tokens]:
    """Move the user's part of a question into the context, for a press to see.

    At least one token stays behind, as the answer starts from its logits.
    """
    own = (question.spans == Span.QUESTION) | (question.spans == Span.EMBEDDING)
    count = min(int(own.nonzero().max()) + 1 if own.any() else 0, max(0, len(question) - 1))
    seen = question.cut(0, count)
    seen.spans[own[:count]] = Span.QUESTION
    rest, frame = question.cut(count, len(question)), prompt.frame
    if frame is not None and count:
        frame = replace(frame, before="", unasked=frame.after, trims_start=False)
    return replace(prompt, tokens=prompt.tokens + seen, pending="", frame=frame), rest


def check_question(question: Tokens, name: str) -> None:
    if not len(question):
        raise ValueError(f"{name} has no tokens, and no template adds any. Give a question.")
