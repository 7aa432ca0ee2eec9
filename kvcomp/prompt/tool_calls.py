"""Tool calls as logs hold them, in the form that a chat template prints rightly.

OpenAI's logs hold a call's arguments as JSON text. Most templates want a dict, and would quote that
text once more. A few want the text. No template says which, so each form is tried on it.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import count, product
from typing import Any

from jinja2 import TemplateError

from kvcomp.model.chat_template import ChatTemplate
from kvcomp.prompt.messages import Message, from_json, function_of

_Change = Callable[[Mapping[str, Any]], Mapping[str, Any]]


def with_printable_calls(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Any], name: str
) -> Sequence[Message]:
    """The messages as they are, if the template prints their calls so."""
    if not any(message.get("tool_calls") for message in messages):
        return messages
    numbers = count()
    probe = _changed(messages, lambda call: _marked(call, _mark(next(numbers))))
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
        if all(_is_printed(call, mark, text) for call, mark in zip(calls, marks, strict=True)):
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


def _updated(call: Mapping[str, Any], **fields: Any) -> Mapping[str, Any]:
    function = {**function_of(call), **fields}
    return function if function_of(call) is call else {**call, "function": function}


def _mark(number: int) -> str:
    return f"probe{number}call"


def _marked(call: Mapping[str, Any], mark: str) -> Mapping[str, Any]:
    is_text = isinstance(function_of(call).get("arguments"), str)
    return _updated(call, name=mark, arguments=json.dumps({mark: 1}) if is_text else {mark: 1})


def _is_printed(call: Mapping[str, Any], mark: str, text: str) -> bool:
    arguments = function_of(call)["arguments"]
    return (arguments if isinstance(arguments, str) else mark) in text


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
    return _updated(call, arguments=from_json(function_of(call).get("arguments") or {}))


def _with_text(call: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = function_of(call).get("arguments", {})
    if isinstance(arguments, str):
        return call
    return _updated(call, arguments=json.dumps(arguments, ensure_ascii=False))
