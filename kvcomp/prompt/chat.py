"""Chat messages in the model's template, split into a context and the frame of its questions.

A template may trim, quote, move or drop what a message says, so the real messages are rendered.
Only two things are hidden from it, behind markers: embeddings, and special tokens that a user's
text spells. So every special token in the rendered text is the template's own.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from torch import Tensor

from kvcomp.errors import UnsupportedError
from kvcomp.model.chat import MARKER, MARKERS, ChatTemplate
from kvcomp.model.tokens import Span
from kvcomp.prompt import images
from kvcomp.prompt.encoder import TextEncoder, shared_start
from kvcomp.prompt.messages import Message, with_printable_calls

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
        escape: bool,
        name: str,
    ) -> None:
        """A message's content is text, a list of segments, or what a tool has returned."""
        if not template.exists:
            cause = "the tokenizer has none" if template.wanted else "use_chat_template is off"
            raise ValueError(f"A system prompt, messages and tools need a chat template: {cause}.")
        messages = with_printable_calls(template, messages, tools, name)
        self._template, self._encoder, self._name = template, encoder, name
        self._hidden: list[str | Tensor] = [""]  # by marker. The first stands for the question
        spellings = sorted(encoder.special_texts, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._to_hide = re.compile(MARKERS.pattern + f"|{self._special.pattern}" * escape)
        self.images: list[Any] = []
        self._messages = [self._prepared(message) for message in messages]
        self._tools = self._with_text_hidden(list(tools))
        self._template_texts = self._find_template_texts()
        self._context, self.frame = self._split()

    def pieces(self) -> list[tuple[str, Span] | Tensor]:
        """The context: text with what it belongs to, and embeddings."""
        pieces: list[tuple[str, Span] | Tensor] = []
        for text, span in self._labelled():
            for index, part in enumerate(MARKERS.split(text)):
                found = self._hidden[int(part)] if index % 2 else part
                pieces.append((found, span) if isinstance(found, str) else found)
        return pieces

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
                self.images += segments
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

    def _asking(self, question: str) -> str:
        """A question goes on from a user's message, and opens a turn after any other."""
        *earlier, last = self._messages
        if last["role"] == "user" and _has_parts(last):
            asking = [*earlier, last | {"content": [*last["content"], question]}]
        else:
            asking = [*self._messages, {"role": "user", "content": [question]}]
        return self._render(asking, self._tools)

    # Where the context ends.

    def _split(self) -> tuple[str, QuestionFrame]:
        last_role = self._messages[-1]["role"]
        awaits_answer = last_role not in ("system", "developer", "assistant")
        unasked = self._render(self._messages, self._tools) if awaits_answer else self._asking("")
        if self._tools and self._asking_without_tools() == unasked:
            raise ValueError("The chat template has no place for tools, and would leave them out.")
        try:
            before, *rest = self._asking(_QUESTION).split(_QUESTION)
        except ValueError:
            if last_role == "user" or not awaits_answer:
                raise
            before, rest = "", [self._template.before_reply()]
        if len(rest) != 1 or MARKERS.search(rest[0]):
            raise UnsupportedError(
                "The chat template drops, repeats or moves the last message, so a question cannot "
                "follow the context. Set another `chat_template` on the tokenizer."
            )

        shared = shared_start(before, unasked)
        if awaits_answer and last_role != "user":
            said = shared_start(unasked, self._render(self._messages, self._tools, False))
            if len(shared) < len(said):
                end = self._stable_length(said, [unasked])
                return said[:end], QuestionFrame(
                    None, rest[0], unasked[end:], *self._template.trimming
                )
        endings = [unasked, *(before + opening for opening in _USUAL_OPENINGS)]
        end = self._stable_length(shared, endings)
        if MARKERS.search(before[end:] + unasked[end:]):
            raise UnsupportedError("The chat template writes the context anew for each question.")
        trims_start, trims_end = self._template.trimming
        opens_message = last_role != "user" or not _has_text(self._messages[-1])
        trims = trims_start and opens_message, trims_end
        return shared[:end], QuestionFrame(before[end:], rest[0], unasked[end:], *trims)

    def _asking_without_tools(self) -> str:
        messages = self._messages
        if messages[-1]["role"] in ("system", "developer", "assistant"):
            messages = [*messages, {"role": "user", "content": [""]}]
        return self._render(messages, None)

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
        messages = [
            x | {"content": [MARKER.format(number)]} if _has_parts(x) else x
            for number, x in enumerate(self._messages)
        ]
        if messages[-1]["role"] in ("system", "developer", "assistant"):
            messages.append({"role": "user", "content": [MARKER.format(len(messages))]})
        skeleton = self._render(messages, None)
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

    def _labelled(self) -> list[tuple[str, Span]]:
        """Special tokens, with the template's known texts beside them, and the rest as text."""
        preceding, following = self._template_texts
        parts, labelled = self._special.split(self._context), []
        for place, text in enumerate(parts):
            if place % 2:
                labelled.append((text, Span.TEMPLATE))
                continue
            is_last = place == len(parts) - 1
            heads = following.get(parts[place - 1], set()) if place else set()
            if is_last and any(head.startswith(text) for head in heads):
                heads = {text}  # the context ends within the template's text
            start = _longest(heads, text.startswith)
            tails = set() if is_last else preceding.get(parts[place + 1], set())
            stop = len(text) - _longest(tails, text[start:].endswith)
            labelled += [
                (text[:start], Span.TEMPLATE),
                (text[start:stop], Span.TEXT),
                (text[stop:], Span.TEMPLATE),
            ]
        return labelled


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
