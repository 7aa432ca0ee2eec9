"""Reading a reply's reasoning and tool calls, with transformers' own parser."""

import logging
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from kvcomp.errors import UnsupportedError
from kvcomp.model.chat import REASONING_FIELDS, ChatTemplate

log = logging.getLogger(__name__)

PARSING_ERRORS = (ValueError, TypeError, LookupError, RecursionError)
_UNREAD_CALLS = "unread_calls"


def response_template_of(tokenizer: Any, config: Any) -> Mapping[str, Any] | None:
    """The tokenizer's own, or the one that `transformers serve` has for such a model.

    Failing those, it is one that knows only the model's marks of reasoning, if it has any.
    """
    from transformers.cli.serving.utils import get_response_template

    # It takes a model in transformers 5.17, and later its config.
    either: Any = SimpleNamespace(config=config, model_type=config.model_type)
    return get_response_template(tokenizer, either) or ChatTemplate(tokenizer).reasoning_only


def check_reads_calls(response_template: Mapping[str, Any] | None) -> None:
    """Otherwise a model that calls its tools would look like one that never does."""
    if response_template is None or "tool_calls" not in response_template.get("fields", ()):
        raise UnsupportedError(
            "This model's tool calls cannot be read, as its tokenizer has no `response_template` "
            "that says how it writes them. Set one, as the manual's page on agents shows."
        )


def reply_message(
    tokenizer: Any,
    response_template: Mapping[str, Any] | None,
    ids: Sequence[int],
    lead: Sequence[int],
    tools: Sequence[Mapping[str, Any]] = (),
    stop_reason: str = "end_token",
) -> dict[str, Any]:
    """The assistant's message, in the form that a chat template takes.

    `lead` has the ids from the assistant's header on, as the template may have begun the reply.
    What cannot be parsed, such as a call that was cut off, stays text. The reasoning is then still
    given apart, as a stream has sent it by that time.
    """
    templates = [] if response_template is None else [response_template]
    for template in [*templates, *map(with_calls_as_text, templates)]:
        try:
            message = _parsed(tokenizer, template, ids, lead, tools)
            if message.get("tool_calls") and stop_reason != "end_token":
                _check_calls_are_closed(tokenizer, template, ids, lead)
            return message
        except PARSING_ERRORS as error:
            log.debug(f"A reply stays text, as it cannot be parsed. {error}")
    return {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}


def reasoning_in(message: Mapping[str, Any]) -> str | None:
    """Each model's templates have their own name for it."""
    return next(filter(None, map(message.get, REASONING_FIELDS)), None)


def with_calls_as_text(response_template: Mapping[str, Any]) -> Mapping[str, Any]:
    """A template under which whatever looks like a call is a part of the content."""
    fields = dict(response_template["fields"])
    calls = fields.pop("tool_calls", None)
    if calls and fields.get("content", {"open": ""}).keys() & {"open", "open_pattern"}:
        # Text outside all marks would be dropped. Named groups are allowed only with a transform.
        marks = {name: x for name, x in calls.items() if name.startswith(("open", "close"))}
        fields[_UNREAD_CALLS] = marks | {"transform": "{content}", "repeats": True}
    return {**response_template, "fields": fields}


def text_fields(response_template: Mapping[str, Any]) -> list[str]:
    """Those whose value is what the model wrote there, less the white space around it."""
    return [
        name
        for name, field in response_template["fields"].items()
        if field.get("content", "text") == "text"
        and not (field.get("transform") or field.get("content_args"))
    ]


def _parsed(
    tokenizer: Any,
    template: Mapping[str, Any],
    ids: Sequence[int],
    lead: Sequence[int],
    tools: Sequence[Mapping[str, Any]],
) -> dict[str, Any]:
    """All stretches of a text are kept. Otherwise the last would replace those before it."""
    fields, texts = template["fields"], text_fields(template)
    repeated = {name: {**fields[name], "repeats": True, "join": None} for name in texts}
    message = {"role": "assistant", "content": ""} | tokenizer.parse_response(
        list(ids) or "",
        {**template, "defaults": {}, "fields": {**fields, **repeated}},
        prefix=list(lead),
        tools=list(tools) or None,
    )
    if not all(map(_is_call, message.get("tool_calls", ()))):
        raise ValueError("A call has no name, or its arguments are no mapping.")
    for name in texts:
        said = [x for x in message.pop(name, ()) if x]
        if said or name == "content":
            message[name] = fields[name].get("join", "\n").join(said)
    if unread := message.pop(_UNREAD_CALLS, None):
        message["content"] = "\n".join(filter(None, [message["content"], *unread]))
    return message


def _check_calls_are_closed(
    tokenizer: Any, template: Mapping[str, Any], ids: Sequence[int], lead: Sequence[int]
) -> None:
    """The parser closes what is left open, and half of Qwen3.5's call is one with fewer arguments.

    So this asks where one more character would go.
    """
    parser = tokenizer.get_response_parser(template, prefix=tokenizer.decode(lead))
    events = parser.feed(tokenizer.decode(ids) + "\0")
    if events and (events[-1]["field"], events[-1]["type"]) == ("tool_calls", "region_chunk"):
        raise ValueError("The last call was cut off.")


def _is_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, Mapping) else None
    return (
        isinstance(function, Mapping)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("arguments", {}), Mapping)
    )
