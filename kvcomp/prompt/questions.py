"""From the text of a question, or of continuations to score, to the tokens that follow a context.

The pipeline and sweeps both go from text to requests in these steps:

1. `PromptBuilder.context` puts the context into the chat template.
2. `tokenize_question` makes the tokens that follow it, and settles which of them are compressed.
3. `check_fits`, in `engine/request.py`, holds them to the model's limit.
4. `Request.of` makes a request of each.

lm-evaluation-harness tokenises and shortens its prompts itself, and joins in with a `Question`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt.builder import Prompt, PromptBuilder, check_text
from kvcomp.prompt.encoder import TextEncoder, shared_start


@dataclass(frozen=True, eq=False)
class Question:
    """The tokens that follow a context in one request."""

    lead: Tokens  # up to the first token that is written or scored
    continuation: list[int] | None = None  # to score. Without one, the model writes an answer


def tokenize_question(
    builder: PromptBuilder,
    prompt: Prompt,
    question: Any,
    answer_prefix: str = "",
    continuations: Sequence[str] | None = None,
    *,
    query_aware: bool = False,
    is_compressed: bool = False,
    name: str = "The question",
    context_name: str = "The context",
) -> tuple[Prompt, list[Question]]:
    """Return the prompt to compress, and one `Question` to answer, or one for each continuation.

    With `query_aware`, the user's part of the question moves into the prompt, for a press to see.
    A prompt that `is_compressed` already can neither gain nor lose a token.
    """
    if continuations is None:
        lead = builder.question(question, answer_prefix, prompt, name)
        check_question(lead, name)
        questions = [Question(lead)]
    else:
        if not is_compressed and isinstance(question, str) and not question + answer_prefix:
            prompt = _with_last_space_pending(prompt, builder.encoder)
        questions = []
        for index, text in enumerate(continuations):
            check_text(text, label := f"Continuation {index} of {context_name.lower()}")
            tokens = builder.question(question, answer_prefix, prompt, name, text)
            questions.append(_split_off_continuation(tokens, label))

    if query_aware and questions and not is_compressed:
        prompt, questions = _with_question_seen(prompt, questions)
    if all(len(x.lead) for x in questions):
        return prompt, questions
    if is_compressed:
        raise ValueError(
            f"{context_name} is compressed already, and no token lies between it and a "
            "continuation. Give the end of the text as `question`, or pass the text itself."
        )
    return _with_last_token_held_back(prompt, questions)


def check_question(question: Tokens, name: str) -> None:
    if not len(question):
        raise ValueError(f"{name} has no tokens, and no template adds any. Give a question.")


def _with_last_space_pending(prompt: Prompt, encoder: TextEncoder) -> Prompt:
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


def _split_off_continuation(tokens: Tokens, name: str) -> Question:
    """The continuation's tokens are the only plain text among these.

    A token that joins the lead's last characters to the continuation's first is scored.
    """
    count = int((tokens.spans == Span.TEXT).sum())
    if not count:
        raise ValueError(f"{name} is empty, so there is nothing to score.")
    return Question(tokens.cut(0, len(tokens) - count), tokens.ids[-count:].tolist())


def _with_question_seen(prompt: Prompt, questions: list[Question]) -> tuple[Prompt, list[Question]]:
    """Move the user's part of what all the leads begin with into the prompt.

    At least one token stays behind, as the answer starts from its logits.
    """
    shared = questions[0].lead.cut(0, len(shared_start(*(x.lead.ids.tolist() for x in questions))))
    own = (shared.spans == Span.QUESTION) | (shared.spans == Span.EMBEDDING)
    count = min(int(own.nonzero().max()) + 1 if own.any() else 0, max(0, len(shared) - 1))
    seen, frame = shared.cut(0, count), prompt.frame
    seen.spans[own[:count]] = Span.QUESTION
    if frame is not None and count:
        frame = replace(frame, before="", unasked=frame.after, trims_start=False)
    prompt = replace(prompt, tokens=prompt.tokens + seen, pending="", frame=frame)
    return prompt, [replace(x, lead=x.lead.cut(count, len(x.lead))) for x in questions]


def _with_last_token_held_back(
    prompt: Prompt, questions: list[Question]
) -> tuple[Prompt, list[Question]]:
    """Where nothing else precedes a continuation, the context's last token leads up to it.

    In the prefill, that token would attend to all entries, and the first token of a continuation,
    which is the whole of a one-letter choice, would not feel the press.
    """
    tokens, end = prompt.tokens, len(prompt.tokens) - 1
    if end == 0 or tokens.spans[end] == Span.IMAGE:
        raise ValueError(
            "A continuation needs a token before it that is not compressed, and this context has "
            "only one token, or ends in an image. Give a question."
        )
    held, kept = tokens.cut(end, end + 1), replace(tokens.cut(0, end), images=tokens.images)
    return replace(prompt, tokens=kept), [replace(x, lead=held + x.lead) for x in questions]
