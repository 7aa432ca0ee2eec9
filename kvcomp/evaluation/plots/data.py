"""From rows of results to the points of a plot."""

from dataclasses import dataclass

import pandas as pd

from kvcomp.evaluation.results.labels import BASELINE, fraction_text
from kvcomp.evaluation.results.load import CELL_COLUMNS, SETTING_COLUMNS, with_byte_columns
from kvcomp.evaluation.results.sizes import REQUESTED_SIZE, size_classes, with_compared_sizes
from kvcomp.evaluation.results.statistics import check_columns, summarize

PEAK_MARK = " (peak)"
_LENGTH_OPTIONS = r"benchmark\.(lengths|depths)=\S+ ?"


@dataclass(frozen=True)
class Metric:
    column: str
    label: str
    scale: float = 1
    sign: int = 1  # -1 where less is better

    @property
    def limits(self) -> tuple[float, float] | None:
        return (-3, 103) if self.label.endswith("(%)") else None


_METRICS = [
    Metric("score", "Score (%)", 100),
    Metric("top1_agreement", "Top-1 agreement (%)", 100),
    Metric("kl_divergence", "KL divergence (nats)", sign=-1),
    Metric("first_token_seconds", "Time to first token (s)", sign=-1),
    Metric("seconds_per_token", "Time per token (ms)", 1e3, -1),
    Metric("peak_memory_bytes", "Peak memory (MB)", 1e-6, -1),
    Metric("cache_bytes", "Cache after the context (MB)", 1e-6, -1),
    Metric("peak_cache_bytes", "Cache at the answer's peak (MB)", 1e-6, -1),
    Metric("mean_cache_bytes", "Mean cache during the answer (MB)", 1e-6, -1),
]


def metric_of(results: pd.DataFrame, column: str | None) -> Metric:
    """By default the score, or top-1 agreement where nothing has a label."""
    check_columns(results, column or "score")
    if column is None:
        unlabelled = results["score"].isna().all() and results["top1_agreement"].notna().any()
        column = "top1_agreement" if unlabelled else "score"
    if results[column].isna().all():
        raise ValueError(
            f"These results have no {column}. A score needs labels, fidelity needs fidelity=true, "
            "and times and peak memory need cost=true."
        )
    return next((x for x in _METRICS if x.column == column), Metric(column, column))


def check_one_setting(results: pd.DataFrame) -> None:
    check_columns(with_byte_columns(results), *CELL_COLUMNS)
    settings = results[SETTING_COLUMNS].drop_duplicates().to_numpy()
    if len(settings) == 0:
        raise ValueError("There are no rows to plot.")
    if len(settings) > 1:
        names = "; ".join(" ".join(setting).strip() for setting in settings)
        raise ValueError(
            f"A plot shows one setting, and these rows have {len(settings)}: {names}. "
            f"Choose rows by {', '.join(SETTING_COLUMNS)}."
        )


def across_lengths(results: pd.DataFrame) -> pd.DataFrame:
    """Settings that differ only in their lengths or depths, as one."""
    results = with_byte_columns(results)
    check_columns(results, "setting")
    setting = results["setting"].str.replace(_LENGTH_OPTIONS, "", regex=True).str.strip()
    return results.assign(setting=setting)


def estimates(results: pd.DataFrame, metric: Metric, *by: str) -> pd.DataFrame:
    """`summarize`, in the metric's unit, with each cell's `name` and `size`."""
    table = summarize(results, metric.column, by=by)
    table[["mean", "low", "high"]] *= metric.scale
    return named(table)


def named(cells: pd.DataFrame) -> pd.DataFrame:
    """With the `name` that a press has at all its sizes, its `size`, and both as a `label`."""

    def setting(column: str) -> pd.Series:
        return cells[column].map(lambda x: f" {column}={x:.10g}" if x > 0 else "").astype(str)

    name = (cells["press"] + " " + cells["press_options"]).str.strip() + setting("bits")
    share = cells["byte_fraction"].map(
        lambda x: f" byte_fraction={fraction_text(x)}" if x > 0 else ""
    )
    size = setting("ratio") + setting("budget") + share.astype(str)
    return cells.assign(name=name, size=size.str.strip(), label=name + size)


def has_byte_axis(cells: pd.DataFrame) -> bool:
    """Whether any has a byte fraction, and all can be placed by their measured one."""
    measured = cells["measured_byte_fraction"].notna() & ~cells["at_peak"]
    return bool(cells["byte_fraction"].notna().any() and measured.all())


def with_peaks_marked(cells: pd.DataFrame, at_peak: pd.Series) -> pd.DataFrame:
    """With a mark after the `name` of each cell that is placed by its peak."""
    return cells.assign(name=cells["name"].mask(at_peak, cells["name"] + PEAK_MARK))


def held_sizes(results: pd.DataFrame) -> pd.DataFrame:
    """For each cell, its `size_class`, and a `size_mark` unless most of its peers are in that."""
    rows = with_compared_sizes(results)
    sizes = ["cache_fraction", "compared_bytes"]
    for keys in ([*CELL_COLUMNS, "task"], CELL_COLUMNS):  # tasks weigh the same, as in a summary
        rows = rows.groupby(keys, dropna=False, as_index=False)[sizes].mean()
    cells = rows.assign(size_class=size_classes(rows))
    usual = cells.groupby(REQUESTED_SIZE, dropna=False)["size_class"].transform(
        lambda x: x.mode()[0]
    )
    marks = cells["compared_bytes"].map(lambda x: f" (holds {x / 1e6:.3g} MB)")
    return cells.assign(size_mark=marks.where(cells["size_class"] != usual, ""))


def split(cells: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The baseline's rows, and the others."""
    is_baseline = cells["press"] == BASELINE
    return cells[is_baseline], cells[~is_baseline]


def best_first(cells: pd.DataFrame, column: str, sign: int = 1, among: str = "size") -> list[str]:
    """Names, by their mean lead over the cells of each size, as some may lack the harder sizes."""
    lead = cells[column] - cells.groupby(among)[column].transform("mean")
    means = (sign * lead).groupby(cells["name"], sort=False).mean().round(12)
    return list(means.sort_values(ascending=False, kind="stable").index)
