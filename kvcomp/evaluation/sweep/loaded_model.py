"""A model that the caller of `run_sweep` has loaded, and may have changed in any way."""

from typing import Any

import transformers
from torch import nn

from kvcomp.integrations.pipeline.pipeline import KVPressPipeline
from kvcomp.model.identity import weights_key
from kvcomp.model.parts import ModelParts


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
        self.fingerprint = weights_key(parts)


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
