"""Where each message lies in the text that a chat template has made of them all.

The messages are rendered once more, with a marker before and after each one's words. Between the
words of two messages, the first ends with the token that ends a turn.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from types import NoneType
from typing import Any, NamedTuple

from kvcomp.model.chat import MARKER
from kvcomp.model.tokens import Role
from kvcomp.prompt.encoder import TextEncoder
from kvcomp.prompt.messages import Message, function_of, updated_call

_ROLES = {
    "system": Role.SYSTEM,
    "developer": Role.SYSTEM,
    "user": Role.USER,
    "assistant": Role.ASSISTANT,
}
# In place of a tool's data stands a number, which no template quotes, in brackets of the same kind.
_DATA = 73_519 * 10**9
_PRINTED_DATA = r"""(?:[\[{]\s*)?["']?73519(?P<data>\d{9})(?:["']?: ?0\s*}|\s*\])?"""
_ANY_MARKER = re.compile(MARKER.format(r"(?P<text>\d+)") + "|" + _PRINTED_DATA)
# Qwen3's template tests whether a user's message begins and ends with these, so markers go inside.
_RESULT_TAGS = "<tool_response>", "</tool_response>"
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
    marked = [_marked(x, free_marker + 2 * number) for number, x in enumerate(messages)]
    around_tools = (MARKER.format(free_marker + 2 * len(messages) + end) for end in (0, 1))
    try:
        shown = render(marked, _with_names_marked(tools, *around_tools))
    except ValueError:
        return None
    roles, found = [*map(role_of, messages), Role.SYSTEM], dict[int, Landmark]()
    of_data = {2 * i for i, x in enumerate(messages) if type(x["content"]) not in (list, NoneType)}
    place, done, is_in_data = 0, 0, False
    for marker in (*_ANY_MARKER.finditer(shown), None):
        number = 0 if marker is None else int(marker["text"] or marker["data"]) - free_marker
        if number < 0 or (marker is not None and marker["data"] and number not in of_data):
            continue  # it is some of a user's text, or hides it
        # Markers may keep a template from trimming, so white space beside them is not compared.
        between = shown[done : marker and marker.start()]
        words, space = between.strip(), between[len(between.rstrip()) :]
        start = text.find(words, place) if is_in_data else _after_space(text, place)
        if words and (start < 0 or not text.startswith(words, start)):
            return None
        place = start + len(words) if words else place
        if marker is not None:
            (message, is_end), is_in_data = divmod(number, 2), bool(marker["data"])
            place += len(space) if not is_end and text.startswith(space, place) else 0
            found.setdefault(number, Landmark(place, message, bool(is_end), roles[message]))
            done = marker.end()
    return None if text[place:].strip() else list(found.values())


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


def _marked(message: Message, marker: int) -> Message:
    """Its content is a list of texts and images, or a tool's data, or None."""
    start, end = MARKER.format(marker), MARKER.format(marker + 1)
    content, calls = message["content"], message.get("tool_calls")
    if calls:
        message = message | {"tool_calls": _with_names_marked(calls, "", end)}
    if type(content) is not list:
        return message if content is None else message | {"content": _stand_in(content, marker)}
    parts = list(content)
    if worded := [place for place, part in enumerate(parts) if part and part.strip()]:
        first, last = worded[0], worded[-1]
        space = len(parts[first]) - len(parts[first].removeprefix(_RESULT_TAGS[0]).lstrip())
        parts[first] = parts[first][:space] + start + parts[first][space:]
        words = len(parts[last].removesuffix(_RESULT_TAGS[1]).rstrip())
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


def _stand_in(data: Any, marker: int) -> Any:
    if isinstance(data, Mapping):
        return {str(_DATA + marker): 0}
    return type(data)([_DATA + marker]) if isinstance(data, list) else _DATA + marker
