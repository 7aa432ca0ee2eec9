"""Eviction while decoding, to a share of all tokens so far."""

import copy
from dataclasses import dataclass

from kvcomp import Press, kept_count
from presses._arguments import check_range
from presses.decoding import DecodingPress


@dataclass(init=False, repr=False)
class CompressionRatioDecodingPress(DecodingPress):
    """Evict at intervals while decoding, down to a share of all the tokens seen so far.

    The other arguments are those of [`DecodingPress`][presses.DecodingPress].

    Args:
        target_compression_ratio: The share to remove of all tokens, evicted ones included.
    """

    target_compression_ratio: float = 0.5
    _queries_read = 0
    in_bulk = True
    _sized_by = "its compression_ratio, or use DecodingPress"
    budget = None  # type: ignore[override]

    def __init__(
        self,
        base_press: Press,
        compression_interval: int = 512,
        hidden_states_buffer_size: int = 256,
        target_compression_ratio: float = 0.5,
    ) -> None:
        super().__init__(base_press, compression_interval, 1, hidden_states_buffer_size)
        check_range("target_compression_ratio", target_compression_ratio, 0, 0.999999)
        self.target_compression_ratio = target_compression_ratio

    @property
    def compression_ratio(self) -> float:
        """Another name for `target_compression_ratio`."""
        return self.target_compression_ratio

    @compression_ratio.setter
    def compression_ratio(self, ratio: float) -> None:
        check_range("compression_ratio", ratio, 0, 0.999999)
        self.target_compression_ratio = ratio

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> Press:
        if budget is not None:
            raise TypeError(
                f"{type(self).__name__} takes a ratio. For a budget, use DecodingPress."
            )
        twin = copy.copy(self)
        twin.compression_ratio = compression_ratio
        return twin

    def __repr__(self) -> str:
        return (
            f"CompressionRatioDecodingPress({self.base_press!r}, {self.compression_interval}, "
            f"{self.hidden_states_buffer_size}, {self.target_compression_ratio})"
        )

    def target(self, seen: int) -> int:
        return kept_count(seen, self.target_compression_ratio)
