"""Calling a model: the arguments that transformers passes on, and what is changed for a call."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import Cache, LlamaModel

from kvcomp.errors import UnsupportedError

# Read from a signature: versions that do not know the new name ignore it silently.
CACHE_KEYWORD = (
    "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
)
_IMAGE_KEYWORDS = ("pixel_values", "pixel_values_videos", "mm_encoder_outputs")
_INEXACT_KEYWORDS = ("position_bias", "alibi", "indices", "block_indices", "cu_seq_lens_q")
TOKEN_TYPE_KEYWORDS = ("token_type_ids", "mm_token_type_ids")


def parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def take_cache(kwargs: dict[str, Any]) -> Any:
    """Remove the cache from a call's arguments, under either name, and return it."""
    new, old = kwargs.pop("cache", None), kwargs.pop("past_key_values", None)
    return old if new is None else new


def find_cache(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Cache | None:
    """The cache among a layer's arguments, whatever that layer calls it."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Cache):
            return value
    return None


def carries_images(kwargs: Mapping[str, Any]) -> bool:
    values = [kwargs.get(name) for name in _IMAGE_KEYWORDS]
    return any(
        any(part is not None for part in value.values())
        if isinstance(value, dict)
        else value is not None
        for value in values
    )


def check_attention_options(module: Any, options: Mapping[str, Any]) -> None:
    """Refuse the arguments of an attention call that no back end here applies."""
    if options.get("dropout"):
        raise UnsupportedError("Attention dropout is on. Call `model.eval()` first.")
    if options.get("is_causal") is False:
        raise UnsupportedError(
            f"{type(module).__name__} passes is_causal=False to its attention. kvcomp compresses "
            "causal attention only."
        )
    for name in _INEXACT_KEYWORDS:
        if options.get(name) is not None:
            raise UnsupportedError(
                f"{type(module).__name__} passes `{name}` to its attention, "
                "which kvcomp cannot apply to a compressed cache."
            )


def attention_input(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    return kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]


@contextmanager
def attention_named(modules: Iterable[Any], name: str) -> Iterator[None]:
    """Route the modules, and any that share their configs, to a registered attention function."""
    distinct = {id(m.config): m.config for m in modules if hasattr(m, "config")}
    before = [(config, config._attn_implementation) for config in distinct.values()]
    try:
        for config, _ in before:
            config._attn_implementation_internal = name
        yield
    finally:
        for config, previous in before:
            config._attn_implementation_internal = previous


@contextmanager
def keeping_the_cache(model: Any, matters: Callable[[Any], bool]) -> Iterator[None]:
    """Stop `generate` from swapping the cache for a new one, as Phi3 does at its RoPE switch."""
    prepare = model.prepare_inputs_for_generation

    def checked(*args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = prepare(*args, **kwargs)
        cache = kwargs.get(CACHE_KEYWORD)
        if cache is not None and inputs.get(CACHE_KEYWORD) is None and matters(cache):
            if seen := int(cache.get_seq_length()):
                raise UnsupportedError(
                    f"{type(model).__name__} discards its cache after {seen} tokens, as its RoPE "
                    "changes past original_max_position_embeddings, and evicted tokens cannot be "
                    "fed again. Keep the whole sequence on one side of that length."
                )
            inputs[CACHE_KEYWORD] = cache
        return inputs

    with shadowed(model, "prepare_inputs_for_generation", checked):
        yield


@contextmanager
def shadowed(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Stand in for one object's method, keeping the signature that `generate` inspects."""
    own = vars(owner).get(name)
    method.__signature__ = inspect.signature(getattr(owner, name))  # type: ignore[attr-defined]
    vars(owner)[name] = method
    try:
        yield
    finally:
        if own is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = own


def modules_in_training(model: nn.Module) -> list[nn.Module]:
    """An adapter that was added to a loaded model is among them, though the model is not."""
    return [module for module in model.modules() if module.training]


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Turn the modules' dropout and gradient checkpointing off for a while."""
    try:
        for module in modules:
            module.training = False
        yield
    finally:
        for module in modules:
            module.training = True


def check_no_checkpointing(model: nn.Module) -> None:
    if any(getattr(x, "gradient_checkpointing", False) for x in modules_in_training(model)):
        raise UnsupportedError(
            "Gradient checkpointing makes the layers drop the cache, as the backward pass would "
            "write it again. Turn checkpointing off, or call `model.eval()`: gradients still flow."
        )
