"""The size by which tables and plots compare a cell with the baseline."""

import math

import pandas as pd

from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import (
    CELL_COLUMNS,
    SETTING_COLUMNS,
    SIZE_COLUMNS,
    with_byte_columns,
)

REQUESTED_SIZE = [*SIZE_COLUMNS, "bits"]
_SAME_SIZE = 1.1  # rounding, protected tokens and bookkeeping stay below this


def with_compared_sizes(results: pd.DataFrame) -> pd.DataFrame:
    """The rows, each with its size and the baseline's at the same moment.

    That moment is the answer's peak for a cell that evicts while decoding, since it may have
    evicted nothing when the context ends. So it is for one that rounds, if most of its answers are
    longer than their contexts. For every other cell it is the context's end.

    Adds these columns, which are NaN where a row, or the baseline's, lacks the measurement:

    - `at_peak`: whether the cell is measured at its peak.
    - `compared_bytes`: `peak_cache_bytes` if so, and otherwise `cache_bytes`.
    - `baseline_bytes`: the same column of the baseline's row for that question.
    - `cache_fraction`: the first as a share of the second.
    - `measured_ratio`: the share removed, of the peak's bytes or else of the context's entries.
    """
    results = with_byte_columns(results)
    # A frame that was saved from older results may lack these columns.
    flags = ["evicts_while_decoding", "rounds_long_answer"]
    sizes = results.reindex(columns=[*flags, "peak_cache_bytes", "kept_fraction"])
    marked = sizes[flags].astype("boolean").fillna(False).astype(float)
    shares = marked.groupby([results[x] for x in CELL_COLUMNS], dropna=False).transform("mean")
    at_peak = (shares["evicts_while_decoding"] > 0) | (shares["rounds_long_answer"] > 0.5)

    def of_baseline(column: pd.Series) -> pd.Series:
        questions = [results[name] for name in (*SETTING_COLUMNS, "sample_id")]
        return column.where(results["press"] == BASELINE).groupby(questions).transform("max")

    peak, after_context = sizes["peak_cache_bytes"], results["cache_bytes"]
    own = peak.where(at_peak, after_context)
    baseline = of_baseline(peak).where(at_peak, of_baseline(after_context))
    fraction = own / baseline
    return results.assign(
        at_peak=at_peak,
        compared_bytes=own,
        baseline_bytes=baseline,
        cache_fraction=fraction,
        measured_ratio=1 - fraction.where(at_peak, sizes["kept_fraction"]),
    )


def held_sizes(results: pd.DataFrame) -> pd.DataFrame:
    """For each cell, its mean sizes, its `size_class`, and whether most peers are in that."""
    rows = with_compared_sizes(results)
    sizes = ["cache_fraction", "compared_bytes"]
    for keys in ([*CELL_COLUMNS, "task"], CELL_COLUMNS):  # tasks weigh the same, as in a summary
        rows = rows.groupby(keys, dropna=False, as_index=False)[sizes].mean()
    cells = rows.assign(size_class=size_classes(rows))
    peers = cells.groupby([*SETTING_COLUMNS, *REQUESTED_SIZE], dropna=False)["size_class"]
    return cells.assign(usual_size=cells["size_class"] == peers.transform(lambda x: x.mode()[0]))


def size_keys(cells: pd.DataFrame) -> pd.DataFrame:
    """Columns that are equal for the cells which compete, and that sort them from the largest.

    Such cells asked for one ratio, budget and bit width, and hold about the same bytes. Or they
    asked for one byte fraction, whatever their bits. Each setting's baseline comes first, alone.
    """
    return pd.DataFrame(
        {
            "setting": cells.groupby(SETTING_COLUMNS, sort=False).ngroup(),
            "pressed": cells["press"] != BASELINE,
            "byte_fraction": -cells["byte_fraction"],
            "ratio": cells["ratio"],
            "budget": -cells["budget"],
            "bits": -cells["bits"].where(cells["byte_fraction"].isna()).fillna(math.inf),
            "held": -size_classes(cells),
        }
    )


def size_classes(cells: pd.DataFrame) -> pd.Series:
    """For each cell, 0 if it is among the smallest that asked for its size, then 1, and so on.

    A class holds the cells with up to 10% more bytes than its smallest. A press may free less than
    it was asked to: one that evicts while decoding frees nothing in a short answer. No cell
    holds more than its byte fraction, so those that have one are all in class 0. A cell that is
    left out of the comparison has no size, and is in class -1.
    """
    classes, others = pd.Series(0, index=cells.index), cells[cells["byte_fraction"].isna()]
    classes = classes.mask(cells["compared_bytes"].isna(), -1)
    others = others.dropna(subset="compared_bytes")
    for _, peers in others.groupby([*SETTING_COLUMNS, *REQUESTED_SIZE], dropna=False):
        has_baseline = peers["cache_fraction"].notna().all()
        sizes = peers["cache_fraction" if has_baseline else "compared_bytes"].sort_values()
        number, smallest = 0, sizes.iloc[0]
        for index, size in sizes.items():
            if size > _SAME_SIZE * smallest:
                number, smallest = number + 1, size
            classes[index] = number
    return classes
