"""Eviction at intervals while decoding."""

import copy
from dataclasses import dataclass
from typing import Any

from kvcomp import ContextView, LayerView, Press, Progress, ScorerPress, SizedPress, check_count
from presses._arguments import OtherwiseSized
from presses._wrappers import check_layerwise, check_repeatable, check_scorer, own_steps, replaces


@dataclass
class DecodingPress(OtherwiseSized):
    """Leave the prefill alone, and evict back to a target size at intervals while decoding.

    If `base_press` is a [`KeyRerotationPress`][presses.KeyRerotationPress], the position ids stay
    below `target_size` plus what is fed between two evictions, so the text can go on without end.

    Args:
        base_press: The press that chooses what to keep. Its own ratio is not used.
        compression_interval: The number of forward calls between two evictions.
        target_size: The number of tokens that each head keeps at an eviction.
        hidden_states_buffer_size: The number of earlier tokens whose queries `base_press` sees,
            beside those of the current call. For a built-in press, only those that it reads are
            stored.
    """

    base_press: Any
    compression_interval: int = 512
    target_size: int = 2048
    hidden_states_buffer_size: int = 256
    _queries_read = 0  # by itself; see `_needed_lookback`
    in_bulk = True
    takes_any_length = True
    _sized_by = "its budget, or use CompressionRatioDecodingPress"

    def __post_init__(self) -> None:
        if isinstance(self.base_press, ScorerPress):
            check_scorer(self, self.base_press, calls=["compress", "rank"])
        elif not self._base_finishes_decoding:
            check_layerwise(self, self.base_press)
        check_repeatable(self, self.base_press)
        self.base_press.resized()  # it must take a budget
        check_count("compression_interval", self.compression_interval, least=1)
        check_count("target_size", self.target_size, least=1)
        check_count("hidden_states_buffer_size", self.hidden_states_buffer_size)

    @property
    def budget(self) -> int | None:
        """Another name for `target_size`."""
        return self.target_size

    @budget.setter
    def budget(self, budget: int) -> None:
        check_count("budget", budget, least=1)
        self.target_size = budget

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> Press:
        if compression_ratio or budget is None:
            raise TypeError(
                f"{type(self).__name__} takes a budget. For a ratio, use "
                "CompressionRatioDecodingPress."
            )
        twin = copy.copy(self)
        twin.budget = budget
        return twin

    @property
    def decodes(self) -> bool:
        return True

    @property
    def differs_from_paper(self) -> str:  # type: ignore[override]
        """A scorer such as PyramidKV loses its budgets here, and must not pass for itself."""
        base = self.base_press
        has_budgets = isinstance(base, ScorerPress) and replaces(base, "quota", SizedPress)
        return "equal layers" if has_budgets else ""

    @property
    def lookback(self) -> int | None:
        full = self._full_lookback
        return None if full is None else _needed_lookback(self, full)

    @property
    def _full_lookback(self) -> int | None:
        return None if per_token_scorers(self) else self.hidden_states_buffer_size

    def target(self, seen: int) -> int:
        return self.target_size

    def compress(self, layer: LayerView) -> LayerView:
        return with_token_scores(self, layer)

    def due(self, progress: Progress) -> bool:
        return progress.calls >= self.compression_interval or progress.new >= self.target(
            progress.seen
        )

    def while_decoding(self, layer: LayerView) -> LayerView:
        target = self.target(max(1, layer.seen - layer.protected_count))
        layer = with_token_scores(self, layer)
        if layer.fits_in(target):
            return layer
        press = self.base_press.resized(budget=target)
        if isinstance(press, ScorerPress) and "compress" not in own_steps(press):
            # The same in each layer, whatever its own budgets.
            return layer.keep_top(press.rank(layer), target)
        return press.compress(layer)

    def finish_decoding(self, context: ContextView) -> None:
        self.base_press.finish_decoding(context)

    @property
    def has_finish_decoding(self) -> bool:
        return replaces(self, "finish_decoding", DecodingPress) or self._base_finishes_decoding

    @property
    def _base_finishes_decoding(self) -> bool:
        base = self.base_press
        return isinstance(base, Press) and base.has_finish_decoding and not base.decodes

    def position_ids_in_use(self, seen: int, decoding: bool) -> int | None:
        if not (decoding and self._base_finishes_decoding):
            return super().position_ids_in_use(seen, decoding)
        return self.base_press.resized(budget=self.target(seen)).position_ids_in_use(seen, False)


def per_token_scorers(press: Press) -> list[ScorerPress]:
    return [x for x in press.walk() if isinstance(x, ScorerPress) and x.per_token]


def with_token_scores(press: Press, layer: LayerView) -> LayerView:
    """Note the scores that need a token's input, while that is at hand."""
    for scorer in per_token_scorers(press):
        scorer.scores(layer)
    return layer


def _needed_lookback(press: Press, limit: int) -> int:
    """The earlier tokens that `press` and the presses inside it read, up to `limit`.

    A built-in press declares `_queries_read`: how many of the newest tokens' queries or hidden
    states its own code reads, apart from the presses inside it. Any other may read them all.
    """
    counts = [part.declared("_queries_read") for part in press.walk()]
    if None in counts:
        return limit
    return min(max(max(counts) - 1, 0), limit)  # the current call brings at least one token


def full_lookback(press: Press) -> int | None:
    """What a decoding press would ask for if its parts declared nothing."""
    return getattr(press, "_full_lookback", press.lookback)


def lookback_through(outer: Press, inner: Press) -> int | None:
    """That of `inner`, unless `outer` is of a subclass, which may read more queries."""
    return full_lookback(inner) if outer.declared("_queries_read") is None else inner.lookback
