"""A context that was compressed once, to be asked many times."""

import os
from pathlib import Path

from torch import nn
from transformers import Cache, DynamicCache

from kvcomp.cache.measure import held_bytes
from kvcomp.compat.model import ModelParts
from kvcomp.pipeline import storage
from kvcomp.pipeline.contents import Contents, put_in
from kvcomp.pipeline.identity import check_same_model, identify


class CompressedContext:
    """What `pipe.compress` returns. Asking questions of it never changes it."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def num_tokens(self) -> int:
        """The tokens that the model read, the chat template's included."""
        return len(self._contents)

    @property
    def truncated_tokens(self) -> int:
        """The tokens that `max_context_length` cut off."""
        return self._contents.prompt.truncated

    @property
    def kept_fraction(self) -> float:
        """The entries stored, as a share of one per token, attention layer and KV head."""
        layers = self._contents.kept.values()
        return sum(sum(x.lengths) for x in layers) / (
            self.num_tokens * sum(x.heads for x in layers)
        )

    @property
    def cache_bytes(self) -> int:
        """The storage that the cache holds, measured from its tensors."""
        return held_bytes([self._contents.kept, self._contents.states])

    def to_cache(self, model: nn.Module) -> Cache:
        """A new cache for use under `kvcomp.attach(model)`. It shares this context's entries."""
        parts = ModelParts.of(model)
        check_same_model(self._contents.model, identify(parts))
        cache = DynamicCache(config=parts.decoder.config)
        put_in(cache, [self._contents], parts)
        return cache

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. A file already there is replaced whole or not at all."""
        storage.write(self._contents, Path(path).expanduser())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "CompressedContext":
        return cls(storage.read(Path(path).expanduser()))

    def __repr__(self) -> str:
        return (
            f"CompressedContext({self.num_tokens} tokens, {self.kept_fraction:.1%} kept, "
            f"{self.cache_bytes / 1e6:.1f} MB)"
        )
