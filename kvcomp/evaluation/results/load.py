"""`load_results`: a results folder as a DataFrame."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kvcomp.evaluation.results import store
from kvcomp.evaluation.results.columns import (
    _OPTIONAL_TYPES,
    _ROW_TYPES,
    BATCH_THROUGHPUT,
    CELL_COLUMNS,
    COST_COLUMNS,
    SETTING_COLUMNS,
    SIZE_COLUMNS,
    STORED_TYPES,
)
from kvcomp.evaluation.results.names import BASELINE, QUANTIZED, differences

_SAMPLE_COLUMNS = ["task", "sample_id", "question", "references", "details", "own_prompts"]
_COLUMNS = [
    *CELL_COLUMNS,
    *("task", "sample_id", "context_id", "question", "prediction", "references", "details"),
    *(name for name in _ROW_TYPES if name not in ("context_id", "prediction", "reply")),
    *("no_effect", "own_prompts", *COST_COLUMNS),
    *("seed", "query_aware", "cell_id", "config", "reply"),
]
_OF_A_CELL = [*CELL_COLUMNS, "seed", "query_aware", "cell_id", "config"]
_NULLABLE = {pa.bool_(): pd.BooleanDtype()}
# Types that can hold a missing value, whether no row has the field or only some do.
_DTYPES: dict[str, Any] = {
    **dict.fromkeys([*SIZE_COLUMNS, "bits"], float),
    "evicts_while_decoding": "boolean",
    "rounds_long_answer": "boolean",
    "stop_reason": "string",
}


def load_results(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a results folder into a DataFrame, with one row for each cell and question.

    The rows of the uncompressed baseline have `press == "none"`. A sweep that is still running can
    be loaded. The manual's page on results lists the columns.
    """
    return as_frame(read_folder(Path(path).expanduser()))


def with_byte_columns(results: pd.DataFrame) -> pd.DataFrame:
    """A frame that was saved from an earlier release's results lacks these."""
    if not isinstance(results, pd.DataFrame):
        raise TypeError(f"Give the DataFrame of kvcomp.load_results; got {type(results).__name__}.")
    missing = [x for x in ("byte_fraction", "measured_byte_fraction") if x not in results]
    return results.assign(**dict.fromkeys(missing, math.nan)) if missing else results


def read_folder(folder: Path) -> store.Stored:
    if not (folder / store.RECORDS).is_dir():
        raise FileNotFoundError(
            f"There are no results in {folder}. Give the folder that a sweep had as `out`."
        )
    return store.read(folder, STORED_TYPES | dict.fromkeys(COST_COLUMNS, pa.float64()))


def as_frame(stored: store.Stored) -> pd.DataFrame:
    cell_ids, cell = store.codes(stored.rows["cell"])
    digests, sample = store.codes(stored.rows["digest"])
    samples = [_with_wording(stored.first_rows[digest]) for digest in digests]
    shown = np.flatnonzero(_is_current(stored))
    used, cell = np.unique(cell[shown], return_inverse=True)
    cells = list(_describe({cell_ids[x]: stored.cells[cell_ids[x]] for x in used}).values())

    # An order that does not depend on which job wrote a row, or when.
    cell_ranks = _ranks([_place(x) for x in cells])
    sample_ranks = _ranks([_natural(x["sample_id"]) for x in samples])
    order = np.lexsort((sample_ranks[sample[shown]], cell_ranks[cell]))
    shown, cell = shown[order], cell[order]
    optional = [x for x in _OPTIONAL_TYPES if stored.rows[x].null_count < len(stored.rows)]
    rows = stored.rows.select(["cell", "digest", "press_changed_nothing", *_ROW_TYPES, *optional])
    rows = rows.take(shown)

    columns = dict(rows.select(list(_ROW_TYPES)).to_pandas(types_mapper=_NULLABLE.get).items())
    if rows["reply"].null_count == len(rows):  # the texts are then held once
        columns["reply"] = columns["prediction"]
    else:
        columns["reply"] = columns["reply"].fillna(columns["prediction"])
    columns |= _repeated(cells, _OF_A_CELL, cell)
    columns |= _repeated(samples, _SAMPLE_COLUMNS, sample[shown])
    columns |= _costs(stored.costs, rows)
    columns["ended_in_reasoning"] = columns["ended_in_reasoning"].fillna(False).astype(bool)
    columns["differs_from_paper"] = columns["differs_from_paper"].fillna("")
    columns["no_effect"] = _no_effect(pd.DataFrame(columns, copy=False), rows)
    columns = {name: columns[name] for name in _COLUMNS} | _optional(rows, optional)
    columns |= _throughputs(stored, rows, columns["seconds_per_token"])
    return pd.DataFrame(columns, copy=False).astype(_DTYPES)


def _with_wording(sample: store.Record) -> store.Record:
    details = sample.get("details")
    return sample | {
        "own_prompts": isinstance(details, dict) and details.get("wording") == "kvcomp"
    }


def _no_effect(frame: pd.DataFrame, rows: pa.Table) -> pd.Series:
    """In words, that a row's press did nothing; and otherwise an empty text."""
    changed_nothing = rows["press_changed_nothing"].to_pandas(types_mapper=_NULLABLE.get)
    words = pd.Series("", index=frame.index)
    is_unknown = changed_nothing.isna() & ~frame["press"].isin([BASELINE, QUANTIZED])
    if is_unknown.any():
        words = words.mask(is_unknown & _saved_no_bytes(frame), "saved no bytes")
    idle = changed_nothing.fillna(False).astype(bool)
    words = words.mask(idle, "changed nothing")
    return words.mask(idle & frame["bits"].notna(), "did nothing beyond bits")


def _saved_no_bytes(frame: pd.DataFrame) -> pd.Series:
    """All that can be said of an earlier release's row, whose press may have edited entries."""
    while_decoding = ["peak_cache_bytes", "mean_cache_bytes"]
    own = frame[["kept_fraction", "cache_bytes", "generated_tokens", *while_decoding]].astype(float)
    questions = [frame[name] for name in (*SETTING_COLUMNS, "sample_id")]
    whole = own.where(frame["press"] == BASELINE, axis="index").groupby(questions).transform("max")
    holds_all = own >= whole
    # A float32 model's context takes half the bytes in a sweep over byte fractions.
    in_16_bits = frame["byte_fraction"].notna() & (frame["measured_byte_fraction"] >= 1)
    after_context = holds_all["kept_fraction"] & (holds_all["cache_bytes"] | in_16_bits)
    is_as_long = own["generated_tokens"].fillna(0) == whole["generated_tokens"].fillna(0)
    to_the_end = is_as_long & holds_all[while_decoding].all(axis="columns")
    return after_context & (to_the_end | ~frame["evicts_while_decoding"].isin([True]))


def _optional(rows: pa.Table, names: list[str]) -> dict[str, pd.Series]:
    columns = {}
    for name in names:
        if rows[name].type == pa.float64():
            columns[name] = rows[name].to_pandas()
        else:
            lists = [text and json.loads(text) for text in rows[name].to_pylist()]
            columns[name] = pd.Series(lists, dtype=object)
    if "log_likelihood" in columns:
        nats = -columns["log_likelihood"]
        columns["loss"] = nats / columns["scored_tokens"]
        columns["perplexity"] = np.exp(columns["loss"])
        columns["bits_per_byte"] = nats / math.log(2) / columns["scored_bytes"]
    return columns


def _throughputs(stored: store.Stored, rows: pa.Table, seconds: pd.Series) -> dict[str, pd.Series]:
    """At each batch size, and the best of those; without any, of one answer alone."""
    sizes = sorted({size for measured in stored.throughputs.values() for size in measured})
    if not sizes:
        return {"tokens_per_second": 1 / seconds} if seconds.notna().any() else {}
    keys = zip(rows["cell"].to_pylist(), rows["digest"].to_pylist(), strict=True)
    measured = [stored.throughputs.get(key, {}) for key in keys]
    by_size = pd.DataFrame(measured, columns=sizes, dtype=float)
    return {
        "tokens_per_second": by_size.max(axis="columns").fillna(1 / seconds),
        **{f"{BATCH_THROUGHPUT}{size}": by_size[size] for size in sizes},
    }


def _is_current(stored: store.Stored) -> np.ndarray:
    """For each row, whether its cell is known, and its sample has not been edited or removed."""
    cell_ids, cell = store.codes(stored.rows["cell"])
    digests, sample = store.codes(stored.rows["digest"])
    settings = [stored.cells.get(key, {}).get("setting") for key in cell_ids]
    found = np.zeros(len(cell), bool)
    for setting, listed in stored.samples.items():
        in_setting = np.array([x == setting for x in settings], bool)
        is_listed = [listed.get(stored.first_rows[x]["sample_id"]) == x for x in digests]
        found |= in_setting[cell] & np.array(is_listed, bool)[sample]
    return found


def _repeated(
    records: list[store.Record], names: list[str], indices: np.ndarray
) -> dict[str, pd.Series]:
    """Columns in which row i has the fields of `records[indices[i]]`."""
    distinct = pd.DataFrame({name: [x.get(name) for x in records] for name in names})
    return {name: distinct[name].take(indices).reset_index(drop=True) for name in names}


def _costs(costs: pa.Table, rows: pa.Table) -> dict[str, pd.Series]:
    keys = ["cell", "digest"]
    measured = costs.select([*keys, *COST_COLUMNS]).to_pandas().set_index(keys)
    found = measured.reindex(pd.MultiIndex.from_frame(rows.select(keys).to_pandas()))
    return {name: found[name].reset_index(drop=True) for name in COST_COLUMNS}


def _ranks(keys: list[Any]) -> np.ndarray:
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))


def _describe(cells: dict[str, store.Record]) -> dict[str, dict[str, Any]]:
    settings = differences(
        {
            cell["setting"]: ((cell["model"], cell["benchmark"]), _without_press(cell["config"]))
            for cell in cells.values()
        }
    )
    options = differences({key: (cell["press"], cell["options"]) for key, cell in cells.items()})
    return {
        key: {
            **{name: cell[name] for name in ("model", "benchmark", "press", "ratio", "budget")},
            **{name: cell["config"][name] for name in ("seed", "query_aware")},
            **{name: cell.get(name) for name in ("byte_fraction", "bits")},
            "setting": settings[cell["setting"]],
            "press_options": options[key],
            "cell_id": key,
            "config": cell["config"],
        }
        for key, cell in cells.items()
    }


def _without_press(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "press"}


def _place(cell: dict[str, Any]) -> tuple[Any, ...]:
    setting = cell["model"], cell["benchmark"], _natural(cell["setting"])
    press = cell["press"] != BASELINE, cell["press"], _natural(cell["press_options"])
    size = -(cell["byte_fraction"] or math.inf), cell["ratio"] or 0, -(cell["budget"] or 0)
    return *setting, *press, *size, -(cell["bits"] or math.inf), cell["cell_id"]


def _natural(text: str) -> list[Any]:
    """A key that puts "2" before "10"."""
    return [(len(x), x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]+)", text))]
