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
    BATCH_THROUGHPUT,
    COLUMNS,
    COST_COLUMNS,
    SETTING_COLUMNS,
    STORED_TYPES,
    Column,
)
from kvcomp.evaluation.results.names import BASELINE, CODEC_OPTIONS, PROTECT, QUANTIZED, differences

_NULLABLE = {pa.bool_(): pd.BooleanDtype()}


def load_results(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a results folder into a DataFrame, with one row for each cell and question.

    The rows of the uncompressed baseline have `press == "none"`. A sweep that is still running can
    be loaded. The manual's page on results lists the columns.

    The rows of one question share their `references` and `details`, so copy those before you
    change them.
    """
    return as_frame(read_folder(Path(path).expanduser()))


def read_folder(folder: Path) -> store.Stored:
    if not (folder / store.RECORDS).is_dir():
        raise FileNotFoundError(
            f"There are no results in {folder}. Give the folder that a sweep had as `out`."
        )
    return store.read(folder, STORED_TYPES | {x.name: x.type for x in _from("cost")})


def as_frame(stored: store.Stored) -> pd.DataFrame:
    """The current rows, in an order that does not depend on which job wrote a row, or when."""
    cell_ids, cell = store.codes(stored.rows["cell"])
    digests, sample = store.codes(stored.rows["digest"])
    samples = [_with_wording(stored.first_rows[digest]) for digest in digests]
    shown = np.flatnonzero(_is_current(stored))
    used, cell = np.unique(cell[shown], return_inverse=True)
    cells = _cell_fields({cell_ids[x]: stored.cells[cell_ids[x]] for x in used})

    cell_ranks = _ranks([_place(x) for x in cells])
    sample_ranks = _ranks([_natural(x["sample_id"]) for x in samples])
    order = np.lexsort((sample_ranks[sample[shown]], cell_ranks[cell]))
    shown, cell = shown[order], cell[order]
    is_empty = {x.name for x in _from("row") if stored.rows[x.name].null_count == len(stored.rows)}
    present = [x for x in _from("row") if not (x.optional and x.name in is_empty)]
    rows = stored.rows.select(
        ["cell", "digest", "press_changed_nothing", *(x.name for x in present)]
    )
    rows = rows.take(shown)

    values = {column.name: _series(rows, column) for column in present}
    # Where no reply differs from its prediction, the texts are held once.
    predictions = values["prediction"]
    values["reply"] = predictions if "reply" in is_empty else values["reply"].fillna(predictions)
    values |= _repeated(cells, _from("cell"), cell)
    values |= _repeated(samples, _from("sample"), sample[shown])
    values |= _costs(stored.costs, rows)
    values["no_effect"] = _no_effect(pd.DataFrame(values, copy=False), rows)
    values |= _losses(values)
    values = {column.name: values[column.name] for column in COLUMNS if column.name in values}
    values |= _throughputs(stored, rows, values["seconds_per_token"])
    dtypes = {x.name: x.dtype for x in COLUMNS if x.dtype and x.name in values}
    return pd.DataFrame(values, copy=False).astype(dtypes)


def _from(source: str) -> list[Column]:
    return [column for column in COLUMNS if column.source == source]


def _series(rows: pa.Table, column: Column) -> pd.Series:
    if column.is_json:
        texts = rows[column.name].to_pylist()
        return pd.Series([text and json.loads(text) for text in texts], dtype=object)
    values = rows.select([column.name]).to_pandas(types_mapper=_NULLABLE.get)[column.name]
    return values if column.default is None else values.fillna(column.default)


def _with_wording(sample: store.Record) -> store.Record:
    details = sample.get("details")
    return sample | {
        "own_prompts": isinstance(details, dict) and details.get("wording") == "kvcomp"
    }


def _no_effect(frame: pd.DataFrame, rows: pa.Table) -> pd.Series:
    """In words, that a row's press did nothing; and otherwise an empty text.

    "changed nothing" means that it evicted, rounded and edited nothing, and "did nothing beyond
    bits" the same in a cell that `bits` rounded. "saved no bytes" is for rows without that flag.
    "read no fewer bytes" is for a selector, whose index may cost all that it saves.
    """
    changed_nothing = rows["press_changed_nothing"].to_pandas(types_mapper=_NULLABLE.get)
    words = pd.Series("", index=frame.index)
    is_unknown = changed_nothing.isna() & ~frame["press"].isin([BASELINE, QUANTIZED])
    if is_unknown.any():
        words = words.mask(is_unknown & _saved_no_bytes(frame), "saved no bytes")
    words = words.mask(
        frame["selects"].astype(bool) & (frame["read_fraction"] >= 1), "read no fewer bytes"
    )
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


def _losses(values: dict[str, pd.Series]) -> dict[str, pd.Series]:
    """Of each row's scored text alone."""
    if "log_likelihood" not in values:
        return {}
    nats = -values["log_likelihood"]
    loss = nats / values["scored_tokens"]
    bits_per_byte = nats / math.log(2) / values["scored_bytes"]
    return {"loss": loss, "perplexity": np.exp(loss), "bits_per_byte": bits_per_byte}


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
    records: list[store.Record], columns: list[Column], indices: np.ndarray
) -> dict[str, pd.Series]:
    """Columns in which row i has the fields of `records[indices[i]]`."""
    names = [column.name for column in columns]
    distinct = pd.DataFrame({name: [x.get(name) for x in records] for name in names})
    return {name: distinct[name].take(indices).reset_index(drop=True) for name in names}


def _costs(costs: pa.Table, rows: pa.Table) -> dict[str, pd.Series]:
    keys = ["cell", "digest"]
    measured = costs.select([*keys, *COST_COLUMNS]).to_pandas().set_index(keys)
    found = measured.reindex(pd.MultiIndex.from_frame(rows.select(keys).to_pandas()))
    return {name: found[name].reset_index(drop=True) for name in COST_COLUMNS}


def _ranks(keys: list[Any]) -> np.ndarray:
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))


def _cell_fields(cells: dict[str, store.Record]) -> list[dict[str, Any]]:
    """The columns of each cell. Its setting and options name what tells it from the others."""
    settings = differences(
        {
            cell["setting"]: ((cell["model"], cell["benchmark"]), _without_press(cell["config"]))
            for cell in cells.values()
        }
    )
    options = differences({key: (cell["press"], cell["options"]) for key, cell in cells.items()})
    return [
        {
            **{name: cell[name] for name in ("model", "benchmark", "press", "ratio", "budget")},
            **{name: cell["config"][name] for name in ("seed", "query_aware")},
            **{name: cell.get(name) for name in ("byte_fraction", "target_read_fraction", "bits")},
            **{name: cell.get(name) or "" for name in CODEC_OPTIONS},
            "turn_by_turn": cell["config"].get("turn_by_turn", False),
            "setting": settings[cell["setting"]],
            "press_options": _with_wrappers(options[key], cell),
            "cell_id": key,
            "config": cell["config"],
        }
        for key, cell in cells.items()
    ]


def _with_wrappers(options: str, cell: store.Record) -> str:
    """Protection and codecs are named last, and also where all cells of a press have the same."""
    given = {PROTECT: cell["options"].get(PROTECT)} | {x: cell.get(x) for x in CODEC_OPTIONS}
    last = [f"{name}={value}" for name, value in given.items() if value]
    return " ".join([*(x for x in options.split(" ") if x not in last), *last]).strip()


def _without_press(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "press"}


def _place(cell: dict[str, Any]) -> tuple[Any, ...]:
    setting = cell["model"], cell["benchmark"], _natural(cell["setting"])
    press = cell["press"] != BASELINE, cell["press"], _natural(cell["press_options"])
    shares = (-(cell[name] or math.inf) for name in ("byte_fraction", "target_read_fraction"))
    size = *shares, cell["ratio"] or 0, -(cell["budget"] or 0)
    return *setting, *press, *size, -(cell["bits"] or math.inf), cell["cell_id"]


def _natural(text: str) -> list[Any]:
    """A key that puts "2" before "10"."""
    return [(len(x), x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]+)", text))]
