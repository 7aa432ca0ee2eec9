"""Chat messages and tools as a user gives them, checked and brought into one form."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]


def is_messages(context: Any) -> bool:
    """A list of items for the pipeline is a list of mappings too, but each has a `context`."""
    return isinstance(context, list | tuple) and any(
        isinstance(item, Mapping) and "role" in item and "context" not in item for item in context
    )


def checked_messages(messages: Sequence[Any], name: str) -> list[Message]:
    """Copies, without the fields of None that `datasets` gives a message for its neighbours'."""
    checked = []
    for number, message in enumerate(messages):
        label = f"Message {number} of {name[0].lower()}{name[1:]}"
        if not isinstance(message, Mapping):
            raise TypeError(f"{label} must be a mapping; got {type(message).__name__}.")
        own = {key: value for key, value in message.items() if value is not None}
        if not isinstance(own.get("role"), str):
            raise ValueError(f"{label} has no 'role', only {sorted(own)}.")
        if "content" not in own and not own.get("tool_calls"):
            raise ValueError(f"{label} has no 'content', only {sorted(own)}.")
        checked.append(own | {"content": message.get("content")})
    return checked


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
    if not isinstance(tools, list | tuple):
        raise TypeError(f"tools must be a list; got {type(tools).__name__}.")
    schemas = []
    for number, tool in enumerate(tools):
        if callable(tool):
            from transformers.utils.chat_template_utils import get_json_schema

            tool = get_json_schema(tool)
        if not isinstance(tool, Mapping):
            raise TypeError(
                f"Tool {number} must be a JSON schema or a function; got {type(tool).__name__}."
            )
        schemas.append(dict(tool))
    return schemas
