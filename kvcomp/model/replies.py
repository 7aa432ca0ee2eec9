"""Reading a reply's reasoning and tool calls, with transformers' own parser."""

import logging
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from kvcomp.errors import UnsupportedError

log = logging.getLogger(__name__)


def response_template_of(tokenizer: Any, config: Any) -> Mapping[str, Any] | None:
    """The tokenizer's own, or the one that `transformers serve` has for such a model, if any."""
    from transformers.cli.serving.utils import get_response_template

    # It takes a model in transformers 5.17, and later its config.
    either: Any = SimpleNamespace(config=config, model_type=config.model_type)
    return get_response_template(tokenizer, either)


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
) -> dict[str, Any]:
    """The assistant's message, in the form that a chat template takes.

    `lead` has the ids from the assistant's header on, as the template may have begun the reply.
    What cannot be parsed, such as a call that was cut off, stays text.
    """
    if response_template is not None:
        try:
            parsed = tokenizer.parse_response(
                list(ids) or "", response_template, prefix=list(lead), tools=list(tools) or None
            )
            if all(map(_is_call, parsed.get("tool_calls", ()))):
                return {"role": "assistant", "content": ""} | parsed
            raise ValueError("A call has no name, or its arguments are no mapping.")
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            log.info(f"A reply stays text, as it cannot be parsed. {error}")
    return {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}


def _is_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, Mapping) else None
    return (
        isinstance(function, Mapping)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("arguments", {}), Mapping)
    )
