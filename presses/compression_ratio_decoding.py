"""Eviction while decoding, to a share of all tokens so far."""

from dataclasses import dataclass

from kvcomp import Press, kept_count
from presses._checks import check_range
from presses.decoding import DecodingPress


@dataclass(init=False, repr=False)
class CompressionRatioDecodingPress(DecodingPress):
    """`DecodingPress` whose target grows with the tokens seen, evicted ones included."""

    target_compression_ratio: float = 0.5
    _queries_read = 0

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

    def __repr__(self) -> str:
        return (
            f"CompressionRatioDecodingPress({self.base_press!r}, {self.compression_interval}, "
            f"{self.hidden_states_buffer_size}, {self.target_compression_ratio})"
        )

    def target(self, seen: int) -> int:
        return kept_count(seen, self.target_compression_ratio)
