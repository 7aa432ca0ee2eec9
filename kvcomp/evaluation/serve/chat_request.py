"""What `/v1/chat/completions` takes, and how that is handed to a chat template."""

import re
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from kvcomp.evaluation.serve.logprobs import MOST_TOP_TOKENS
from kvcomp.evaluation.serve.protocol import (
    MOST_CALLS,
    MOST_MESSAGES,
    MOST_NEW_TOKENS,
    MOST_TOOLS,
    Neutral,
    Sampling,
    Strict,
    check_json,
)
from kvcomp.model.chat import REASONING_FIELDS
from kvcomp.prompt.messages import from_json

_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]


class _Explicit(Strict):
    mode: Literal["explicit"]


class _Part(Strict):
    """Only text, so a request cannot name an image, a file or a URL."""

    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: _Explicit | None = None


class _Function(Strict):
    name: str
    arguments: str | dict[str, Any] = "{}"
    parsed_arguments: Any = None  # the openai package's copy of them

    @field_validator("arguments")
    @classmethod
    def _is_within_limits(cls, arguments: Any) -> Any:
        check_json(from_json(arguments))
        return arguments


class _Call(Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function
    index: int | None = None  # left by a client that has joined a stream's pieces


class Message(Strict):
    neutral: ClassVar[Neutral] = {"annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Part] | None = Field(None, fail_fast=True)
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _suits_its_role(self) -> "Message":
        if self.role != "assistant":
            if self.tool_calls or self.reasoning_content or self.reasoning:
                raise ValueError("Only the assistant's message can have tool calls or reasoning")
            if self.content is None:
                raise ValueError("The message has no content")
        return self

    def for_template(self, source: str) -> dict[str, Any]:
        """In the words that the template with this `source` knows. Parts are joined as they are."""
        role = "system" if self.role == "developer" and "developer" not in source else self.role
        only_calls = self.content is None and self.tool_calls
        content = None if only_calls else self.text
        message: dict[str, Any] = {"role": role, "content": content}
        message |= self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        if reasoning := self.reasoning_content or self.reasoning:
            message |= {x: reasoning for x in REASONING_FIELDS if re.search(rf"\b{x}\b", source)}
        if self.tool_calls:
            message["tool_calls"] = list(map(_call_for_template, self.tool_calls))
        return message

    @property
    def text(self) -> str:
        return "".join(x.text for x in self._parts)

    @property
    def breakpoint(self) -> int | None:
        """The character after its last marked part."""
        marked = [i for i, part in enumerate(self._parts, 1) if part.prompt_cache_breakpoint]
        return sum(len(x.text) for x in self._parts[: marked[-1]]) if marked else None

    @property
    def _parts(self) -> list[_Part]:
        return self.content or []


def _call_for_template(call: _Call) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": call.function.arguments or "{}"}
    return call.model_dump(include={"id", "type"}, exclude_none=True) | {"function": function}


class _Schema(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    returns: dict[str, Any] | None = Field(None, alias="return")  # as transformers writes it


class _Tool(Strict):
    type: Literal["function"]
    function: _Schema


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """It goes on as it was written, since a template prints its fields in their order."""
    if _Tool.model_validate(tool).function.strict:
        raise ValueError(
            "strict is not supported, as nothing holds the model to a schema. With inspect_ai, "
            "pass -M strict_tools=false"
        )
    return tool | {"function": {k: x for k, x in tool["function"].items() if k != "strict"}}


class _Variables(Strict):
    """A template prints its variables unescaped, so none of these is free text."""

    enable_thinking: bool | None = None
    reasoning_effort: _Effort | None = None


class ChatRequest(Sampling):
    neutral: ClassVar[Neutral] = {
        **Sampling.neutral,
        "modalities": (["text"],),
        "parallel_tool_calls": (True,),
        "prompt_cache_options": ({"mode": "explicit"}, {"mode": "implicit"}),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }

    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    tools: list[Annotated[dict[str, Any], AfterValidator(_checked_tool)]] = Field(
        [], max_length=MOST_TOOLS, fail_fast=True
    )
    tool_choice: Literal["auto", "none"] = "auto"
    max_completion_tokens: int | None = Field(None, ge=1, le=MOST_NEW_TOKENS)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_TOKENS)
    chat_template_kwargs: _Variables = _Variables()
    reasoning_effort: _Effort | None = None
    # Labels, which change no reply.
    metadata: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @field_validator("messages", mode="before")
    @classmethod
    def _has_not_too_many_calls(cls, messages: Any) -> Any:
        """Counted first, as checking each of them is slow."""
        if isinstance(messages, list):
            calls = (x.get("tool_calls") for x in messages if isinstance(x, dict))
            if sum(len(x) for x in calls if isinstance(x, list)) > MOST_CALLS:
                raise ValueError(f"They have more than {MOST_CALLS:,} tool calls")
        return messages

    @model_validator(mode="after")
    def _has_one_meaning(self) -> "ChatRequest":
        if self.messages[-1].role == "assistant":
            raise ValueError("The last message is the assistant's, and a reply cannot be continued")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        if len({self.reasoning_effort, self.chat_template_kwargs.reasoning_effort} - {None}) > 1:
            raise ValueError("reasoning_effort differs from that in chat_template_kwargs")
        return self

    @model_validator(mode="after")
    def _has_breakpoints_that_are_honoured(self) -> "ChatRequest":
        """One in a finished turn, or at the prompt's end, asks for no more than is done anyway."""
        replies = [i for i, x in enumerate(self.messages) if x.role == "assistant"]
        for number, message in enumerate(self.messages):
            if message.breakpoint is None:
                continue
            is_at_its_end = message.breakpoint == len(message.text)
            if not replies or number < replies[0]:
                is_honoured = message.role == "user" or is_at_its_end
            else:
                ends_prompt = is_at_its_end and number == len(self.messages) - 1
                is_honoured = ends_prompt or number <= replies[-1]
            if not is_honoured:
                raise ValueError(
                    f"The prompt_cache_breakpoint in message {number} is not supported. A context "
                    "can end before the first reply: in a user's message, or after any other"
                )
        return self

    @property
    def question_starts(self) -> tuple[int, int] | None:
        """The last mark before the first reply, as `Turns` takes it."""
        opening = takewhile(lambda x: x.role != "assistant", self.messages)
        marks = [(i, x.breakpoint) for i, x in enumerate(opening) if x.breakpoint is not None]
        return marks[-1] if marks else None
