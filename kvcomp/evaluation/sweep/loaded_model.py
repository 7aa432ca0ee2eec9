"""A model that the caller of `run_sweep` has loaded, and may have changed in any way."""

import json
import logging
import uuid
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from kvcomp.evaluation.sweep.code_keys import press_code
from kvcomp.evaluation.sweep.content_keys import code_and_state, fingerprint
from kvcomp.integrations.pipeline.pipeline import KVPressPipeline
from kvcomp.model.identity import identify
from kvcomp.model.parts import ModelParts

log = logging.getLogger(__name__)

_OWN_HOOKS_OF = ("torch", "transformers", "accelerate")  # they come and go, and change no result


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
        self.fingerprint = fingerprint(self._content(model))

    def _content(self, model: nn.Module) -> Iterator[Any]:
        """Every weight counts in full: tuning may change one value of an embedding."""
        root = self.parts.root
        tensors = {**dict(model.named_buffers()), **model.state_dict()}
        if any(isinstance(x, Tensor) and x.is_meta for x in tensors.values()):
            log.warning("Offloaded weights cannot be compared, so no stored row is reused.")
            yield uuid.uuid4().hex
            return
        for name, tensor in tensors.items():
            yield name
            yield from _bytes_of(tensor)
        yield root.config.to_diff_dict() | {"attention": self.parts.attention_name}
        yield root.generation_config.to_diff_dict()
        yield identify(self.parts)["adapters"]
        yield press_code(dict.fromkeys(map(type, model.modules())))
        yield [[name, _changes_to(module)] for name, module in model.named_modules()]
        yield _rules_of(self.tokenizer)


def _bytes_of(tensor: Any) -> Iterator[Any]:
    if not isinstance(tensor, Tensor):  # a module's extra state
        yield tensor
    elif is_traceable_wrapper_subclass(tensor):  # quantised, with its codes and scales inside
        for name in tensor.__tensor_flatten__()[0]:
            yield from _bytes_of(getattr(tensor, name))
    else:
        yield [str(tensor.dtype), tensor.shape]
        yield tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data


def _changes_to(module: nn.Module) -> list[Any]:
    """Its hooks, such as one that steers it, and a `forward` that was set on it."""
    changes = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        changes.append(getattr(module.forward, "__func__", module.forward))
    return [
        code_and_state(change)
        for change in changes
        if str(getattr(change, "__module__", "")).partition(".")[0] not in _OWN_HOOKS_OF
    ]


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
