"""The columns of results: how each is stored, averaged and shown."""

from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

# Together, these name a cell.
SETTING_COLUMNS = ["model", "benchmark", "setting"]
SIZE_COLUMNS = ["ratio", "budget", "byte_fraction"]  # what a press was asked to keep
CELL_COLUMNS = [*SETTING_COLUMNS, "press", "press_options", *SIZE_COLUMNS, "bits"]
COST_COLUMNS = ["first_token_seconds", "seconds_per_token", "peak_memory_bytes"]
BATCH_THROUGHPUT = "tokens_per_second_batch_"  # and the batch size: a column for each one measured
_ROW_TYPES = {
    "context_id": pa.large_string(),
    "prediction": pa.large_string(),
    "reply": pa.large_string(),
    "score": pa.float64(),
    "kl_divergence": pa.float64(),
    "top1_agreement": pa.float64(),
    "context_tokens": pa.int64(),
    "kept_fraction": pa.float64(),
    "cache_bytes": pa.int64(),
    "peak_cache_bytes": pa.float64(),
    "mean_cache_bytes": pa.float64(),
    "evicts_while_decoding": pa.bool_(),
    "rounds_long_answer": pa.bool_(),
    "generated_tokens": pa.float64(),
    "stop_reason": pa.large_string(),
    "measured_byte_fraction": pa.float64(),
    "found_budget": pa.float64(),
    "found_ratio": pa.float64(),
    "ended_in_reasoning": pa.bool_(),
    "differs_from_paper": pa.large_string(),
}
# A frame has these only if some row does. The texts among them hold JSON lists.
_OPTIONAL_TYPES = {
    "normalized_accuracy": pa.float64(),
    "choice_log_likelihoods": pa.large_string(),
    "log_likelihood": pa.float64(),
    "scored_tokens": pa.float64(),
    "scored_bytes": pa.float64(),
    "evicted_attention": pa.float64(),
    "attention_error": pa.float64(),
    "evicted_attention_by_head": pa.large_string(),
    "attention_error_by_head": pa.large_string(),
}
# What a row stores beside its keys and the fields of its sample.
STORED_TYPES = _ROW_TYPES | _OPTIONAL_TYPES | {"press_changed_nothing": pa.bool_()}


# ---- How tables and plots show a column of numbers: its name, its unit, and which way is better.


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


# ---- The columns that hold the tokens per second at each batch size.


def batch_columns(results: pd.DataFrame) -> dict[int, str]:
    """Their names by the batch size, from the smallest."""
    names = [name for name in results.columns if str(name).startswith(BATCH_THROUGHPUT)]
    sizes = {name: name.removeprefix(BATCH_THROUGHPUT) for name in names}
    return dict(sorted((int(size), name) for name, size in sizes.items() if size.isdecimal()))


def with_whole_batches(results: pd.DataFrame) -> pd.DataFrame:
    """The rows, in which a cell keeps a batch size only if it fitted all its measured contexts.

    A large batch may fit only with the short contexts, and a mean over those would flatter it.
    """
    speeds = results[list(batch_columns(results).values())]
    if speeds.empty:
        return results
    lacking = speeds.isna().mul(speeds.notna().any(axis="columns"), axis="index")
    cells = lacking.groupby([results[name] for name in CELL_COLUMNS], dropna=False)
    return results.assign(**speeds.mask(cells.transform("any")))


def check_metric(results: pd.DataFrame, metric: str) -> None:
    if isinstance(metric, list | set | dict):
        raise TypeError(f"metric must be the name of one column; got {metric!r}.")
    if metric not in results:
        columns = ", ".join(map(str, results.select_dtypes("number").columns))
        raise ValueError(
            f"The results have no column {metric!r} to take as the metric. "
            f"Their columns of numbers: {columns}."
        )
    if not pd.api.types.is_numeric_dtype(results[metric]):
        raise ValueError(f"The metric must be a column of numbers, and {metric!r} is not.")


def check_columns(results: pd.DataFrame, *names: str) -> None:
    for name in names:
        if name not in results:
            columns = ", ".join(map(str, results.columns))
            raise ValueError(f"The results have no column {name!r}. Their columns: {columns}.")
