"""A sweep's root options, typed. They are checked here once, and trusted from then on.

A new option is a field here, and a line with its default in `configs/config.yaml`. A field's
description is the rule that a user is told when a value breaks it.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from kvcomp.errors import unknown
from kvcomp.evaluation.option_checks import listed
from kvcomp.model.chat import template_variables

_DTYPES = ("auto", "float32", "bfloat16", "float16")
# `from_pretrained` takes these without a word, and a sweep then overrides them.
_DECODING_KEYS = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "stop_strings",
    "num_beams",
    "max_new_tokens",
)


def parse_fraction(value: Any, name: str = "byte_fraction") -> float | None:
    """From a number, or from text such as `1/32`."""
    if value is None:
        return None
    with suppress(ValueError, ZeroDivisionError):
        above, slash, below = str(value).partition("/")
        share = float(above) / (float(below) if slash else 1)
        if 0 < share <= 1:
            return share
    verb = "kept" if name == "byte_fraction" else "read"
    raise ValueError(
        f"{name} is the share of a 16-bit cache's bytes that is {verb}: above 0 and at most 1, "
        f"such as 1/32 or 0.25; got {value!r}."
    )


def _known_dtype(name: Any) -> str:
    if name not in _DTYPES:
        raise ValueError(unknown("dtype", str(name), _DTYPES))
    return name


_Switch = Annotated[bool, Field(description="must be true or false")]
_OptionalSwitch = Annotated[bool | None, Field(description="must be true or false")]
_OptionalText = Annotated[str | None, Field(description="must be text")]
_OptionalCodec = Annotated[str | None, Field(description="must name a codec, such as rotated3")]
_OptionalCount = Annotated[
    int | None, Field(ge=1, description="must be a whole number, at least 1")
]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)


class ModelOptions(_Strict):
    """The options under `model`."""

    name: str = Field(min_length=1, description="must be a hub name or a folder")
    revision: _OptionalText
    device: str | int = Field(description="must be auto, or a device such as cuda:1")
    dtype: Annotated[str, BeforeValidator(_known_dtype)]
    backend: _OptionalText
    cuda_graphs: _Switch
    use_chat_template: _Switch
    enable_thinking: _Switch
    chat_template_kwargs: dict[str, Any] = Field(
        description="is set as +model.chat_template_kwargs.KEY=VALUE"
    )
    chat_template: _OptionalText = None
    response_template: dict[str, Any] | None = Field(
        default=None, description="must be a mapping, as in configs/model/smollm2_tools.yaml"
    )
    kwargs: dict[str, Any] = Field(description="is set as +model.kwargs.KEY=VALUE")

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> "ModelOptions":
        if ignored := [key for key in _DECODING_KEYS if key in self.kwargs]:
            raise ValueError(
                f"model.kwargs.{ignored[0]} would have no effect: the benchmark decides how "
                "answers are decoded. See its options with --cfg job."
            )
        try:
            template_variables(self.chat_template_kwargs, None)
        except (TypeError, ValueError) as error:
            raise ValueError(f"model.{error}") from None
        if "enable_thinking" in self.chat_template_kwargs:
            raise ValueError("Set model.enable_thinking, and not that key of chat_template_kwargs.")
        if self.chat_template_kwargs and not self.use_chat_template:
            raise ValueError("model.chat_template_kwargs needs model.use_chat_template=true.")
        if self.chat_template is not None and "messages" not in self.chat_template:
            raise ValueError(
                "model.chat_template must be the text of a Jinja template that reads `messages`; "
                f"got {self.chat_template!r:.60}."
            )
        return self


class Setting(_Strict):
    """The options that the cells of a job have in common."""

    model: ModelOptions = Field(description="must name a config; for any model, write model.name=")
    benchmark: dict[str, Any] = Field(description="must name a config or an import path")
    limit: _OptionalCount
    seed: int = Field(ge=0, description="must be a whole number, at least 0")
    system_prompt: _OptionalText
    tools: str | list[dict[str, Any]] | None = Field(
        description="must be a JSON file, or a list of tool schemas"
    )
    metric: _OptionalText  # the import path of a function
    query_aware: _Switch
    prefill_chunk_size: _OptionalCount
    turn_by_turn: _OptionalSwitch = None  # in a job's setting, the benchmark has settled it
    fidelity: _OptionalSwitch
    diagnostics: _OptionalSwitch
    cost: _Switch
    memory_limit_gb: float | None = Field(
        gt=0, allow_inf_nan=False, description="must be a number above 0"
    )
    batch_size: _OptionalCount
    shards: int = Field(
        ge=1, le=1_000, description="must be a whole number, at least 1 and at most 1,000"
    )

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit_gb is None else int(self.memory_limit_gb * 1e9)


class Options(Setting):
    """All the root options of one cell. A press checks its own."""

    out: str | int | float = Field(description="must be a folder")
    ratio: float | None = Field(
        ge=0, lt=1, description="is the share removed, from 0 up to but not including 1"
    )
    budget: _OptionalCount
    byte_fraction: Annotated[float | None, BeforeValidator(parse_fraction)]
    read_fraction: Annotated[
        float | None, BeforeValidator(partial(parse_fraction, name="read_fraction"))
    ]
    bits: int | None = Field(
        ge=4, le=8, multiple_of=4, description="must be 8, 4, or null for the model's own dtype"
    )
    key_codec: _OptionalCodec
    value_codec: _OptionalCodec
    protect: str | list[str] | None = Field(
        default=None, description="must be a role such as system, a list of roles, or none"
    )
    stand_in_for_kvpress: _Switch

    @model_validator(mode="after")
    def _has_one_size(self) -> "Options":
        if self.ratio and self.budget is not None:
            raise ValueError(f"Give ratio or budget, not both; got {self.ratio} and {self.budget}.")
        for key, value in {"ratio": self.ratio, "budget": self.budget}.items():
            for name, share in self.fractions.items():
                if value is not None:
                    raise ValueError(f"Give {key} or {name}, not both; got {value} and {share}.")
        return self

    @model_validator(mode="after")
    def _has_one_storage(self) -> "Options":
        if self.bits and (codec := self.key_codec or self.value_codec):
            raise ValueError(f"Give bits or codecs, not both; got bits={self.bits} and {codec}.")
        return self

    @property
    def fractions(self) -> dict[str, float]:
        """Those that are given."""
        both = {"byte_fraction": self.byte_fraction, "read_fraction": self.read_fraction}
        return {name: share for name, share in both.items() if share is not None}

    @property
    def protected_roles(self) -> list[str]:
        if self.protect in (None, "none"):
            return []
        return sorted(listed(self.protect))

    @property
    def setting(self) -> Setting:
        return Setting.model_construct(**{key: getattr(self, key) for key in Setting.model_fields})


def read_options(values: Mapping[str, Any]) -> Options:
    """Raises a ValueError that names the first bad value."""
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        raise ValueError(_message(error.errors()[0])) from None


def check_option(key: str, value: Any) -> None:
    """By the same rules, one value alone."""
    try:
        Options.model_validate({key: value})
    except ValidationError as error:
        if faults := [fault for fault in error.errors() if fault["type"] != "missing"]:
            raise ValueError(_message(faults[0])) from None


def _message(fault: Mapping[str, Any]) -> str:
    if fault["type"] == "value_error":  # one of the rules that are written as code
        return str(fault["ctx"]["error"])
    name, *inner = fault["loc"]
    key, fields = name, Options.model_fields
    if name == "model" and inner:
        name, key, fields = inner[0], f"model.{inner[0]}", ModelOptions.model_fields
    if fault["type"] == "missing":
        return f"The config has no {key}, and a sweep needs it."
    if name not in fields:
        hint = f"To pass it to from_pretrained, write +model.kwargs.{name}=..."
        return f"{unknown('model option', str(name), fields)}\n{hint}"
    return f"{key} {fields[name].description}; got {fault['input']!r}."
