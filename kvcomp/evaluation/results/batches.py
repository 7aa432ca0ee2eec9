"""The columns that hold the tokens per second at each batch size."""

import pandas as pd

from kvcomp.evaluation.results.load import BATCH_THROUGHPUT, CELL_COLUMNS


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
