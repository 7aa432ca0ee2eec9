"""Chat messages in the model's template, split into a context and the frame of its questions.

A template may trim, quote, move or drop what a message says, so the real messages are rendered.
Only two things are hidden from it, behind markers: embeddings, and special tokens that a user's
text spells. So every special token in the rendered text is the template's own.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

from jinja2 import TemplateError
from torch import Tensor

from kvcomp.errors import UnsupportedError
from kvcomp.model.chat import MARKER, MARKERS, REASONING_FIELDS, ChatTemplate
from kvcomp.model.tokens import Role, Span, Tokens
from kvcomp.prompt import images
from kvcomp.prompt.encoder import Text, TextEncoder, shared_start
from kvcomp.prompt.messages import Message, marked_call, with_printable_calls
from kvcomp.prompt.roles import MessageEnds, Passage, landmarks_in, passages_of, role_of

_QUESTION = MARKER.format(0)
_USUAL_OPENINGS = (" A", "\nA", "\n\nA")  # of a question
_SEAM_CHARACTERS = 200  # how far back a question is taken to change the context's tokens, at most


@dataclass(frozen=True)
class QuestionFrame:
    """The template's text around a question that follows chat messages.

    It is worked out once, with the context, as it may depend on any of the messages.
    """

    before: str | None  # None if the template would rewrite the context, were a question to follow
    after: str  # up to where the answer starts
    unasked: str  # all that follows the context where there is no question
    trims_start: bool  # whether the template drops the white space that a question starts with
    trims_end: bool

    def around(self, segments: list[Any], name: str) -> tuple[str, list[Any], str]:
        """What precedes the question, the question as the template would show it, and the rest."""
        segments = trimmed(segments, self.trims_start, self.trims_end)
        if all(isinstance(segment, str) and not segment for segment in segments):
            return self.unasked, [], ""
        if self.before is None:
            raise UnsupportedError(
                f"{name} cannot follow the tool's result: the chat template would refuse it, or "
                "rewrite earlier messages. Leave it empty, or end the context with a user message."
            )
        return self.before, segments, self.after

    def opening_a_turn(self, before: str) -> "QuestionFrame":
        """For a question that is a whole message, after an answer in a conversation."""
        return replace(self, before=before, unasked=before + self.after, trims_start=self.trims_end)


def trimmed(segments: list[Any], start: bool, end: bool) -> list[Any]:
    segments = list(segments)
    if start and segments and isinstance(segments[0], str):
        segments[0] = segments[0].lstrip()
    if end and segments and isinstance(segments[-1], str):
        segments[-1] = segments[-1].rstrip()
    return segments


class ToolData(list[Any]):
    """A list that a tool has returned. The template prints it, as it is no list of segments."""


class RenderedChat:
    def __init__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        template: ChatTemplate,
        encoder: TextEncoder,
        ends: MessageEnds,
        escape: bool,
        name: str,
        is_asked: bool = False,
    ) -> None:
        """A message's content is text, a list of segments, or what a tool has returned.

        If the last is the system's, a user's is taken to follow, unless a reply `is_asked` for now.
        """
        messages = with_printable_calls(template, messages, tools, name)
        self._template, self._encoder, self._ends, self._name = template, encoder, ends, name
        self._hidden: list[str | Tensor] = [""]  # by marker. The first stands for the question
        self._special = encoder.special_pattern
        self._to_hide = re.compile(MARKERS.pattern + f"|{self._special.pattern}" * escape)
        self.images: list[tuple[Any, Role]] = []
        # The tools come first, so that later messages leave the earlier markers' numbers alone.
        self._tools = self._with_text_hidden(list(tools))
        self._messages = [self._prepared(message) for message in messages]
        self._awaits_answer = is_asked or role_of(messages[-1]) in (Role.USER, Role.TOOL)
        self._shown = [*self._messages, *[_user("")] * (not self._awaits_answer)]
        self._template_texts = self._find_template_texts()
        self.text = self._render(self._shown, self._tools)  # through the assistant's header
        how = self._render, len(self._hidden)
        self.landmarks = landmarks_in(self.text, self._shown, self._tools, *how)
        self._check_nothing_is_left_out()

    def _check_nothing_is_left_out(self) -> None:
        """Of the tools and of their data. What has a landmark is there."""
        found, shown = {x.message for x in self.landmarks or ()}, self._shown
        if self._tools and len(shown) not in found and self._render(shown, None) == self.text:
            raise ValueError("The chat template has no place for tools, and would leave them out.")
        for number, message in enumerate(shown):
            if number in found or _has_parts(message) or message["content"] is None:
                continue
            without = [*shown[:number], message | {"content": [""]}, *shown[number + 1 :]]
            if self._render(without, self._tools) == self.text:
                raise ValueError(
                    f"{self._name}: the chat template leaves out message {number}, as its content "
                    "is not text. Give it as json.dumps(content)."
                )
            self.landmarks = None  # it is printed, but there is no telling where

    @cached_property
    def passages(self) -> list[Passage]:
        if self.landmarks is None:
            return [Passage(0, Role.UNKNOWN, 0)]
        return passages_of(self.text, self.landmarks, self._ends)

    def pieces(self, start: int, stop: int) -> list[Text | Tokens]:
        """A range of the text, with what each piece belongs to, and the embeddings in it."""
        pieces: list[Text | Tokens] = []
        for first, last, role in self._roles_between(start, stop):
            for text, span in self._labelled(first, last):
                pieces += [
                    Text(x, span, role) if isinstance(x, str) else Tokens.of_embeddings(x, role)
                    for x in self._revealed(text)
                ]
        return pieces

    def said_between(self, start: int, stop: int) -> list[tuple[Role, list[str | Tensor]]]:
        """All that decides the tokens of a range."""
        ranges = self._roles_between(start, stop)
        return [(role, self._revealed(self.text[first:last])) for first, last, role in ranges]

    def text_after_another_turn(self) -> str:
        reply = {"role": "assistant", "content": ["."]}
        return self._render([*self._shown, reply, _user(".")], self._tools)

    def _revealed(self, text: str) -> list[str | Tensor]:
        return [self._hidden[int(x)] if i % 2 else x for i, x in enumerate(MARKERS.split(text))]

    def _roles_between(self, start: int, stop: int) -> list[tuple[int, int, Role]]:
        first = bisect_right(self.passages, start, key=lambda x: x.start) - 1
        own = self.passages[first : bisect_left(self.passages, stop, key=lambda x: x.start)]
        cuts = [start, *(x.start for x in own[1:]), stop]
        return [(cuts[i], cuts[i + 1], x.role) for i, x in enumerate(own)]

    # What the template is given.

    def _prepared(self, message: Message) -> Message:
        content = message["content"]
        rest = self._with_text_hidden({k: x for k, x in message.items() if k != "content"})
        if isinstance(content, ToolData):
            return rest | {"content": ToolData(self._with_text_hidden(content))}
        if not isinstance(content, list):
            content = self._with_text_hidden(content)
            return rest | {"content": [content] if isinstance(content, str) else content}
        parts: list[str | None] = []  # None is an image
        for kind, run in groupby(content, lambda x: (isinstance(x, str), images.is_image(x))):
            segments = list(run)
            if kind[0]:
                parts.append(self._with_text_hidden("".join(segments)))
            elif kind[1]:
                self.images += [(x, role_of(message)) for x in segments]
                parts += [None] * len(segments)
            else:
                parts += map(self._hide, segments)
        return rest | {"content": parts}

    def _with_text_hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._to_hide.sub(lambda found: self._hide(found[0]), value)
        if isinstance(value, Mapping):
            return {self._with_text_hidden(k): self._with_text_hidden(x) for k, x in value.items()}
        if isinstance(value, list | tuple):
            return [self._with_text_hidden(item) for item in value]
        return value

    def _hide(self, value: str | Tensor) -> str:
        self._hidden.append(value)
        return MARKER.format(len(self._hidden) - 1)

    def _render(self, messages: Sequence[Message], tools: Any, opens_answer: bool = True) -> str:
        shown = [
            x | {"content": self._template.content(_joined(x["content"]))} if _has_parts(x) else x
            for x in messages
        ]
        try:
            return self._template.render(shown, tools, opens_answer)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"{self._name}: the chat template refuses it. {error}") from None

    def text_before_question(self) -> str:
        return self._asking(_QUESTION).partition(_QUESTION)[0]

    def _asking(self, question: str) -> str:
        """A question goes on from a user's message, and opens a turn after any other."""
        *earlier, last = self._messages
        if last["role"] == "user" and _has_parts(last):
            asking = [*earlier, last | {"content": [*last["content"], question]}]
        else:
            asking = [*self._messages, _user(question)]
        return self._render(asking, self._tools)

    # Where the context ends.

    def split(self) -> tuple[str, QuestionFrame]:
        """The text of the context, and what stands around a question on it."""
        last_role, unasked = self._messages[-1]["role"], self.text
        try:
            before, *rest = self._asking(_QUESTION).split(_QUESTION)
        except ValueError:
            if last_role == "user" or not self._awaits_answer:
                raise
            before, rest = "", [self._template.before_reply()]
        if len(rest) != 1 or MARKERS.search(rest[0]):
            raise UnsupportedError(
                "The chat template drops, repeats or moves the last message, so a question cannot "
                "follow the context. Set another `chat_template` on the tokenizer."
            )

        shared = shared_start(before, unasked)
        if self._awaits_answer and last_role != "user":
            said = shared_start(unasked, self._render(self._messages, self._tools, False))
            if len(shared) < len(said):
                end = self._stable_length(said, [unasked])
                return said[:end], QuestionFrame(
                    None, rest[0], unasked[end:], *self._template.trimming
                )
        if self._messages[-1].get("tool_calls") and len(self.passages) > 2:
            shared = shared[: self.passages[-2].start]  # a result may follow, under its own header
        endings = [unasked, *(before + opening for opening in _USUAL_OPENINGS)]
        end = self._stable_length(shared, endings)
        if MARKERS.search(before[end:] + unasked[end:]):
            raise UnsupportedError("The chat template writes the context anew for each question.")
        trims_start, trims_end = self._template.trimming
        opens_message = last_role != "user" or not _has_text(self._messages[-1])
        trims = trims_start and opens_message, trims_end
        return shared[:end], QuestionFrame(before[end:], rest[0], unasked[end:], *trims)

    def _stable_length(self, text: str, wholes: Sequence[str]) -> int:
        """The characters of `text` whose tokens are the same in all `wholes`, which begin with it.

        Many tokenizers join a full stop and a line break, say, so that stop goes with the question.
        """
        least = max((found.end() for found in MARKERS.finditer(text)), default=0)
        end = len(text.rstrip(" "))
        start = max(least, end - _SEAM_CHARACTERS)
        own = self._encoder.offsets(text[start:end])
        others = [self._encoder.offsets(whole[start : end + _SEAM_CHARACTERS]) for whole in wholes]
        for place, token in enumerate(own):
            if any(tokens[place : place + 1] != [token] for tokens in others):
                return start + token[1]
        return max(start, end)

    # Which text is the template's.

    def _find_template_texts(self) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
        """What the template writes before and after each special token, around any messages."""
        has_own_text = [_has_text(x) and not x.get("tool_calls") for x in self._messages]
        skeleton = self._render([_blanked(x, i) for i, x in enumerate(self._shown)], None)
        shown = set(map(int, MARKERS.findall(skeleton)))
        for number, message in enumerate(self._messages):
            if has_own_text[number] and number not in shown:
                raise ValueError(
                    f"{self._name}: the chat template leaves out message {number}, whose role is "
                    f"{message['role']!r}."
                )
        preceding: dict[str, set[str]] = {}
        following: dict[str, set[str]] = {}
        for text in MARKERS.split(skeleton)[::2]:
            parts = self._special.split(text)
            for place in range(1, len(parts), 2):
                preceding.setdefault(parts[place], set()).add(parts[place - 1])
                following.setdefault(parts[place], set()).add(parts[place + 1])
        return preceding, following

    @cached_property
    def _chunks(self) -> tuple[list[str], list[int]]:
        """The special tokens at odd places, with the texts between them, and where each starts."""
        parts = self._special.split(self.text)
        return parts, [0, *accumulate(map(len, parts))]

    def _labelled(self, start: int, stop: int) -> Iterator[tuple[str, Span]]:
        """Special tokens, with the template's known texts beside them, and the rest as text."""
        (preceding, following), (parts, starts) = self._template_texts, self._chunks
        for place in range(bisect_right(starts, start) - 1, bisect_left(starts, stop)):
            text, head, tail = parts[place], len(parts[place]), 0
            if place % 2 == 0:
                heads = following.get(parts[place - 1], set()) if place else set()
                tails = preceding.get(parts[place + 1], set()) if place + 1 < len(parts) else set()
                head = _longest(heads, text.startswith)
                tail = _longest(tails, text[head:].endswith)
            cuts = [starts[place] + x for x in (0, head, len(text) - tail, len(text))]
            for number, span in enumerate((Span.TEMPLATE, Span.TEXT, Span.TEMPLATE)):
                yield self.text[max(start, cuts[number]) : min(stop, cuts[number + 1])], span


def _blanked(message: Message, number: int) -> Message:
    """With a marker in place of all that it says."""
    mark = MARKER.format(number)
    blank: Message = {name: mark for name in REASONING_FIELDS if message.get(name)}
    if message["content"] is not None:
        blank["content"] = [mark]
    if calls := message.get("tool_calls"):
        blank["tool_calls"] = [marked_call(call, mark) for call in calls]
    return message | blank


def _user(text: str) -> Message:
    return {"role": "user", "content": [text]}


def _longest(texts: set[str], matches: Callable[[str], bool]) -> int:
    return max(map(len, filter(matches, texts)), default=0)


def _has_parts(message: Message) -> bool:
    """Whether its content is texts and images, and not a tool's data or nothing."""
    return type(message["content"]) is list


def _has_text(message: Message) -> bool:
    return _has_parts(message) and any(x and x.strip() for x in message["content"][-1:])


def _joined(parts: Sequence[str | None]) -> list[str | None]:
    joined: list[str | None] = []
    for is_image, run in groupby(parts, lambda part: part is None):
        own = list(run)
        joined += own if is_image else ["".join(filter(None, own))]
    return joined
