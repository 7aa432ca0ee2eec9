"""The rows of a `datasets.Dataset` or a DataFrame, with the values that JSONL would give.

Its libraries are slow to import, so this module is imported only when such data is read.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd

from kvcomp.evaluation.data.rows import DataRow, named_cells, without_added_nulls
from kvcomp.prompt.messages import without_nulls


def object_rows(table: Any, name: str) -> Iterator[DataRow]:
    if isinstance(table, pd.DataFrame):
        return _frame_rows(table, name)
    if isinstance(table, datasets.Dataset):
        return _dataset_rows(table, name)
    if isinstance(table, datasets.DatasetDict):
        raise ValueError(f"Choose one split of {name}, as in data[split]: {list(table)}.")
    if isinstance(table, datasets.IterableDataset | datasets.IterableDatasetDict):
        raise ValueError(
            f"kvcomp reads all rows before it draws some, and {name} may have no end. "
            "Take some of one split: datasets.Dataset.from_list(list(data.take(1000)))."
        )
    raise ValueError(
        "benchmark.path must be a file, a folder, a pattern such as 'docs/*.txt', a "
        f"datasets.Dataset or a DataFrame; got {type(table).__name__}."
    )


def saved_rows(folder: Path) -> Iterator[DataRow]:
    """The rows of a folder that `save_to_disk` wrote."""
    try:
        saved = datasets.load_from_disk(str(folder))
    except Exception as error:  # its errors share no base class
        raise ValueError(f"`datasets` could not load {folder}: {error}") from error
    if isinstance(saved, datasets.DatasetDict):
        if len(saved) != 1:
            paths = ", ".join(str(folder / split) for split in saved)
            raise ValueError(f"{folder} holds several splits. Set benchmark.path to one: {paths}.")
        [saved] = saved.values()
    return _dataset_rows(saved, str(folder))


def _dataset_rows(dataset: datasets.Dataset, name: str) -> Iterator[DataRow]:
    # A format such as "torch" only changes the values' types, but a transform makes the rows.
    is_made = dataset.format["type"] == "custom"
    rows = [
        DataRow(f"{name}, row {index + 1} (index {index})", _plain(fields))
        for index, fields in enumerate(dataset if is_made else dataset.with_format(None))
    ]
    return iter(rows if is_made else without_added_nulls(rows, dataset.features.arrow_schema))


def _frame_rows(frame: pd.DataFrame, name: str) -> Iterator[DataRow]:
    labels = frame.index.tolist()
    if levels := [x for x in frame.index.names if x is not None and x not in frame.columns]:
        frame = frame.reset_index(levels)  # after `set_index("id")`, that is still a column
    names = list(map(str, frame.columns))
    columns = [column.array for _, column in frame.items()]  # each keeps its own type
    for number, (label, *values) in enumerate(zip(labels, *columns, strict=True), 1):
        yield DataRow(f"{name}, row {number} (index {label!r})", named_cells(names, _plain(values)))


def _plain(value: Any) -> Any:
    """With Python's own types at every depth, and None for each kind of missing value."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray) and value.ndim:  # as pandas holds a list that came from Arrow
        return without_nulls([_plain(item) for item in value])
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    if isinstance(value, np.floating):
        return float(str(value))  # 0.1 in 32 bits is 0.1, and not 0.10000000149
    if isinstance(value, np.datetime64):
        return pd.Timestamp(value)
    return value.item() if isinstance(value, np.generic | np.ndarray) else value
