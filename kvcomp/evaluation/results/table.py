"""The summary table, for the terminal and for spreadsheets."""

import json
import re
from typing import Any

import pandas as pd

from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import CELL_COLUMNS, SETTING_COLUMNS
from kvcomp.evaluation.results.statistics import compare, summarize

_SIZES = ["kept_fraction", "cache_bytes", "cache_fraction"]
_TIMES = ["first_token_seconds", "seconds_per_token"]
_MEANS = ["kl_divergence", "top1_agreement", *_SIZES, *_TIMES]
# A spreadsheet may split a line at a semicolon, a tab or a line break, even within quotes.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[ \"]*[=+\-@])")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')


def summary(results: pd.DataFrame) -> pd.DataFrame:
    """A row per cell: its score, difference from the baseline, fidelity, size and cost."""
    cells = results.groupby(CELL_COLUMNS, dropna=False, sort=False)
    table = cells.size().rename("questions").reset_index()
    parts = [_renamed(summarize(results), "mean", "score")]
    if BASELINE in set(results["press"]):
        parts.append(_renamed(compare(results), "difference", "difference"))
    for part in parts:
        table = table.merge(part, on=CELL_COLUMNS, how="left")
    results = results.assign(cache_fraction=_cache_fractions(results))
    tasks = results.groupby([*CELL_COLUMNS, "task"], dropna=False, as_index=False)[_MEANS].mean()
    means = tasks.groupby(CELL_COLUMNS, dropna=False, as_index=False)[_MEANS].mean()
    table = table.merge(means, on=CELL_COLUMNS, how="left")
    return table.merge(cells["peak_memory_bytes"].max().reset_index(), on=CELL_COLUMNS, how="left")


def _cache_fractions(results: pd.DataFrame) -> pd.Series:
    """Each row's bytes, as a share of the baseline's on the same question."""
    whole = results["cache_bytes"].where(results["press"] == BASELINE)
    questions = [results[name] for name in (*SETTING_COLUMNS, "sample_id")]
    return results["cache_bytes"] / whole.groupby(questions).transform("max")


def _renamed(estimates: pd.DataFrame, old: str, new: str) -> pd.DataFrame:
    names = {old: new, "low": f"{new}_low", "high": f"{new}_high"}
    return estimates[[*CELL_COLUMNS, *names]].rename(columns=names)


def as_text(table: pd.DataFrame) -> str:
    """A `summary` as one block for each setting. Empty columns are left out.

    With bit widths the ratio no longer tells the size, so cells of equal bytes are put together.
    """
    blocks = []
    for setting, cells in table.groupby(SETTING_COLUMNS, sort=False):
        if cells["bits"].notna().any():
            cells = cells.sort_values("cache_fraction", ascending=False, kind="stable")
        else:
            cells = cells.drop(columns="cache_fraction")
        shown = pd.DataFrame(map(_shown, cells.to_dict("records")))
        shown = shown.loc[:, (shown != "").any()]
        blocks.append(f"{'  '.join(setting).strip()}\n{shown.to_string(index=False)}")
    return "\n\n".join(blocks)


def _shown(cell: dict[Any, Any]) -> dict[str, str]:
    def number(name: str, spec: str, scale: float = 1) -> str:
        return "" if pd.isna(cell.get(name)) else format(cell[name] * scale, spec)

    def interval(name: str, spec: str) -> str:
        mean, low, high = (number(name + end, spec, 100) for end in ("", "_low", "_high"))
        return f"{mean} [{low}, {high}]" if low else mean

    return {
        "press": cell["press"],
        "options": cell["press_options"],
        "ratio": number("ratio", "g"),
        "budget": number("budget", ".0f"),
        "bits": number("bits", ".0f"),
        "questions": number("questions", "d"),
        "score % [95%]": interval("score", ".1f"),
        "vs none [95%]": interval("difference", "+.1f"),
        "KL": number("kl_divergence", ".4f"),
        "top-1 %": number("top1_agreement", ".1f", 100),
        "kept %": number("kept_fraction", ".1f", 100),
        "cache MB": number("cache_bytes", ".2f", 1e-6),
        "cache %": number("cache_fraction", ".1f", 100),
        "first token ms": number("first_token_seconds", ".0f", 1e3),
        "ms/token": number("seconds_per_token", ".1f", 1e3),
        "peak MB": number("peak_memory_bytes", ".1f", 1e-6),
    }


def as_csv(table: pd.DataFrame) -> bytes:
    """UTF-8 with a byte-order mark, in which no text is a formula to a spreadsheet."""
    columns = [[_field(name), *_fields(column)] for name, column in table.items()]
    lines = "\r\n".join([*map(",".join, zip(*columns, strict=True)), ""])
    return lines.encode("utf-8-sig", errors="replace")


def _fields(column: pd.Series) -> list[str]:
    """Most texts recur in every cell, so each distinct one is converted once."""
    values = column.tolist()
    if pd.api.types.is_numeric_dtype(column):
        gaps = column.isna().tolist()
        return ["" if gap else str(value) for value, gap in zip(values, gaps, strict=True)]
    keys = list(map(repr, values)) if column.dtype == object else values  # a list has no hash
    fields = {key: _field(value) for key, value in dict(zip(keys, values, strict=True)).items()}
    return [fields[key] for key in keys]


def _field(value: Any) -> str:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return "" if pd.isna(value) else str(value)
    text = _FORMULA.sub(r"\1'", value).replace("\0", "\N{REPLACEMENT CHARACTER}")
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
