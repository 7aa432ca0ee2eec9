"""A model that the caller of `run_sweep` has loaded, and may have changed in any way."""

import inspect
import json
import logging
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from kvcomp.evaluation.sweep.code_keys import press_code
from kvcomp.evaluation.sweep.content_keys import code_and_state, fingerprint
from kvcomp.integrations.pipeline.pipeline import KVPressPipeline
from kvcomp.model.identity import identify
from kvcomp.model.parts import ModelParts
from kvcomp.model.weights import stored_tensors

log = logging.getLogger(__name__)

# Their hooks come and go, and their code is keyed by their versions or changes no result.
_LIBRARIES = {"torch", "transformers", "accelerate", "huggingface_hub", *sys.stdlib_module_names}
_LIBRARIES.discard("__main__")


class LoadedModel:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        """`model` may be a pipeline. It is neither moved nor changed."""
        processor = None
        if isinstance(model, transformers.Pipeline):
            _check_has_no_defaults(model)
            tokenizer = model.tokenizer if tokenizer is None else tokenizer
            model, processor = model.model, model.processor
        if not isinstance(model, nn.Module):
            hint = ' For a name or a folder, give "model.name=...".' * isinstance(model, str)
            raise TypeError(
                f"model must be a loaded model or a pipeline; got {type(model).__name__}.{hint}"
            )
        self.parts = parts = ModelParts.of(model)
        self.name = parts.root.name_or_path or type(parts.root).__name__
        self.tokenizer = _tokenizer_of(parts.root) if tokenizer is None else tokenizer
        if not hasattr(self.tokenizer, "get_vocab"):
            raise TypeError(f"tokenizer must be a tokenizer; got {type(self.tokenizer).__name__}.")
        is_spread = getattr(model, "hf_device_map", None) is not None
        self.pipeline = KVPressPipeline(
            model,
            tokenizer=self.tokenizer,
            processor=processor,
            device=None if is_spread else parts.input_device,
        )
        self._model, self.module_ids = model, frozenset(map(id, model.modules()))
        self.fingerprint = fingerprint(self._weights())

    def _weights(self) -> Iterator[Any]:
        """Every weight counts in full: tuning may change one value of an embedding."""
        tensors = self._model.state_dict()
        if any(isinstance(x, Tensor) and x.is_meta for x in tensors.values()):
            log.warning("Offloaded weights cannot be compared, so no stored row is reused.")
            yield uuid.uuid4().hex
            return
        for name, tensor in tensors.items():
            yield name
            yield from _bytes_of(tensor)

    def edits(self) -> Iterator[Any]:
        """All that shapes its answers but for the weights. Running it may change some of this."""
        root, kinds = self.parts.root, dict.fromkeys(map(type, self._model.modules()))
        yield root.config.to_diff_dict() | {"attention": self.parts.attention_name}
        yield root.generation_config.to_diff_dict()
        yield identify(self.parts)["adapters"]
        yield _rules_of(self.tokenizer)
        yield press_code(kinds)
        for name in sorted({x.__module__ for x in kinds if ".modeling_" in x.__module__}):
            # A function such as `apply_rotary_pos_emb` may have been replaced.
            functions = filter(inspect.isfunction, vars(sys.modules[name]).values())
            yield self._code_of_user(functions)
        for name, module in self._model.named_modules():
            own = {k: x for k, x in vars(module).items() if k[0] != "_" and k != "training"}
            own |= {k: module._buffers.get(k) for k in sorted(module._non_persistent_buffers_set)}
            hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
            hooks.append(vars(module).get("_old_forward"))  # which accelerate has wrapped
            yield [name, type(module).__qualname__]
            yield from _plain_values(own)
            yield self._code_of_user(filter(callable, [*hooks, *own.values()]))

    def _code_of_user(self, functions: Iterable[Any]) -> list[Any]:
        own = (x for x in functions if _library_of(x) not in _LIBRARIES)
        return [code_and_state(x, self.module_ids) for x in own]


def _library_of(function: Any) -> str:
    """Where it was written, whatever name it has taken over from a function that it wraps."""
    for inside in ("func", "__func__"):
        function = getattr(function, inside, function)
    name = function.__globals__.get("__name__") if inspect.isfunction(function) else None
    return str(name or type(function).__module__).partition(".")[0]


def _plain_values(value: Any) -> Iterator[Any]:
    """Such as a scale or a steering vector. Any other object is known by its name alone."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _plain_values(item)
    elif isinstance(value, Tensor) and not value.is_meta:
        yield from _bytes_of(value)
    elif value is None or isinstance(value, str | Real):
        yield value
    else:
        yield getattr(value, "__name__", type(value).__name__)


def _bytes_of(tensor: Any) -> Iterator[Any]:
    if not isinstance(tensor, Tensor):  # a module's extra state
        yield tensor
        return
    for stored in stored_tensors(tensor):
        yield [str(stored.dtype), stored.shape]
        yield stored.cpu().flatten().contiguous().view(torch.uint8).numpy().data


def _rules_of(tokenizer: Any) -> list[Any]:
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        del rules["truncation"], rules["padding"]  # each call sets them
    else:
        rules = sorted(tokenizer.get_vocab().items())
    return [rules, tokenizer.chat_template, tokenizer.special_tokens_map]


def _tokenizer_of(model: Any) -> Any:
    if not model.name_or_path:
        raise ValueError(
            "This model was not loaded by a name, so give its tokenizer as tokenizer=."
        )
    try:
        return transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"No tokenizer was found at {model.name_or_path}, so give it as tokenizer=. {error}"
        ) from error


def _check_has_no_defaults(pipeline: Any) -> None:
    if isinstance(pipeline, KVPressPipeline) and pipeline._forward_params:
        raise ValueError(
            f"This pipeline was made with {', '.join(pipeline._forward_params)}, which a sweep "
            "would not use. Give model=pipe.model and tokenizer=pipe.tokenizer, and set the rest "
            "as the sweep's options."
        )
