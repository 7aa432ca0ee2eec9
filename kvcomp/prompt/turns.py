"""A conversation, cut into the parts that are compressed one after another.

The *opening* is all before the first reply, through the words of the user. It is compressed as any
context is. Each later part is one finished turn, through the end of its reply. What follows the
last part is the question. All of them are cut from the chat template's text for the whole list of
messages, so they depend on that list alone, and not on how it came about.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import torch

from kvcomp.errors import UnsupportedError
from kvcomp.model.tokens import Role, Span, Tokens
from kvcomp.prompt.builder import Prompt, PromptBuilder
from kvcomp.prompt.chat import RenderedChat
from kvcomp.prompt.encoder import shared_start
from kvcomp.prompt.messages import Message, Transcript, checked_messages
from kvcomp.prompt.questions import Question, check_question
from kvcomp.prompt.roles import Landmark, role_of

_NO_ROLES = (
    "{name}: kvcomp cannot tell where its messages lie, as the chat template changes their text. "
    "Set another `chat_template` on the tokenizer."
)


class Turns:
    """Making one only renders the messages. A part is tokenised when it is asked for."""

    def __init__(
        self,
        builder: PromptBuilder,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        name: str,
        question_starts: tuple[int, int] | None = None,
    ) -> None:
        """The opening ends early at `question_starts`: a message, and a character of its text."""
        self._builder, self._tools, self._name = builder, tools, name
        self._messages = checked_messages(messages, name, may_be_from_arrow=False)
        self._question_starts = question_starts
        is_asked = role_of(self._messages[-1]) != Role.ASSISTANT
        self._chat = chat = builder.rendered(self._messages, tools, name, is_asked)
        if chat.images:
            raise UnsupportedError(f"{name} holds an image. Put images in the context.")
        if chat.landmarks is None:
            raise UnsupportedError(_NO_ROLES.format(name=name))
        self.text = chat.text
        # Where each finished turn ends in the text, with the number of messages up to there.
        self.turn_ends = {
            following.start: following.messages_before
            for passage, following in pairwise(chat.passages)
            if passage.role == Role.ASSISTANT
        }

    # For a caller that has nothing but the messages.

    @cached_property
    def keys(self) -> list[str]:
        """For each part, a digest of it and of all before it."""
        digest, keys = hashlib.sha256(), []
        for start, stop in pairwise(self._cuts):
            digest.update(json.dumps(self._chat.said_between(start, stop)).encode())
            keys.append(digest.hexdigest())
        return keys

    def part(self, number: int) -> Prompt:
        start, stop = self._cuts[number : number + 2]
        return self.turn(start, stop) if number else self.opening(stop)

    def question(self) -> Question:
        return self.question_from(self._cuts[-1])

    @property
    def lasting(self) -> int:
        """How many parts stay as they are when a user's message follows."""
        return sum(cut <= self.lasting_length for cut in self._cuts[1:])

    @cached_property
    def _cuts(self) -> list[int]:
        roles = list(map(role_of, self._messages))
        first = self._messages[: [*roles, Role.ASSISTANT].index(Role.ASSISTANT)]
        if not first:
            return [0, *self.turn_ends]
        if self._question_starts is not None:
            number, length = self._question_starts
            cut = first[number] | {"content": first[number]["content"][:length]}
            first = [*first[:number], cut]
        is_whole = first == self._messages
        chat = self._chat if is_whole else self._builder.rendered(first, self._tools, self._name)
        read, _ = chat.split()
        end = len(read) if self.text.startswith(read) else self._moved(chat, read)[0]
        header = self._chat.passages[-1].start  # a user's may begin as the assistant's does
        return [0, min(end, header), *self.turn_ends]

    # For a caller that has read some of the text already.

    def opening(self, stop: int) -> Prompt:
        tokens = self._builder.encode(self._chat.pieces(0, stop), at_start=True)
        return self._builder.as_context(Prompt(tokens))

    def turn(self, start: int, stop: int) -> Prompt:
        return Prompt(_as_a_turn(self._builder.encode(self._chat.pieces(start, stop), False)))

    def question_from(self, start: int, answer_prefix: str = "") -> Question:
        answer = self._builder.answer_start(self._header, answer_prefix)
        pieces = [*self._chat.pieces(start, len(self.text)), *answer]
        lead = self._builder.encode(pieces, at_start=False)
        check_question(lead, "The question")
        is_asked = (lead.spans == Span.TEXT) & (lead.roles != Role.SYSTEM)
        return Question(replace(lead, spans=lead.spans.masked_fill(is_asked, Span.QUESTION)))

    def header_and_prefix(self, start: int, answer_prefix: str) -> tuple[list[int], list[int]]:
        """The ids before a reply, and those of its prefix. Together, they may share a token."""
        *closing, prefix = self._builder.answer_start(self._header, answer_prefix)
        header = self._builder.encode([*self._chat.pieces(start, len(self.text)), *closing], False)
        return header.after_users_text(), self._builder.encode([prefix], False).ids.tolist()

    @property
    def _header(self) -> str:
        return self.text[self._chat.passages[-1].start :]

    @cached_property
    def lasting_length(self) -> int:
        """Of the text that a user's next message leaves alone. Qwen3 then drops old reasoning."""
        if role_of(self._messages[-1]) == Role.USER and self.turn_ends:
            return max(self.turn_ends)  # one follows them already
        later = self._chat.text_after_another_turn()
        stays = (cut for cut in reversed(self.turn_ends) if later.startswith(self.text[:cut]))
        return next(stays, None) or len(shared_start(self.text, later))

    def place_of(self, earlier: Transcript) -> tuple[int, bool]:
        """Where an earlier text ended, now that the template has rewritten some of it.

        Also whether that very place is still there. If not, this is the message's end before it.
        """
        messages = checked_messages(earlier.messages, self._name, may_be_from_arrow=False)
        if not messages:
            messages = [{"role": "user", "content": ""}]
        ends = {count: place for place, count in self.turn_ends.items()}
        if messages[-1].get("tool_calls") and len(messages) in ends:  # it was read to its end
            return ends[len(messages)], True
        chat = self._builder.rendered(messages, self._tools, self._name)
        place, is_exact = self._moved(chat, earlier.read)
        roles = zip(map(role_of, messages), map(role_of, self._messages), strict=False)
        return place, is_exact and all(then == now for then, now in roles)

    def _moved(self, earlier: RenderedChat, read: str) -> tuple[int, bool]:
        then, now = _by_order(earlier), _by_order(self._chat)
        # A user's message may have grown since, so only its start is the same.
        known = [x for x in then if x in now and not (then[x].is_end and then[x].role == Role.USER)]
        if not known:
            raise UnsupportedError(_NO_ROLES.format(name=self._name))
        nearest = max((x for x in known if then[x].place <= len(read)), default=known[0])
        old, new = then[nearest].place, now[nearest].place
        if then[nearest].role == now[nearest].role and self.text.startswith(read[old:], new):
            return new + len(read) - old, True
        reached = new + len(shared_start(read[old:], self.text[new:]))
        return max(x.start for x in self._chat.passages if x.start <= reached), False


def _by_order(chat: RenderedChat) -> dict[tuple[int, bool], Landmark]:
    """Counted without the system's messages, as one may be added in place of the default."""
    others = [x for x in chat.landmarks or () if x.role != Role.SYSTEM]
    by_message = enumerate(groupby(others, lambda x: x.message))
    return {(number, x.is_end): x for number, (_, own) in by_message for x in own}


def cut_into_turns(builder: PromptBuilder, prompt: Prompt) -> list[Prompt]:
    """The parts of a context of messages. Questions follow the last as they would the whole.

    Messages after the last reply are one more part.
    """
    tokens, said = prompt.tokens, prompt.transcript
    if said is None:
        raise UnsupportedError("Turn by turn, the messages can hold nothing but text.")
    turns = Turns(builder, said.messages, said.tools, "The context")
    if not turns.turn_ends:
        return [prompt]
    ends = (tokens.turns.diff().nonzero().flatten() + 1).tolist()
    cuts = sorted({0, len(turns.part(0).tokens), *ends, len(tokens)})
    opening, *later = (tokens.cut(*x) for x in pairwise(cuts))
    return [replace(prompt, tokens=x, transcript=None) for x in (opening, *map(_as_a_turn, later))]


def _as_a_turn(tokens: Tokens) -> Tokens:
    """What was said after the opening was a question or an answer in its time."""
    later = torch.where(tokens.roles == Role.ASSISTANT, Span.ANSWER, Span.QUESTION)
    is_later = (tokens.spans == Span.TEXT) & (tokens.roles != Role.SYSTEM)
    return replace(tokens, spans=torch.where(is_later, later.to(tokens.spans), tokens.spans))
