"""The columns of results: where each comes from, how a cell's rows are joined, and how it is shown.

Loading, the summary, the tables, the plots and the report all read `COLUMNS`. To add a column, give
it an entry there, and put its value into the row where a job measures it.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

# Together, these name a cell.
SETTING_COLUMNS = ["model", "benchmark", "setting"]
# What a press was asked to keep, or to read.
SIZE_COLUMNS = ["ratio", "budget", "byte_fraction", "target_read_fraction"]
PRESS_COLUMNS = ["press", "press_options", *SIZE_COLUMNS, "bits"]
CELL_COLUMNS = [*SETTING_COLUMNS, *PRESS_COLUMNS]
# What columns that were added later hold for a row that is older than they are.
_LATER: dict[str, Any] = {"target_read_fraction": np.nan, "read_fraction": np.nan, "selects": False}
_LATER |= {"key_codec": "", "value_codec": "", "turn_by_turn": False}
BATCH_THROUGHPUT = "tokens_per_second_batch_"  # and the batch size: a column for each one measured
MAJORITY_VOTE = "majority_vote"  # like pass@k, it is worked out from repeats when it is named

_TEXT, _FLOAT, _INT, _BOOL = pa.large_string(), pa.float64(), pa.int64(), pa.bool_()
_LARGEST_IN_FULL = 1e9


@dataclass(frozen=True)
class Printed:
    """A column in the table that a sweep prints, and in the leaderboard."""

    heading: str
    scale: float = 1
    digits: int = 1  # after the point
    significant: int = 0  # the least digits to show of a small value
    interval: bool = False
    hides_zeros: bool = False  # the column is left out if it holds nothing else


@dataclass(frozen=True)
class Pooled:
    """A metric of all the scored text together, which no mean of its rows' values would give."""

    length: str  # the column whose total divides the total nats
    from_rate: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Column:
    name: str
    # The kind of record that holds it, or the step that works it out.
    source: Literal["cell", "sample", "row", "cost", "throughput", "loading", "summary", "user"]
    type: pa.DataType | None = None  # in the store

    # In the DataFrame of `load_results`
    optional: bool = False  # the DataFrame and the summary have it only if some row does
    default: Any = None  # for a row that lacks it
    dtype: Any = None  # where the one that follows from its values would vary
    is_json: bool = False  # a list, which is stored as text

    # In a cell's summary. An "interval" is a mean with its confidence interval.
    summary: Literal["mean", "interval", "max"] | None = None
    pooled: Pooled | None = None
    difference_of: str | None = None  # it is that column's paired difference from the baseline
    is_share: bool = False  # its values lie between 0 and 1
    is_size: bool = False  # it follows from what was asked for, so there is nothing to test
    printed: Printed | None = None

    # In plots and in a paper's table
    label: str = ""  # with its unit; by default, the name
    scale: float = 1  # from the stored value to that unit
    digits: int = 3
    significant: int = 0
    sign: int = 1  # -1 where less is better
    axis: Literal["linear", "percent", "log"] = "linear"  # "log" only where the range is wide

    def text(self, value: float) -> str:
        """Of a value that is in the label's unit."""
        return number_text(value, self.digits, self.significant)


# What several entries share.
_ACCURACY: dict[str, Any] = {"scale": 100, "digits": 1, "is_share": True, "axis": "percent"}
_DIAGNOSTIC: dict[str, Any] = {"scale": 100, "digits": 1, "sign": -1, "summary": "mean"}
_CACHE: dict[str, Any] = {"scale": 1e-6, "digits": 2, "sign": -1, "is_size": True}

# In the order of the DataFrame.
# fmt: off
COLUMNS = [
    Column("model", "cell"),
    Column("benchmark", "cell"),
    Column("setting", "cell"),
    Column("press", "cell"),
    Column("press_options", "cell"),
    Column("ratio", "cell", dtype=float, is_size=True),
    Column("budget", "cell", dtype=float, is_size=True),
    Column("byte_fraction", "cell", dtype=float, is_size=True),
    Column("target_read_fraction", "cell", dtype=float, is_size=True),
    Column("bits", "cell", dtype=float, is_size=True),
    Column("key_codec", "cell"),
    Column("value_codec", "cell"),

    # The question and the answer
    Column("task", "sample"),
    Column("sample_id", "sample"),
    Column("context_id", "row", _TEXT),
    Column("question", "sample"),
    Column("prediction", "row", _TEXT),
    Column("references", "sample"),
    Column("details", "sample"),
    Column("score", "row", _FLOAT, label="Score (%)", **_ACCURACY,
           summary="interval", printed=Printed("score % [95%]", 100, interval=True)),
    Column("kl_divergence", "row", _FLOAT, label="KL divergence (nats)", significant=2, sign=-1,
           summary="mean", printed=Printed("KL", digits=4, significant=2)),
    Column("top1_agreement", "row", _FLOAT, label="Top-1 agreement (%)", **_ACCURACY,
           summary="mean", printed=Printed("top-1 %", 100)),

    # The cache, and the answer's length
    Column("context_tokens", "row", _INT, label="Context (tokens)", is_size=True),
    Column("kept_fraction", "row", _FLOAT, label="Share of entries kept", sign=-1, is_share=True,
           is_size=True, summary="mean", printed=Printed("kept %", 100)),
    Column("cache_bytes", "row", _INT, label="Cache after the context (MB)", **_CACHE,
           summary="mean"),
    Column("peak_cache_bytes", "row", _FLOAT, label="Cache at its peak (MB)", **_CACHE,
           summary="mean"),
    Column("mean_cache_bytes", "row", _FLOAT, label="Mean cache during the answer (MB)", **_CACHE,
           summary="mean"),
    Column("evicts_while_decoding", "row", _BOOL),
    Column("rounds_long_answer", "row", _BOOL),
    Column("generated_tokens", "row", _FLOAT, label="Answer (tokens)", summary="mean"),
    Column("stop_reason", "row", _TEXT, dtype="string"),
    Column("measured_byte_fraction", "row", _FLOAT, label="Share of a 16-bit cache", sign=-1,
           is_size=True, summary="mean"),
    Column("found_budget", "row", _FLOAT, label="Budget found (tokens)", is_size=True),
    Column("found_ratio", "row", _FLOAT, label="Ratio found", is_size=True),
    Column("read_fraction", "row", _FLOAT, label="Share of a 16-bit cache read", sign=-1,
           is_size=True, summary="mean"),
    Column("found_read_budget", "row", _FLOAT, label="Selector's budget (tokens)", is_size=True,
           summary="mean"),
    Column("selects", "row", _BOOL, default=False, dtype=bool, summary="max"),
    Column("device_bytes", "row", _FLOAT, label="Context on the device (MB)", **_CACHE,
           summary="mean"),
    Column("host_bytes", "row", _FLOAT, label="Context in host memory (MB)", **_CACHE,
           summary="mean", printed=Printed("on host MB", 1e-6, 2, hides_zeros=True)),

    # Remarks
    Column("ended_in_reasoning", "row", _BOOL, default=False, dtype=bool,
           label="Share that ended in reasoning",
           summary="mean", printed=Printed("ended in reasoning %", 100, hides_zeros=True)),
    Column("differs_from_paper", "row", _TEXT, default=""),
    Column("no_effect", "loading"),
    Column("own_prompts", "sample"),

    # Cost
    Column("first_token_seconds", "cost", _FLOAT, label="Time to first token (s)", sign=-1,
           summary="mean", printed=Printed("first token ms", 1e3, digits=0)),
    Column("seconds_per_token", "cost", _FLOAT, label="Time per token (ms)", scale=1e3, digits=1,
           sign=-1, summary="mean", printed=Printed("ms/token", 1e3)),
    Column("peak_memory_bytes", "cost", _FLOAT, label="Peak memory (MB)", scale=1e-6, digits=1,
           sign=-1, is_size=True, summary="max", printed=Printed("peak MB", 1e-6)),

    Column("seed", "cell"),
    Column("query_aware", "cell"),
    Column("turn_by_turn", "cell"),
    Column("cell_id", "cell"),
    Column("config", "cell"),
    Column("reply", "row", _TEXT),

    # Likelihoods, diagnostics and speeds, which only some sweeps measure
    Column("normalized_accuracy", "row", _FLOAT, optional=True, label="Normalized accuracy (%)",
           **_ACCURACY, summary="interval",
           printed=Printed("normalized % [95%]", 100, interval=True)),
    Column("choice_log_likelihoods", "row", _TEXT, optional=True, is_json=True),
    Column("log_likelihood", "row", _FLOAT, optional=True, label="Log-likelihood (nats)"),
    Column("scored_tokens", "row", _FLOAT, optional=True, label="Scored tokens", is_size=True),
    Column("scored_bytes", "row", _FLOAT, optional=True, label="Scored bytes", is_size=True),
    Column("evicted_attention", "row", _FLOAT, optional=True, label="Evicted attention (%)",
           **_DIAGNOSTIC, is_share=True, printed=Printed("evicted attention %", 100)),
    Column("attention_error", "row", _FLOAT, optional=True, label="Attention error (%)",
           **_DIAGNOSTIC, printed=Printed("attention error %", 100)),
    Column("evicted_attention_by_head", "row", _TEXT, optional=True, is_json=True),
    Column("attention_error_by_head", "row", _TEXT, optional=True, is_json=True),
    Column("loss", "loading", optional=True, label="Loss (nats per token)", sign=-1,
           pooled=Pooled("scored_tokens", lambda nats: nats)),
    Column("perplexity", "loading", optional=True, label="Perplexity", digits=2, sign=-1,
           axis="log", pooled=Pooled("scored_tokens", np.exp),
           summary="interval", printed=Printed("perplexity [95%]", digits=2, interval=True)),
    Column("bits_per_byte", "loading", optional=True, label="Bits per byte", sign=-1,
           pooled=Pooled("scored_bytes", lambda nats: nats / math.log(2)),
           summary="interval", printed=Printed("bits/byte", digits=3)),
    Column("tokens_per_second", "throughput", _FLOAT, optional=True, label="Tokens per second",
           digits=1, summary="mean", printed=Printed("tokens/s")),

    # Only in a summary
    Column("difference", "summary", difference_of="score",
           printed=Printed("vs none [95%]", 100, interval=True)),
    Column("perplexity_difference", "summary", difference_of="perplexity",
           printed=Printed("perplexity vs none [95%]", digits=2, interval=True)),
    Column("compared_bytes", "summary", summary="mean", printed=Printed("cache MB", 1e-6, 2)),
    Column("cache_fraction", "summary", summary="mean", printed=Printed("cache %", 100)),
    Column("at_peak", "summary", printed=Printed("cache measured")),
    Column("measured_ratio", "summary", summary="mean"),
    Column("cut_off_fraction", "summary", summary="mean"),
]
# fmt: on

_BY_NAME = {column.name: replace(column, label=column.label or column.name) for column in COLUMNS}
COST_COLUMNS = [column.name for column in COLUMNS if column.source == "cost"]
# What a row stores beside its keys and the fields of its sample. The flag loads as `no_effect`.
STORED_TYPES = {x.name: x.type for x in COLUMNS if x.source == "row"} | {
    "press_changed_nothing": _BOOL
}


def column_named(name: str) -> Column:
    """A column that the user added is shown as it is, and more is taken to be better."""
    if (size := _batch_size(name)) is not None:
        best = _BY_NAME["tokens_per_second"]
        printed = Printed(f"tokens/s, batch {size}")
        return replace(best, name=name, label=f"{best.label}, batch of {size}", printed=printed)
    if name == MAJORITY_VOTE or k_of_pass_at(name):
        label = "Majority vote" if name == MAJORITY_VOTE else name
        return Column(name, "summary", label=f"{label} (%)", **_ACCURACY)
    return _BY_NAME.get(name) or Column(name, "user", label=str(name))


def k_of_pass_at(name: Any) -> int | None:
    found = re.fullmatch("pass@([1-9][0-9]*)", str(name))
    return int(found[1]) if found else None


def columns_of(frame: pd.DataFrame, order: Sequence[str]) -> list[Column]:
    """The entries of `COLUMNS` that a frame has, and its batch sizes.

    They come in that `order`, where `BATCH_THROUGHPUT` stands for all the batch sizes. Those that
    it does not name come last.
    """
    names = [name for name in _BY_NAME if name in frame] + list(batch_columns(frame).values())

    def place(name: str) -> int:
        name = BATCH_THROUGHPUT if name.startswith(BATCH_THROUGHPUT) else name
        return order.index(name) if name in order else len(order)

    return [column_named(name) for name in sorted(names, key=place)]


def default_metric(rows: pd.DataFrame) -> Column:
    """The score; where no row has one, perplexity; and without that, top-1 agreement."""
    names = (name for name in ("score", "perplexity", "top1_agreement") if has_values(rows, name))
    return column_named(next(names, "score"))


def chosen_metric(results: pd.DataFrame, name: str | None) -> Column:
    """The metric that a user named, or the default one. Some row must have a value of it."""
    name = default_metric(results).name if name is None else name
    check_metric(results, name)
    if not has_values(results, name):
        raise ValueError(
            f"These results have no {name} to show as the metric. A score needs labels, "
            "fidelity needs fidelity=true, and times and peak memory need cost=true."
        )
    return column_named(name)


def has_values(rows: pd.DataFrame, name: str) -> bool:
    return name in rows and bool(rows[name].notna().any())


def number_text(value: float, digits: int, significant: int = 0, sign: str = "") -> str:
    """With `digits` after the point, or with more where those would make a small value 0."""
    text = f"{value:{sign}.{digits}f}"
    if abs(value) >= _LARGEST_IN_FULL:
        return f"{value:{sign}.3g}"
    if value and len(text.replace(".", "").lstrip("+-0")) < max(significant, 1):
        return f"{value:{sign}#.{max(significant, 2)}g}"
    return text


def batch_columns(results: pd.DataFrame) -> dict[int, str]:
    """The names of the speeds by their batch size, from the smallest."""
    sizes = ((_batch_size(name), name) for name in results.columns)
    return dict(sorted((size, name) for size, name in sizes if size is not None))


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


def _batch_size(name: str) -> int | None:
    size = str(name).removeprefix(BATCH_THROUGHPUT)
    return int(size) if size != str(name) and size.isdecimal() else None


def with_later_columns(results: Any) -> Any:
    """For a public function's `results`, which may be a frame that was saved without them."""
    if not isinstance(results, pd.DataFrame):
        return results
    return results.assign(**{name: x for name, x in _LATER.items() if name not in results})


def check_results(results: pd.DataFrame, needed: Iterable[str] = ()) -> None:
    """Raise unless these are rows that name their cell and question, and have those columns."""
    if not isinstance(results, pd.DataFrame):
        raise TypeError(f"Give the DataFrame of kvcomp.load_results; got {type(results).__name__}.")
    for name in (*needed, *CELL_COLUMNS, "task", "sample_id", "context_id"):
        if name not in results:
            columns = ", ".join(map(str, results.columns))
            raise ValueError(f"The results have no column {name!r}. Their columns: {columns}.")


def check_metric(results: pd.DataFrame, metric: str) -> None:
    if isinstance(metric, list | set | dict):
        raise TypeError(f"metric must be the name of one column; got {metric!r}.")
    if metric not in results:
        columns = ", ".join(map(str, results.select_dtypes("number").columns))
        raise ValueError(
            f"The results have no column {metric!r} to take as the metric. "
            f"Their columns of numbers: {columns}. With repeats, there are also {MAJORITY_VOTE} "
            "and pass@1, pass@2 and so on."
        )
    if not pd.api.types.is_numeric_dtype(results[metric]):
        raise ValueError(f"The metric must be a column of numbers, and {metric!r} is not.")
