"""Chat messages and tools as a user gives them, checked and brought into one form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kvcomp.prompt.arrow_nulls import without_nulls

Message = dict[str, Any]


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
