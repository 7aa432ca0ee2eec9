"""`load_results`: a results folder as a DataFrame."""

import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from kvcomp.evaluation.results import store
from kvcomp.evaluation.results.labels import BASELINE, differences

# Together, these name a cell.
SETTING_COLUMNS = ["model", "benchmark", "setting"]
CELL_COLUMNS = [*SETTING_COLUMNS, "press", "press_options", "ratio", "budget", "bits"]
COST_COLUMNS = ["first_token_seconds", "seconds_per_token", "peak_memory_bytes"]

_ROW_COLUMNS = [
    "task",
    "sample_id",
    "context_id",
    "question",
    "prediction",
    "references",
    "details",
    "score",
    "kl_divergence",
    "top1_agreement",
    "context_tokens",
    "kept_fraction",
    "cache_bytes",
    "peak_cache_bytes",
    "mean_cache_bytes",
    "evicts_while_decoding",
    "generated_tokens",
    "stop_reason",
]
_COLUMNS = [*CELL_COLUMNS, *_ROW_COLUMNS, *COST_COLUMNS, "seed", "query_aware", "cell_id", "config"]
_FLOATS = ["ratio", "budget", "bits", "score", "kl_divergence", "top1_agreement", "kept_fraction"]
# Types that can hold a missing value, whether no row has the field or only some do.
_DTYPES: dict[str, Any] = {
    **dict.fromkeys([*_FLOATS, *COST_COLUMNS], float),
    **dict.fromkeys(["peak_cache_bytes", "mean_cache_bytes", "generated_tokens"], float),
    "evicts_while_decoding": "boolean",
    "stop_reason": "string",
}


def load_results(path: str | os.PathLike[str]) -> pd.DataFrame:
    """One row per cell and question. The uncompressed baseline is `press == "none"`.

    The columns are listed in docs/results.md. A sweep that is still running can be loaded.
    """
    return as_frame(read_folder(Path(path).expanduser()))


def read_folder(folder: Path) -> store.Stored:
    if not (folder / store.RECORDS).is_dir():
        raise FileNotFoundError(
            f"There are no results in {folder}. Give the folder that a sweep had as `out`."
        )
    return store.read(folder)


def as_frame(stored: store.Stored) -> pd.DataFrame:
    pairs = list(stored.current_rows())
    described = _describe({cell["cell"]: cell for cell, _ in pairs})
    # An order that does not depend on which job wrote a row, or when.
    rows = [row for _, row in pairs]
    cells = _ranks(described, lambda key: _place(described[key]))
    samples = _ranks({row["sample_id"] for row in rows}, _natural)
    rows.sort(key=lambda row: cells[row["cell"]] * len(samples) + samples[row["sample_id"]])
    costs = [stored.costs.get((row["cell"], row["digest"]), {}) for row in rows]
    owners = [described[row["cell"]] for row in rows]
    sources = dict.fromkeys(_COLUMNS, owners)
    sources |= dict.fromkeys(_ROW_COLUMNS, rows) | dict.fromkeys(COST_COLUMNS, costs)
    columns = {name: [x.get(name) for x in source] for name, source in sources.items()}
    return pd.DataFrame(columns).astype(_DTYPES)


def _ranks(names: Iterable[str], key: Callable[[str], Any]) -> dict[str, int]:
    return {name: rank for rank, name in enumerate(sorted(names, key=key))}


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
            "bits": cell.get("bits"),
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
    size = cell["ratio"] or 0, -(cell["budget"] or 0), -(cell["bits"] or math.inf)
    return *setting, *press, *size, cell["cell_id"]


def _natural(text: str) -> list[Any]:
    """A key that puts "2" before "10"."""
    return [(len(x), x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]+)", text))]
