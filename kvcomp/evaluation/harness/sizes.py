"""What the caches of a run have really held."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from kvcomp.engine.request import Answer


@dataclass
class CacheSizes:
    """Sums over the contexts of one kind of request. A shared context counts once."""

    requests: int = 0
    contexts: int = 0
    context_tokens: int = 0
    kept_tokens: float = 0.0  # by the mean head
    cache_bytes: int = 0
    uncompressed_16_bit_bytes: int = 0
    peak_cache_bytes: int = 0  # the most of any request, with its question and its answer
    changed: Counter[str] = field(default_factory=Counter)  # requests, by task

    def add(self, answer: Answer, is_first_on_context: bool) -> None:
        self.requests += 1
        self.peak_cache_bytes = max(self.peak_cache_bytes, answer.peak_cache_bytes)
        if is_first_on_context:
            context = answer.context
            self.contexts += 1
            self.context_tokens += context.length
            self.kept_tokens += context.kept_fraction * context.length
            self.cache_bytes += context.cache_bytes
            self.uncompressed_16_bit_bytes += context.uncompressed_16_bit_bytes

    def describe(self) -> dict[str, Any]:
        """For the results file, under the names of a sweep's columns."""
        return {
            "requests": self.requests,
            "contexts": self.contexts,
            "context_tokens": self.context_tokens / self.contexts,
            "kept_fraction": self.kept_tokens / self.context_tokens,
            "cache_bytes": self.cache_bytes / self.contexts,
            "measured_byte_fraction": self.cache_bytes / self.uncompressed_16_bit_bytes,
            "peak_cache_bytes": self.peak_cache_bytes,
            "changed_requests": dict(self.changed),
        }
