"""The base of presses that take their size from another press."""

from dataclasses import dataclass, replace
from typing import Any

from kvcomp import Press, ScorerPress


@dataclass
class ScorerWrapper(Press):
    """Reads and writes the inner scorer's `compression_ratio` and `budget`."""

    press: ScorerPress

    def __post_init__(self) -> None:
        if not isinstance(self.press, ScorerPress):
            raise TypeError(f"{type(self).__name__} wraps a ScorerPress; got {self.press!r}.")

    @property
    def compression_ratio(self) -> float:
        return self.press.compression_ratio

    @compression_ratio.setter
    def compression_ratio(self, ratio: float) -> None:
        self.press = self.press.resized(ratio)

    @property
    def budget(self) -> int | None:
        return self.press.budget

    def prepare(self, model: Any) -> None:
        self.press.prepare(model)

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> Press:
        return replace(self, press=self.press.resized(compression_ratio, budget))
