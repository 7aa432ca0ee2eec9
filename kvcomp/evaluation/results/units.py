"""How tables and plots show a column of numbers: its name, its unit, and which way is better."""

from dataclasses import dataclass

import pandas as pd

from kvcomp.evaluation.results.load import BATCH_THROUGHPUT, SIZE_COLUMNS
from kvcomp.evaluation.results.statistics import check_metric


@dataclass(frozen=True)
class Metric:
    column: str
    label: str
    scale: float = 1
    sign: int = 1  # -1 where less is better
    digits: int = 3  # after the point, in a table
    limits: tuple[float, float] | None = None  # of a plot's axis
    may_be_logarithmic: bool = False  # that axis, where a few values would flatten the rest
    significant: int = 0  # the least digits to show of a small value

    @property
    def is_size(self) -> bool:
        """A size follows from what was asked for, so there is nothing in it to test."""
        return self.column in _SIZES

    def text(self, value: float) -> str:
        return number_text(value, self.digits, self.significant)


_PERCENT = (-3, 103)
_KNOWN = [
    Metric("score", "Score (%)", 100, digits=1, limits=_PERCENT),
    Metric("normalized_accuracy", "Normalized accuracy (%)", 100, digits=1, limits=_PERCENT),
    Metric("top1_agreement", "Top-1 agreement (%)", 100, digits=1, limits=_PERCENT),
    Metric("kl_divergence", "KL divergence (nats)", sign=-1, significant=2),
    Metric("perplexity", "Perplexity", sign=-1, digits=2, may_be_logarithmic=True),
    Metric("loss", "Loss (nats per token)", sign=-1),
    Metric("bits_per_byte", "Bits per byte", sign=-1),
    Metric("evicted_attention", "Evicted attention (%)", 100, -1, digits=1),
    Metric("attention_error", "Attention error (%)", 100, -1, digits=1),
    Metric("first_token_seconds", "Time to first token (s)", sign=-1),
    Metric("seconds_per_token", "Time per token (ms)", 1e3, -1, digits=1),
    Metric("tokens_per_second", "Tokens per second", digits=1),
    Metric("peak_memory_bytes", "Peak memory (MB)", 1e-6, -1, digits=1),
    Metric("cache_bytes", "Cache after the context (MB)", 1e-6, -1, digits=2),
    Metric("peak_cache_bytes", "Cache at the answer's peak (MB)", 1e-6, -1, digits=2),
    Metric("mean_cache_bytes", "Mean cache during the answer (MB)", 1e-6, -1, digits=2),
    Metric("kept_fraction", "Share of entries kept", sign=-1),
    Metric("measured_byte_fraction", "Share of a 16-bit cache", sign=-1),
]
_DEFAULTS = ("score", "perplexity", "top1_agreement")
_SIZES = (
    *("cache_bytes", "peak_cache_bytes", "mean_cache_bytes", "peak_memory_bytes", "kept_fraction"),
    *("measured_byte_fraction", "found_budget", "found_ratio", "context_tokens", "bits"),
    *("scored_tokens", "scored_bytes", *SIZE_COLUMNS),
)
_LARGEST_IN_FULL = 1e9


def number_text(value: float, digits: int, significant: int = 0, sign: str = "") -> str:
    """With `digits` after the point, or with more where those would make a small value 0."""
    text = f"{value:{sign}.{digits}f}"
    if abs(value) >= _LARGEST_IN_FULL:
        return f"{value:{sign}.3g}"
    if value and len(text.replace(".", "").lstrip("+-0")) < max(significant, 1):
        return f"{value:{sign}#.{max(significant, 2)}g}"
    return text


def has_values(rows: pd.DataFrame, column: str) -> bool:
    return column in rows and bool(rows[column].notna().any())


def default_column(rows: pd.DataFrame) -> str:
    """The score; where no row has one, perplexity; and without that, top-1 agreement."""
    return next((column for column in _DEFAULTS if has_values(rows, column)), "score")


def described(column: str) -> Metric:
    """A column that the user added is shown as it is, and more is taken to be better."""
    if str(column).startswith(BATCH_THROUGHPUT):
        batch_size = column.removeprefix(BATCH_THROUGHPUT)
        return Metric(column, f"Tokens per second, batch of {batch_size}", digits=1)
    return next((x for x in _KNOWN if x.column == column), Metric(column, str(column)))


def metric_of(results: pd.DataFrame, column: str | None) -> Metric:
    """The metric that a user named, or the default one. Some row must have a value of it."""
    column = default_column(results) if column is None else column
    check_metric(results, column)
    if not has_values(results, column):
        raise ValueError(
            f"These results have no {column} to show as the metric. A score needs labels, "
            "fidelity needs fidelity=true, and times and peak memory need cost=true."
        )
    return described(column)
