"""Chat messages and tools as users and logs give them, checked and brought into one form.

Benchmarks read their files with this, so it imports neither torch nor transformers.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count, product
from typing import Any

from jinja2 import TemplateError

from kvcomp.model.chat import ChatTemplate

Message = dict[str, Any]
_Change = Callable[[Mapping[str, Any]], Mapping[str, Any]]
_PRINTED_WHOLE = {"arguments", "parameters"}  # a template prints every null in these


@dataclass(frozen=True, eq=False)
class Transcript:
    """The messages behind a prompt, from which a conversation can go on."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]
    read: str  # as much of the template's text for them as the prompt has
    now: datetime  # what a template that prints the date saw


def is_messages(context: Any) -> bool:
    """A list of items for the pipeline is a list of mappings too, but each has a `context`."""
    return isinstance(context, list | tuple) and any(
        isinstance(item, Mapping) and "role" in item and "context" not in item for item in context
    )


def checked_messages(
    messages: Sequence[Any], name: str, may_be_from_arrow: bool = True
) -> list[Message]:
    """Copies, without their fields of None. Within a call's arguments or a result, None stays."""
    checked = []
    for number, message in enumerate(messages):
        label = f"Message {number} of {name[0].lower()}{name[1:]}"
        if not isinstance(message, Mapping):
            raise TypeError(f"{label} must be a mapping; got {type(message).__name__}.")
        own = _filled(message)
        if not isinstance(own.get("role"), str):
            raise ValueError(f"{label} has no 'role', only {sorted(own)}.")
        calls = _calls(own, label)
        if "content" not in own and not calls:
            raise ValueError(f"{label} has no 'content', only {sorted(own)}.")
        own.pop("tool_calls", None)  # some templates ask only whether the field is there
        checked.append(own | {"content": message.get("content")} | calls)
    if any("function_call" in message for message in checked):  # OpenAI's older form
        checked = [x | {"role": "tool"} if x["role"] == "function" else x for x in checked]
    if may_be_from_arrow and _went_through_arrow(messages, checked):
        return [x | without_nulls({"tool_calls": x.get("tool_calls")}) for x in checked]
    return checked


def from_json(value: Any) -> Any:
    """What a text holds as JSON. Anything else is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a tool call that has its name and its arguments."""
    return call["function"] if isinstance(call.get("function"), Mapping) else call


def _filled(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value is not None}


def _calls(message: Message, label: str) -> dict[str, list[Any]]:
    """The field `tool_calls`, if the message makes any. Many logs store it as JSON text."""
    given = from_json(message.get("tool_calls")) or from_json(message.get("function_call")) or []
    if isinstance(given, Mapping):
        given = [given if "function" in given else {"type": "function", "function": given}]
    calls = list(map(from_json, given)) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(call, Mapping) for call in calls):
        raise TypeError(f"{label} must have its tool calls as a list of dicts; got {given!r:.60}.")
    calls = [
        call if function_of(call) is call else call | {"function": _filled(call["function"])}
        for call in map(_filled, calls)
    ]
    return {"tool_calls": calls} if calls else {}


def _went_through_arrow(given: Sequence[Mapping[str, Any]], checked: list[Message]) -> bool:
    """As one row of a data set has: then even a user's message has the fields of a call."""
    if len(set(map(frozenset, given))) > 1 or all(
        x.get("tool_calls", 0) is not None for x in given
    ):
        return False
    lists = [x["tool_calls"] for x in given if x["tool_calls"]]
    if not all(isinstance(x, list) and isinstance(x[0], Mapping) for x in lists):
        return False  # JSON text has only its author's nulls
    return len(set(map(frozenset, _arguments(checked)))) == 1


def has_padded_arguments(messages: Sequence[Mapping[str, Any]]) -> bool:
    """Of all messages of a log: whether each call may have the others' arguments, as nulls."""
    arguments = _arguments(messages)
    nulls = {name for x in arguments for name, value in x.items() if value is None}
    given = {name for x in arguments for name in _filled(x)}
    return len(set(map(frozenset, arguments))) == 1 and not (nulls and nulls.isdisjoint(given))


def _arguments(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    arguments = (function_of(call).get("arguments") for call in calls)
    return [x for x in arguments if isinstance(x, Mapping)]


def with_system_prompt(
    messages: Sequence[Message], system_prompt: str | None, name: str
) -> list[Message]:
    if system_prompt is None:
        return list(messages)
    if messages and messages[0]["role"] == "system":
        raise ValueError(f"{name} begins with a system message, and system_prompt gives another.")
    return [{"role": "system", "content": system_prompt}, *messages]


def tool_schemas(tools: Any) -> list[dict[str, Any]]:
    """As for `apply_chat_template`, a tool is a JSON schema, or a function with a docstring."""
    tools = from_json(tools)  # many logs store the list, or each schema, as JSON text
    if not isinstance(tools, list | tuple):
        raise TypeError(f"tools must be a list; got {type(tools).__name__}.")
    schemas = []
    for number, tool in enumerate(map(from_json, tools)):
        if callable(tool):
            from transformers.utils.chat_template_utils import get_json_schema

            tool = get_json_schema(tool)
        if not isinstance(tool, Mapping):
            raise TypeError(
                f"Tool {number} must be a JSON schema or a function; got {type(tool).__name__}."
            )
        schemas.append(dict(tool))
    return without_nulls(schemas) if _has_null_property(schemas) else schemas


def _has_null_property(value: Any) -> bool:
    """No schema is written so. Arrow makes it of the properties of other tools."""
    if not isinstance(value, Mapping):
        return isinstance(value, list) and any(map(_has_null_property, value))
    properties = value.get("properties")
    if isinstance(properties, Mapping) and any(x is None for x in properties.values()):
        return True
    return any(map(_has_null_property, value.values()))


# Parquet and `datasets` give each record the fields of all the others, as nulls, which must be told
# from those that a log's author wrote. JSON text, or `datasets.Json`, keeps what was written.


def without_nulls(value: Any) -> Any:
    """At every depth. A null in a list is always its author's."""
    if isinstance(value, Mapping):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def remove_added_nulls(values: Iterable[Any], kind: Any, path: tuple[str, ...] = ()) -> None:
    """In place, from all the values of one column, whose Arrow type is `kind`."""
    from pyarrow import types

    if types.is_list(kind) or types.is_large_list(kind):
        items = [item for value in values if isinstance(value, list) for item in value]
        remove_added_nulls(items, kind.value_type, path)
    elif types.is_struct(kind):
        records = [value for value in values if isinstance(value, dict)]
        # A field that never has a value exists only because some record was written with its null.
        is_printed = "content" in path and "text" not in kind.names  # a tool's result
        is_printed |= not _PRINTED_WHOLE.isdisjoint(path)
        written = [field.name for field in kind if is_printed and types.is_null(field.type)]
        for record in records:
            for name in [x for x, value in record.items() if value is None and x not in written]:
                if written:
                    raise ValueError(
                        f"has {'.'.join([*path, written[0]])} as a null in some records, and "
                        "Arrow has not kept in which. Give the data as JSONL, or store that "
                        "column as JSON text or as datasets.Json"
                    )
                del record[name]
        for field in kind:
            remove_added_nulls(
                (x.get(field.name) for x in records), field.type, (*path, field.name)
            )


# OpenAI's logs hold a call's arguments as JSON text. Most templates want a dict, and would quote
# that text once more. A few want the text. No template says which, so each form is tried on it.


def with_printable_calls(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Any], name: str
) -> Sequence[Message]:
    """The messages as they are, if the template prints their calls so."""
    if not any(message.get("tool_calls") for message in messages):
        return messages
    numbers = count()
    probe = _changed(messages, lambda call: marked_call(call, _mark(next(numbers))))
    probe = [x | {"content": _stand_in(template, x["content"])} for x in probe]
    marks, has_rendered = list(map(_mark, range(next(numbers)))), False
    shapes, forms = (_as_given, _nested), (_as_given, _with_dict, _with_text)
    # Some templates need a text beside a call, where a log has none.
    for silence, shape, form in product((None, ""), shapes, forms):
        tried = _changed(_changed(_with_silence(probe, silence), shape), form)
        try:
            text = template.render(tried, list(tools), False)
        except (TemplateError, TypeError):
            continue
        if silence is None and "None" in text and _spells_silence(template, tried, tools, text):
            continue
        calls = (call for message in tried for call in message.get("tool_calls", ()))
        if _are_printed(zip(calls, marks, strict=True), text):
            return _changed(_changed(_with_silence(messages, silence), shape), form)
        has_rendered = True
    if has_rendered:
        raise ValueError(
            f"{name}: the chat template would leave out tool calls. Use a template that has a "
            "place for them, or write them into the messages' text."
        )
    return messages  # whoever renders them gets the template's own error


def _stand_in(template: ChatTemplate, content: Any) -> Any:
    """Some templates print a message's calls only if it has no text."""
    parts = content if isinstance(content, list) else [content]
    is_empty = all(isinstance(part, str) and not part for part in parts)
    return None if content is None else template.content(["" if is_empty else "."])


def _spells_silence(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Any], text: str
) -> bool:
    """Whether a missing text shows in `text` as the word None, as under transformers 5.17."""
    try:
        with_empty_texts = template.render(_with_silence(messages, ""), list(tools), False)
    except (TemplateError, TypeError):
        return False
    return text.count("None") > with_empty_texts.count("None")


def _with_silence(messages: Sequence[Message], silence: str | None) -> list[Message]:
    return [x | {"content": silence} if x["content"] is None else x for x in messages]


def _changed(messages: Sequence[Message], change: _Change) -> list[Message]:
    return [
        x | {"tool_calls": list(map(change, x["tool_calls"]))} if x.get("tool_calls") else x
        for x in messages
    ]


def updated_call(call: Mapping[str, Any], **fields: Any) -> Mapping[str, Any]:
    function = {**function_of(call), **fields}
    return function if function_of(call) is call else {**call, "function": function}


def _mark(number: int) -> str:
    return f"probe{number}call"


def marked_call(call: Mapping[str, Any], mark: str) -> Mapping[str, Any]:
    is_text = isinstance(function_of(call).get("arguments"), str)
    return updated_call(call, name=mark, arguments=json.dumps({mark: 1}) if is_text else {mark: 1})


def _are_printed(calls: Iterable[tuple[Mapping[str, Any], str]], text: str) -> bool:
    """Each call comes with its mark. They are usually in order, so one pass finds them all."""
    place = 0
    for call, mark in calls:
        arguments = function_of(call)["arguments"]
        sought = arguments if isinstance(arguments, str) else mark
        if (found := text.find(sought, place)) < 0 and sought not in text:
            return False
        place = max(place, found)
    return True


def _as_given(call: Mapping[str, Any]) -> Mapping[str, Any]:
    return call


def _nested(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Some logs have a call's name and arguments at its top."""
    if function_of(call) is not call:
        return call
    outer = {key: call[key] for key in ("id", "type") if key in call}
    inner = {key: value for key, value in call.items() if key not in outer}
    return {"type": "function", **outer, "function": inner}


def _with_dict(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Text that is no JSON is what the logged model wrote, and stays."""
    return updated_call(call, arguments=from_json(function_of(call).get("arguments") or {}))


def _with_text(call: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = function_of(call).get("arguments", {})
    if isinstance(arguments, str):
        return call
    return updated_call(call, arguments=json.dumps(arguments, ensure_ascii=False))
