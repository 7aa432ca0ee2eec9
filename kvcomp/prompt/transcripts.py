"""The messages of a conversation: those behind its context, and what each question adds."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch

from kvcomp.errors import UnsupportedError
from kvcomp.model.tokens import Role, Span
from kvcomp.prompt.builder import Prompt, PromptBuilder
from kvcomp.prompt.messages import Message, Transcript, checked_messages, function_of, is_messages
from kvcomp.prompt.roles import role_of

_SPOKEN = (Span.TEXT, Span.QUESTION, Span.ANSWER)
_UNKNOWN = "…"  # for a message whose text cannot be told from that of the others


def transcript_of(builder: PromptBuilder, prompt: Prompt) -> Transcript:
    """Its own. Or else, as for plain text, one that is made from its tokens."""
    if prompt.transcript is not None:
        return prompt.transcript
    frame, now = prompt.frame, builder.template.now or datetime.now()
    last_token = builder.encoder.tokenizer.decode(prompt.tokens.plain_ids()[-1:]).strip()
    pending = prompt.pending if frame is None else frame.before
    for messages in _guesses(_messages_in(builder, prompt), prompt, pending or ""):
        try:
            chat = builder.rendered(messages or [_said("user", "")], (), "The context")
            text = chat.text if pending is None else chat.text_before_question()
        except ValueError:
            continue
        # A guess is right if the template goes on from it as it would from the context.
        read = text.removesuffix(pending or "")
        if frame is not None and pending is None:
            read = text.removesuffix(frame.unasked)
        goes_on = text.endswith(pending or "") and (not frame or chat.text == read + frame.unasked)
        is_open = not messages or messages[-1]["role"] == "user"
        if goes_on and (is_open or read.rstrip().endswith(last_token)):
            return Transcript(messages, (), read, now)
    raise UnsupportedError(
        "A conversation cannot go on from this context, which ends with a tool's call or result "
        "and does not hold its messages. Give pipe.chat those messages, with nothing but text."
    )


def _guesses(said: list[Message], prompt: Prompt, pending: str) -> Iterator[list[Message]]:
    """The context ends after a reply, after a tool's result, or within a message of the user's."""
    if not said:
        yield []
    elif said[-1]["role"] != "user" or prompt.tokens.spans[-1] == Span.TEMPLATE:
        replied = [*said, _said("assistant", _UNKNOWN)] if said[-1]["role"] == "user" else said
        yield replied
        if prompt.frame is not None:
            yield [*replied, _said("tool", _UNKNOWN)]
    yield _continued(said, pending)


def with_question(builder: PromptBuilder, said: Sequence[Message], question: Any) -> list[Message]:
    """`question` is a text, a list of segments, a message, or a list of messages."""
    question = [question] if isinstance(question, Mapping) else question
    if is_messages(question):
        builder.check_has_template()
        new = deepcopy(checked_messages(question, "The question"))
        if role_of(new[-1]) not in (Role.USER, Role.TOOL):
            raise ValueError(
                f"The last message has the role {new[-1]['role']!r}, so there is nothing to reply "
                "to. To begin the reply yourself, give `answer_prefix`."
            )
        is_blank = bool(said) and said[-1] == _said("user", "")  # what an empty context is
        return [*said[: -1 if is_blank else None], *new]
    segments = builder.segments(question, "The question")
    is_text = all(isinstance(x, str) for x in segments)
    if is_text and not any(segments) and said and role_of(said[-1]) == Role.TOOL:
        return list(said)
    return _continued(said, "".join(segments) if is_text else segments)


def expected_after(reply: Message) -> Message:
    """A stand-in for the next message, on whose role the template's text for a reply may depend."""
    if not reply.get("tool_calls"):
        return _said("user", ".")
    call = reply["tool_calls"][-1]
    known = {"tool_call_id": call["id"]} if "id" in call else {}
    return _said("tool", ".") | {"name": function_of(call)["name"]} | known


def _continued(said: Sequence[Message], content: str | list[Any]) -> list[Message]:
    """With more of the user's words, in a new message unless the last one is the user's."""
    if not said or said[-1]["role"] != "user":
        return [*said, _said("user", content)]
    earlier = said[-1]["content"]
    if not (isinstance(earlier, str) and isinstance(content, str)):
        earlier, content = _as_list(earlier), _as_list(content)
    return [*said[:-1], said[-1] | {"content": earlier + content}]


def _as_list(content: Any) -> list[Any]:
    return list(content) if isinstance(content, list | tuple) else [content]


def _messages_in(builder: PromptBuilder, prompt: Prompt) -> list[Message]:
    """Tokens that have no role, as in an older file, go by their spans. A tool counts as a user."""
    tokens, said = prompt.tokens, list[Message]()
    is_reply = (tokens.roles == Role.ASSISTANT) | (tokens.spans == Span.ANSWER)
    is_system = (tokens.roles == Role.SYSTEM).cumprod(0).bool()
    speakers = torch.where(is_reply, Role.ASSISTANT, torch.where(is_system, Role.SYSTEM, Role.USER))
    is_text = torch.isin(tokens.spans, tokens.spans.new_tensor(_SPOKEN))
    spoken = zip(speakers[is_text].tolist(), tokens.ids[is_text].tolist(), strict=True)
    for speaker, own in groupby(spoken, itemgetter(0)):
        if speaker == Role.ASSISTANT and not (said and said[-1]["role"] == "user"):
            said.append(_said("user", ""))
        text = builder.encoder.decode([token for _, token in own])
        said.append(_said(Role(speaker).name.lower(), text))
    return said


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}
