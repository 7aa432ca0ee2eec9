"""The messages of a conversation: those behind its context, and what each question adds."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

from kvcomp.errors import UnsupportedError
from kvcomp.model.tokens import Role, Span
from kvcomp.prompt.builder import Prompt, PromptBuilder
from kvcomp.prompt.messages import Message, Transcript, checked_messages, function_of, is_messages
from kvcomp.prompt.roles import role_of

_SPEAKER = {Span.TEXT: "user", Span.QUESTION: "user", Span.ANSWER: "assistant"}


def transcript_of(builder: PromptBuilder, prompt: Prompt) -> Transcript:
    """Its own. Or else, as for plain text, one that is made from its tokens."""
    if prompt.transcript is not None:
        return prompt.transcript
    frame, said = prompt.frame, _messages_in(builder, prompt)
    pending = prompt.pending if frame is None else frame.before
    if pending is not None and (frame is None or frame.unasked.endswith(frame.after)):
        # The context ends either with the header of a user's message, or within the message.
        ways = [(_continued(said, pending), "")]
        if not said:
            ways.insert(0, ([], ""))
        elif said[-1]["role"] != "user" or prompt.tokens.spans[-1] == Span.TEMPLATE:
            reply = [_said("assistant", "…")] * (said[-1]["role"] == "user")  # its text is unknown
            ending = builder.encoder.tokenizer.decode(prompt.tokens.plain_ids()[-1:]).strip()
            ways.insert(0, ([*said, *reply], ending))
        for messages, ending in ways:
            chat = builder.rendered(messages or [_said("user", "")], (), "The context")
            read = (text := chat.text_before_question()).removesuffix(pending)
            if text.endswith(pending) and read.rstrip().endswith(ending):
                return Transcript(messages, (), read, builder.template.now or datetime.now())
    raise UnsupportedError(
        "A conversation cannot go on from this context, which ends with a tool's call or result "
        "and does not hold its messages. Give pipe.chat those messages, with nothing but text."
    )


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
    spans, ids = prompt.tokens.spans.tolist(), prompt.tokens.ids.tolist()
    spoken = ((_SPEAKER[x], token) for x, token in zip(spans, ids, strict=True) if x in _SPEAKER)
    said = [
        _said(role, builder.encoder.decode([token for _, token in own]))
        for role, own in groupby(spoken, itemgetter(0))
    ]
    return [_said("user", "")] * (bool(said) and said[0]["role"] != "user") + said


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}
