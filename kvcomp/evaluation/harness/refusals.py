"""What `HFLM` or a sweep accepts, and this model cannot honour."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from kvcomp.errors import UnsupportedError, did_you_mean
from kvcomp.model.adapters import active_configs, check_runs_in_engine
from kvcomp.model.config import position_limit
from kvcomp.model.parts import ModelParts
from kvcomp.model.saved_adapter import SavedAdapter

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
        _check_saved(pretrained, arguments)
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


def check_max_length(parts: ModelParts, max_length: int, virtual_tokens: int) -> None:
    limit = position_limit(parts.decoder.config)
    if limit is not None and max_length + virtual_tokens > limit:
        less = f", less its {virtual_tokens} virtual tokens" if virtual_tokens else ""
        raise ValueError(
            f"max_length={max_length} is more than the model's {limit} positions{less}."
        )


def check_adapters_tokenizer(tokenizer: Any, arguments: Mapping[str, Any]) -> None:
    """Unless it is given another, `HFLM` loads that of the base."""
    if arguments.get("tokenizer") is None:
        adapter = SavedAdapter.find(str(arguments["peft"]), {"revision": arguments.get("revision")})
        assert adapter is not None
        adapter.check_is_prompted_as_trained(tokenizer, base=tokenizer.name_or_path)


def _check_saved(pretrained: str, arguments: Mapping[str, Any]) -> None:
    """Before any weights are read."""
    own = SavedAdapter.find(pretrained, {}) if os.path.isdir(pretrained) else None
    if own is not None and not own.holds_its_base:
        raise ValueError(
            f"{pretrained} holds only an adapter. Give pretrained={own.base},peft={pretrained}."
        )
    if arguments.get("peft"):
        adapter = SavedAdapter.find(str(arguments["peft"]), {"revision": arguments.get("revision")})
        if adapter is None:
            raise ValueError(f"peft={arguments['peft']} has no adapter_config.json.")
        check_runs_in_engine([adapter.config])


def _check_loaded(model: Any, arguments: Mapping[str, Any], own: list[str]) -> None:
    """`HFLM` passes unknown arguments to `from_pretrained`, so for a loaded model it drops them."""
    check_runs_in_engine(active_configs(ModelParts.of(model)))
    known = inspect.signature(HFLM).parameters.keys() - {"peft", "delta"}
    if unknown := sorted(arguments.keys() - known):
        raise ValueError(
            f"{unknown[0]} is no argument for a model that is loaded already."
            f"{did_you_mean(unknown[0], [*known, *own])}"
        )
