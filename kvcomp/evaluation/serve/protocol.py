"""What the endpoints share of OpenAI's protocol: errors, limits, and the sampling parameters."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, TypeVar

from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from kvcomp.errors import UnsupportedError

# docs/server.md states these.
MOST_BYTES = 2**25  # of a request's body
MOST_NESTING = 64
MOST_REQUESTS = 1024  # that run or wait
MOST_MESSAGES = 2**14
MOST_TOOLS = 1024
MOST_CALLS = 2**14  # in all messages
MOST_STOPS = 64
MOST_STOP_CHARACTERS = 1024
MOST_CHOICES = 128
MOST_NEW_TOKENS = 2**20

Neutral = Mapping[str, tuple[Any, ...]]
_Body = TypeVar("_Body", bound="Strict")


class ApiError(Exception):
    """An error whose message is for the client. It is told nothing of any other."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@contextmanager
def refusing(param: str | None = None) -> Iterator[None]:
    """For code that fails only on bad input, such as rendering or tokenising a prompt."""
    try:
        yield
    except (ValueError, TypeError, UnsupportedError, TemplateError) as error:
        raise ApiError(str(error), param) from None


class Strict(BaseModel):
    """An object in a request. An unknown field is an error, and a null is as good as no field."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    # Fields that are not honoured, each with the values that ask for nothing.
    neutral: ClassVar[Neutral] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name, allowed in cls.neutral.items():
            if given.pop(name, allowed[0]) not in allowed:
                raise ValueError(f"{name} is not supported, other than as {json.dumps(allowed[0])}")
        return given


class StreamOptions(Strict):
    neutral: ClassVar[Neutral] = {
        "include_obfuscation": (False,),
        "continuous_usage_stats": (False,),
    }

    include_usage: bool = False


class Sampling(Strict):
    """The defaults are OpenAI's, whatever the checkpoint's generation config says."""

    neutral: ClassVar[Neutral] = {"logit_bias": ({},), "spaces_between_special_tokens": (False,)}

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1, le=MOST_NEW_TOKENS)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # both 0 and -1 allow every token
    min_p: float = Field(0.0, ge=0, le=1)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    stop: list[Annotated[str, Field(min_length=1, max_length=MOST_STOP_CHARACTERS)]] = Field(
        [], max_length=MOST_STOPS, fail_fast=True
    )
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # a label, which changes no reply

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


def parsed(kind: type[_Body], body: bytes) -> _Body:
    try:
        value = json.loads(body.decode())
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(f"The body is not JSON in UTF-8. {error}") from None
    check_json(value)
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        # Of the forms that a field may take, the one that matched furthest was probably meant.
        fault = max(error.errors(include_input=False), key=lambda x: len(x["loc"]))
    place = ".".join(str(x)[:60] for x in fault["loc"] if "[" not in str(x))
    if fault["type"] == "extra_forbidden":
        raise ApiError(f"{place} is not supported.", place, "unsupported_parameter")
    reason = fault["msg"].removeprefix("Value error, ")
    raise ApiError(f"{place}: {reason}." if place else f"{reason}.", place or None)


def check_json(value: Any) -> None:
    """Refuse what Python's parser lets through, and a tokenizer, a template or torch would not."""
    level = [value]
    for _ in range(MOST_NESTING + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, int):
                if not -(2**63) <= item < 2**64:
                    raise ApiError("The request has an integer of more than 64 bits.")
            elif isinstance(item, str):
                try:
                    item.encode()
                except UnicodeEncodeError:
                    raise ApiError("The request has half of a surrogate pair.") from None
            elif isinstance(item, dict):
                inner += [*item, *item.values()]
            elif isinstance(item, list):
                are_ids = set(map(type, item)) == {int}  # of which there may be millions
                inner += (min(item), max(item)) if are_ids else item
            elif item is not None and not math.isfinite(item):
                raise ApiError("The request has a NaN or an infinity, which JSON does not allow.")
        if not (level := inner):
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(f"The request's JSON is nested more than {MOST_NESTING} deep.")
