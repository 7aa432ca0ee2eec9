"""A context that was compressed once, to be asked many times."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import Cache

from kvcomp.engine import context_file
from kvcomp.engine.context import Context
from kvcomp.integrations.adapter.convert import cache_of
from kvcomp.integrations.adapter.selection import as_it_is_now
from kvcomp.integrations.pipeline import selectors
from kvcomp.model.identity import Identity, check_same_model
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press, check_is_press, prepare_press


class CompressedContext:
    """A context that [`pipe.compress`][kvcomp.KVPressPipeline.compress] has compressed.

    Pass it to the pipeline in place of the text. Asking questions of it never changes it.
    """

    def __init__(self, context: Context) -> None:
        self._context = replace(
            context,
            model=dict(context.model),
            decoding_press=as_it_is_now(context.decoding_press),
            selector=as_it_is_now(context.selector),
        )

    @property
    def num_tokens(self) -> int:
        """The number of tokens that the model read, including those of the chat template."""
        return self._context.length

    @property
    def truncated_tokens(self) -> int:
        """The number of tokens that `max_context_length` cut off."""
        return self._context.prompt.truncated

    @property
    def kept_fraction(self) -> float:
        """The entries stored, as a share of one per token, attention layer and KV head."""
        return self._context.kept_fraction

    @property
    def cache_bytes(self) -> int:
        """The number of bytes that the cache holds, measured from its tensors."""
        return self._context.cache_bytes

    @property
    def host_bytes(self) -> int:
        """The part of `cache_bytes` that a selector with `on_host` keeps in host memory."""
        return self._context.host_bytes

    @property
    def layers(self) -> list[int]:
        """The indices of the layers that hold keys and values."""
        return sorted(self._context.stack.layers)

    def kept_mask(self, layer: int) -> Tensor:
        """Return a boolean mask `[H, num_tokens]` of the tokens that each head of a layer holds.

        The mask is on the CPU.
        """
        if layer not in self._context.stack.layers:
            raise IndexError(f"Layer {layer!r} holds no keys. These do: {self.layers}.")
        segments = self._context.stack.segments(layer)
        mask = torch.zeros(segments[0].heads, self.num_tokens, dtype=torch.bool)
        for kept in segments:
            heads = torch.arange(kept.heads).repeat_interleave(torch.tensor(kept.lengths))
            mask[heads, kept.positions.cpu().long()] = True
        return mask

    def to_cache(self, model: nn.Module, press: Press | None = None) -> Cache:
        """Return a new cache for your own calls under [`kvcomp.attach(model)`][kvcomp.attach].

        The cache shares this context's entries, so they are not copied. Give a selector as `press`
        if the context was saved under one, or to select in another way.
        """
        parts, context = ModelParts.of(model), self._context
        check_same_model(context.model, Identity(parts))
        check_is_press(press)
        if press is not None:
            if not selectors.can_be_asked_under(context, press):
                raise ValueError(
                    "This context is compressed already, so `press` would not be used."
                )
            prepare_press(press, parts.root)
            context = selectors.asked_under(context, press.query_selector, parts)
        selectors.check_has_its_selector(context, "This context")
        return cache_of(context, parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. A file already there is replaced whole or not at all."""
        context_file.write(self._context, Path(path).expanduser())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "CompressedContext":
        """Read a context from a file that `save` has written."""
        return cls(context_file.read(Path(path).expanduser()))

    def __repr__(self) -> str:
        return (
            f"CompressedContext({self.num_tokens} tokens, {self.kept_fraction:.1%} kept, "
            f"{self.cache_bytes / 1e6:.1f} MB)"
        )


def check_compressed(context: object) -> None:
    if not isinstance(context, CompressedContext):
        raise TypeError(f"Give what pipe.compress(...) returns; got {type(context).__name__}.")
