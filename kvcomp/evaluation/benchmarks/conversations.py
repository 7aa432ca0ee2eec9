"""Chat messages and tools as data files hold them."""

import json
from collections.abc import Mapping
from typing import Any

from kvcomp.evaluation.benchmarks.data_row import brief
from kvcomp.evaluation.benchmarks.field_values import Unreadable, as_text, label, written_list
from kvcomp.prompt.messages import Message, checked_messages, tool_schemas

# What chat templates read. Data sets add others, such as a time or the mark of the evidence.
_MESSAGE_FIELDS = (
    *("role", "content", "name", "tool_calls", "tool_call_id"),
    *("reasoning_content", "reasoning", "thinking", "tool_plan"),
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"} | {
    "function_call": "assistant",
    **{role: role for role in ("system", "user", "assistant", "tool")},
}


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, Mapping) and ("role" in item or {"from", "value"} <= item.keys())
        for item in _joined_sessions(value)
    )


def as_messages(value: list[Any], may_be_from_arrow: bool) -> list[Message]:
    """From `role` and `content`, or ShareGPT's `from` and `value`; in one list or in sessions."""
    try:
        given = [_from_sharegpt(item) for item in _joined_sessions(value)]
        checked = checked_messages(given, "The conversation", may_be_from_arrow)
        messages = [
            {name: message[name] for name in _MESSAGE_FIELDS if name in message}
            | {"role": _role(message), "content": _content(message, number)}
            for number, message in enumerate(checked)
        ]
        _check_json(messages)
    except (ValueError, TypeError) as error:
        raise ValueError(f"is not a list of chat messages. {error}") from None
    return messages


def as_tools(value: Any) -> list[dict[str, Any]]:
    """A list of JSON schemas. Many data sets store the list, or each schema, as JSON text."""
    if isinstance(value, Unreadable):
        raise ValueError(value.cause)
    try:
        tools = tool_schemas(written_list(value) if isinstance(value, str) else value)
    except TypeError:
        raise ValueError(
            f"must be a list of JSON schemas; got {brief(value)}. "
            "To ignore the column, set benchmark.columns.tools=false"
        ) from None
    _check_json(tools)
    return tools


def _joined_sessions(value: list[Any]) -> list[Any]:
    return [item for part in value for item in (part if isinstance(part, list) else [part])]


def _from_sharegpt(item: Any) -> Any:
    if not isinstance(item, Mapping) or item.get("role") is not None or item.get("from") is None:
        return item
    if item["from"] not in list(_SHAREGPT_ROLES):
        raise ValueError(f"'from' is {brief(item['from'])}, not {', '.join(_SHAREGPT_ROLES)}.")
    said = {"content": item.get("value")}
    if item["from"] == "function_call":
        said = {"content": "", "tool_calls": item.get("value")}
    return {**item, "role": _SHAREGPT_ROLES[item["from"]], **said}


def _role(message: Message) -> str:
    """Templates know "user", and not "User"."""
    role = label(message["role"].strip())
    return role if role in _SHAREGPT_ROLES.values() else str(message["role"])


def _content(message: Message, number: int) -> Any:
    """Text. What a tool has returned as data stays so, for the template to print."""
    content = message["content"]
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    if content is None or isinstance(content, str):
        return content
    if not isinstance(content, list | Mapping):
        return as_text(content)
    if _role(message) in ("system", "user", "assistant"):
        raise ValueError(f"Message {number} must hold only text; got {brief(content)}.")
    return content


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


def _check_json(value: Any) -> None:
    """Results are keyed by a sample's JSON, and a tokenizer takes only valid text."""
    json.dumps(value, ensure_ascii=False).encode()
