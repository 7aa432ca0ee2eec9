"""The root config's values, checked before anything slow is imported."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from kvcomp.evaluation.options import check_positive
from kvcomp.evaluation.sweep.errors import SweepError, unknown
from kvcomp.evaluation.sweep.spec import Setting
from kvcomp.press.budget import check_count, check_ratio

DTYPES = ("auto", "float32", "bfloat16", "float16")
_MODEL_KEYS = (
    "name",
    "revision",
    "device",
    "dtype",
    "backend",
    "cuda_graphs",
    "use_chat_template",
    "enable_thinking",
    "chat_template_kwargs",
    "kwargs",
)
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
MAX_SHARDS = 1_000


def check_size(ratio: Any, budget: Any, bits: Any, byte_fraction: Any) -> None:
    for key, value in {"ratio": ratio, "budget": budget, "bits": bits}.items():
        OPTION_CHECKS[key](value)
    if ratio and budget is not None:
        raise SweepError(f"Give ratio or budget, not both; got {ratio} and {budget}.")
    for key, value in {"ratio": ratio, "budget": budget}.items():
        if value is not None and byte_fraction is not None:
            raise SweepError(
                f"Give {key} or byte_fraction, not both; got {value} and {byte_fraction}."
            )


def parse_byte_fraction(value: Any) -> float | None:
    """From a number, or from text such as `1/32`."""
    if value is None:
        return None
    with suppress(ValueError, ZeroDivisionError):
        above, slash, below = str(value).partition("/")
        share = float(above) / (float(below) if slash else 1)
        if 0 < share <= 1:
            return share
    raise SweepError(
        "byte_fraction is the share of a 16-bit cache's bytes that is kept: above 0 and at most 1, "
        f"such as 1/32 or 0.25; got {value!r}."
    )


def check_setting(setting: Setting) -> None:
    for key, value in vars(setting).items():
        if key in OPTION_CHECKS:
            OPTION_CHECKS[key](value)
    # Not before the config is composed, which may show these names to be the user's own.
    _unless_null(partial(_check_switch, "diagnostics"))(setting.diagnostics)
    for key in ("system_prompt", "metric"):
        if not isinstance(value := getattr(setting, key), str | None):
            raise SweepError(f"{key} must be text; got {value!r}.")
    _check_model(setting.model)
    _check_switch("model.cuda_graphs", setting.cuda_graphs)


def _check_bit_width(bits: Any) -> None:
    if bits is not None and not (type(bits) is int and bits in (8, 4)):
        raise SweepError(f"bits must be 8, 4, or null for the model's own dtype; got {bits!r}.")


def _check_shards(shards: Any) -> None:
    check_positive("shards", shards)
    if shards > MAX_SHARDS:
        raise SweepError(f"shards must be at most {MAX_SHARDS:,}; got {shards}.")


def _check_memory(memory: Any) -> None:
    if memory is not None and not (type(memory) in (int, float) and 0 < memory < float("inf")):
        raise SweepError(f"memory_limit_gb must be a number above 0; got {memory!r}.")


def _check_model(model: dict[str, Any]) -> None:
    for key in sorted(model.keys() - set(_MODEL_KEYS)):
        raise SweepError(
            f"{unknown('model option', key, _MODEL_KEYS)}\n"
            f"To pass it to from_pretrained, write +model.kwargs.{key}=..."
        )
    if not isinstance(model["name"], str) or not model["name"]:
        raise SweepError(f"model.name must be a hub name or a folder; got {model['name']!r}.")
    if not isinstance(model["kwargs"], dict):
        raise SweepError(f"Write +model.kwargs.KEY=VALUE; got model.kwargs={model['kwargs']!r}.")
    if ignored := [key for key in _DECODING_KEYS if key in model["kwargs"]]:
        raise SweepError(
            f"model.kwargs.{ignored[0]} would have no effect: the benchmark decides how answers "
            "are decoded. See its options with --cfg job."
        )
    if model["dtype"] not in DTYPES:
        raise SweepError(unknown("dtype", str(model["dtype"]), DTYPES))
    for key in ("use_chat_template", "enable_thinking"):
        _check_switch(f"model.{key}", model[key])
    if not isinstance(variables := model.get("chat_template_kwargs", {}), dict):
        raise SweepError(f"Write +model.chat_template_kwargs.KEY=VALUE; got {variables!r}.")
    if "enable_thinking" in variables:
        raise SweepError("Set model.enable_thinking, and not that key of chat_template_kwargs.")
    if variables and not model["use_chat_template"]:
        raise SweepError("model.chat_template_kwargs needs model.use_chat_template=true.")


def _check_switch(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise SweepError(f"{name} must be true or false; got {value!r}.")


def _unless_null(check: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda value: None if value is None else check(value)


# The root options that can be checked one by one.
OPTION_CHECKS: dict[str, Callable[[Any], object]] = {
    "ratio": _unless_null(partial(check_ratio, "ratio")),
    "byte_fraction": parse_byte_fraction,
    "bits": _check_bit_width,
    "seed": partial(check_count, "seed"),
    "shards": _check_shards,
    "memory_limit_gb": _check_memory,
    "fidelity": _unless_null(partial(_check_switch, "fidelity")),
    **{key: partial(_check_switch, key) for key in ("query_aware", "cost", "stand_in_for_kvpress")},
    **{
        key: partial(check_positive, key, optional=True)
        for key in ("budget", "limit", "prefill_chunk_size", "batch_size")
    },
}
