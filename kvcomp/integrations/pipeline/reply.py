"""What a conversation's `ask` returns."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from kvcomp.model.replies import check_reads_calls, reasoning_in


class Reply(str):
    """An answer's whole text, which also gives its reasoning and its tool calls apart.

    They are parsed by transformers, as the tokenizer's `response_template` says.
    """

    prompt_tokens: int
    """The number of tokens before the answer, evicted ones included."""

    completion_tokens: int
    """The number of tokens that the model chose, an end token included."""

    stop_reason: str
    """This is "end_token", "max_new_tokens", "stop_string" or "stopping_criteria"."""

    _message: dict[str, Any]
    _has_tools: bool
    _response_template: Mapping[str, Any] | None

    def __new__(cls, text: str) -> "Reply":
        return super().__new__(cls, text)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, as `chat.messages` has it."""
        return deepcopy(self._message)

    @property
    def content(self) -> str:
        """The text without the reasoning and the calls. It begins with any `answer_prefix`."""
        return str(self._message["content"])

    @property
    def reasoning(self) -> str | None:
        """What the model wrote before its answer, or `None`."""
        return reasoning_in(self._message)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each is `{"type": "function", "function": {"name": ..., "arguments": {...}}}`.

        A call that cannot be parsed, such as one that was cut off, stays in `content`. If the chat
        has tools and nothing says how the model calls them, this raises an `UnsupportedError`.
        """
        if self._has_tools:
            check_reads_calls(self._response_template)
        return deepcopy(self._message.get("tool_calls", []))
