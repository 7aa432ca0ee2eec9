"""What `HFLM` or a sweep accepts, and this model cannot honour."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from kvcomp.errors import UnsupportedError, did_you_mean
from kvcomp.model.adapters import check_adapters_lie_in_layers
from kvcomp.model.config import position_limit
from kvcomp.model.parts import ModelParts

_ONE_PROCESS = (
    "kvcomp runs in one process. Spread a large model over GPUs with parallelize=True, or start a "
    "command on each GPU, each with tasks or a press of its own."
)
_REFUSED = {
    "byte_fraction": (
        "Only a sweep finds the size that fills a share of the bytes. Give ratio or budget, and "
        "read measured_byte_fraction in the results. A press that sizes itself, such as condense, "
        "takes press.byte_fraction."
    ),
    "compression_ratio": "Give ratio.",
    "query_aware": "A run is query-aware unless question_pattern says where the question starts.",
    "mixed_precision_dtype": "The model runs in the dtype of its weights, so give dtype.",
    "tp_plan": _ONE_PROCESS,
}


def check_arguments(pretrained: Any, arguments: Mapping[str, Any], own: list[str]) -> None:
    """`arguments` are those that go on to `HFLM`, and `own` names the others that exist."""
    if pretrained is None:
        raise ValueError("pretrained is missing. Give a model's hub name, its folder or the model.")
    for name, reason in _REFUSED.items():
        if arguments.get(name) is not None:
            raise UnsupportedError(f"{name} is not supported. {reason}")
    if (processes := int(os.environ.get("WORLD_SIZE") or 1)) > 1:
        raise UnsupportedError(f"This is one of {processes} processes (WORLD_SIZE). {_ONE_PROCESS}")
    if arguments.get("backend", "default") not in ("default", "causal"):
        raise UnsupportedError(
            f"backend={arguments['backend']} is not supported: kvcomp compresses causal decoders. "
            "To choose an attention kernel, give attn_implementation."
        )
    if arguments.get("softmax_dtype") not in (None, "float32", torch.float32):
        raise UnsupportedError("softmax_dtype can only be float32, in which kvcomp always scores.")
    if isinstance(pretrained, str):
        if arguments.get("peft"):
            from peft import PeftConfig

            adapter = PeftConfig.from_pretrained(
                arguments["peft"], revision=arguments.get("revision")
            )
            check_adapters_lie_in_layers([adapter])
    else:
        _check_loaded(pretrained, arguments, own)


@contextmanager
def explaining_unknown(arguments: Mapping[str, Any], own: list[str]) -> Iterator[None]:
    """Which arguments a model takes shows only when it is built, before its weights are read."""
    try:
        yield
    except TypeError as error:
        for name in arguments:
            if f"unexpected keyword argument {name!r}" in str(error):
                known = [*inspect.signature(HFLM).parameters, *own]
                raise ValueError(
                    f"{name} is no argument of kvcomp, of the harness or of the model."
                    f"{did_you_mean(name, known)} A press's option is written press.KEY."
                ) from error
        raise


def check_max_length(parts: ModelParts, max_length: int) -> None:
    limit = position_limit(parts.decoder.config)
    if limit is not None and max_length > limit:
        raise ValueError(f"max_length={max_length} is more than the model's {limit} positions.")


def _check_loaded(model: Any, arguments: Mapping[str, Any], own: list[str]) -> None:
    """`HFLM` passes unknown arguments to `from_pretrained`, so for a loaded model it drops them."""
    ModelParts.of(model)
    known = inspect.signature(HFLM).parameters.keys() - {"peft", "delta"}
    if unknown := sorted(arguments.keys() - known):
        raise ValueError(
            f"{unknown[0]} is no argument for a model that is loaded already."
            f"{did_you_mean(unknown[0], [*known, *own])}"
        )
    check_adapters_lie_in_layers(getattr(model, "peft_config", {}).values())
