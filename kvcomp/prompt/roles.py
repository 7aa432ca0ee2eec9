"""Where each message lies in the text that a chat template has made of them all.

The messages are rendered once more, with a marker before and after each one's words. Between the
words of two messages, the first ends with the token that ends a turn.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from kvcomp.model.chat import MARKER, MARKERS
from kvcomp.model.tokens import Role
from kvcomp.prompt.encoder import TextEncoder
from kvcomp.prompt.messages import Message, function_of, updated_call

_ROLES = {
    "system": Role.SYSTEM,
    "developer": Role.SYSTEM,
    "user": Role.USER,
    "assistant": Role.ASSISTANT,
}
_SPACE = re.compile(r"\s*")


def role_of(message: Mapping[str, Any]) -> Role:
    return _ROLES.get(message["role"], Role.TOOL)


class Landmark(NamedTuple):
    """The start or the end of a message's words."""

    place: int  # a character of the text
    message: int  # the tools' schemas count as one more message, after the last
    is_end: bool
    role: Role


class Passage(NamedTuple):
    """The text from `start` up to that of the next passage is of one role."""

    start: int
    role: Role
    messages_before: int


class MessageEnds:
    """Finds where a message ends, in the template's text that follows its words."""

    def __init__(self, encoder: TextEncoder, end_tokens: Collection[int]) -> None:
        self._special, tokens = encoder.special_pattern, encoder.special_tokens
        self._ends = {tokens[x].content for x in end_tokens if x in tokens}
        self._swallow_space = {x.content for x in tokens.values() if x.rstrip}

    def length_in(self, gap: str, role: Role) -> int:
        """How much of the `gap` between two messages' words belongs to the first, of this role."""
        if not (specials := list(self._special.finditer(gap))):
            return len(gap) if role == Role.SYSTEM else gap.rfind("\n") + 1
        # A call's arguments come after its marker, and may hold special tokens of the template's.
        otherwise = specials[-1 if role == Role.ASSISTANT else 0]
        last = next((x for x in specials if x[0] in self._ends), otherwise)
        return _after_space(gap, last.end()) if last[0] in self._swallow_space else last.end()


def landmarks_in(
    text: str,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    render: Callable[[Sequence[Message], Any], str],
    free_marker: int,
) -> list[Landmark] | None:
    """In the order of the `text`. None if the template writes something else around markers."""

    def markers(number: int) -> tuple[str, str]:
        return MARKER.format(free_marker + 2 * number), MARKER.format(free_marker + 2 * number + 1)

    marked = [_marked(x, *markers(number)) for number, x in enumerate(messages)]
    try:
        shown = render(marked, _with_names_marked(tools, *markers(len(messages))))
    except ValueError:
        return None
    roles, found = [*map(role_of, messages), Role.SYSTEM], dict[int, Landmark]()
    place = done = 0
    for marker in MARKERS.finditer(shown):
        if (number := int(marker[1]) - free_marker) < 0:
            continue
        # Markers may keep a template from trimming, so white space beside them is not compared.
        between, done = shown[done : marker.start()].strip(), marker.end()
        start = _after_space(text, place) if between else place
        if not text.startswith(between, start):
            return None
        place, (message, is_end) = start + len(between), divmod(number, 2)
        gap = "" if is_end else _space_before(shown, marker.start())
        place += len(gap) if text.startswith(gap, place) else 0
        found.setdefault(number, Landmark(place, message, bool(is_end), roles[message]))
    return list(found.values()) if text[place:].strip() == shown[done:].strip() else None


def passages_of(text: str, landmarks: Sequence[Landmark], ends: MessageEnds) -> list[Passage]:
    """Of a text that ends with the assistant's header."""
    first = Landmark(0, -1, True, Role.SYSTEM)
    header = Landmark(len(text), -1, False, Role.ASSISTANT)
    passages, messages = [Passage(0, Role.SYSTEM, 0)], 0
    for last, following in pairwise([first, *landmarks, header]):
        if last.role != Role.SYSTEM:
            messages = last.message + 1
        if following.role == last.role:
            continue
        if len(passages) == 1 and following.role == Role.USER:
            start = following.place  # Llama 3.1 has the tools after the first user's header
        else:
            start = last.place + ends.length_in(text[last.place : following.place], last.role)
        passages.append(Passage(start, following.role, messages))
    return passages


def _after_space(text: str, place: int) -> int:
    found = _SPACE.match(text, place)
    return place if found is None else found.end()


def _space_before(text: str, place: int) -> str:
    start = place
    while start and text[start - 1].isspace():
        start -= 1
    return text[start:place]


def _marked(message: Message, start: str, end: str) -> Message:
    """Its content is a list of texts and images, or a tool's data, or None."""
    content, calls = message["content"], message.get("tool_calls")
    if calls:
        message = message | {"tool_calls": _with_names_marked(calls, "", end)}
    if type(content) is not list:
        return message | {"content": _with_data_marked(content, end)}
    parts = list(content)
    if worded := [place for place, part in enumerate(parts) if part and part.strip()]:
        first, last = worded[0], worded[-1]
        space = len(parts[first]) - len(parts[first].lstrip())
        parts[first] = parts[first][:space] + start + parts[first][space:]
        words = len(parts[last].rstrip())
        parts[last] = parts[last][:words] + ("" if calls else end) + parts[last][words:]
    elif not calls and role_of(message) != Role.SYSTEM:  # an empty one may stand for the default
        parts.append(start + end)
    return message | {"content": parts}


def _with_names_marked(records: Sequence[Any], start: str, end: str) -> list[Any]:
    """Of calls or of schemas: before the first name, and after the last."""
    marked = list(records)
    for place, before, after in ((0, start, ""), (-1, "", end)) if marked else ():
        if isinstance(name := function_of(marked[place]).get("name"), str):
            marked[place] = updated_call(marked[place], name=before + name + after)
    return marked


def _with_data_marked(data: Any, marker: str) -> Any:
    """After its first key or text. Data that has neither counts as part of the next message."""
    if isinstance(data, Mapping) and data:
        (key, value), *rest = data.items()
        return dict([(f"{key}{marker}" if isinstance(key, str) else key, value), *rest])
    if isinstance(data, list) and data:
        return type(data)([_with_data_marked(data[0], marker), *data[1:]])
    return data + marker if isinstance(data, str) else data
