"""From rows of results to the points of a plot."""

import pandas as pd

from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import (
    CELL_COLUMNS,
    SETTING_COLUMNS,
    SIZE_COLUMNS,
    with_byte_columns,
)
from kvcomp.evaluation.results.names import named
from kvcomp.evaluation.results.statistics import check_columns, means
from kvcomp.evaluation.results.units import Metric

PEAK_MARK = " (peak)"
_LENGTH_OPTIONS = r"benchmark\.(lengths|depths)=\S+ ?"


def check_one_setting(results: pd.DataFrame) -> None:
    check_columns(with_byte_columns(results), *CELL_COLUMNS, "task", "sample_id", "context_id")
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
    """The means of a comparison's rows, in the metric's unit, with each `name` and `size`."""
    table = means(results, metric.column, by)
    table[["mean", "low", "high"]] *= metric.scale
    return named(table)


def has_byte_axis(cells: pd.DataFrame) -> bool:
    """Whether any has a byte fraction, and all can be placed by their measured one."""
    measured = cells["measured_byte_fraction"].notna() & ~cells["at_peak"]
    return bool(cells["byte_fraction"].notna().any() and measured.all())


def with_peaks_marked(cells: pd.DataFrame, at_peak: pd.Series) -> pd.DataFrame:
    """With a mark after the `name` of each cell that is placed by its peak."""
    return cells.assign(name=cells["name"].mask(at_peak, cells["name"] + PEAK_MARK))


def sizes_in_order(cells: pd.DataFrame) -> list[str]:
    """The distinct sizes of named cells, from the largest."""
    return list(cells.sort_values(SIZE_COLUMNS, ascending=[True, False, False])["size"].unique())


def split(cells: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The baseline's rows, and the others."""
    is_baseline = cells["press"] == BASELINE
    return cells[is_baseline], cells[~is_baseline]


def best_first(
    cells: pd.DataFrame, column: str, sign: int = 1, among: str = "size", key: str = "variant"
) -> list[str]:
    """Presses, by their mean lead over the cells of each size, as some may lack the harder ones."""
    lead = cells[column] - cells.groupby(among)[column].transform("mean")
    leads = (sign * lead).groupby(cells[key], sort=False).mean().round(12)
    return list(leads.sort_values(ascending=False, kind="stable").index)
