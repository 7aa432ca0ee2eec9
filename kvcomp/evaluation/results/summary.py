"""A row for each cell, and the files that a sweep ends with."""

import json
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from kvcomp.evaluation.results import store
from kvcomp.evaluation.results import store as json_lines
from kvcomp.evaluation.results import tables as spreadsheet
from kvcomp.evaluation.results.columns import (
    CELL_COLUMNS,
    SETTING_COLUMNS,
    batch_columns,
    has_values,
    with_whole_batches,
)
from kvcomp.evaluation.results.comparison import (
    Answers,
    Comparison,
    further_comparisons,
    joined,
    on_same_questions,
    size_keys,
    with_compared_sizes,
)
from kvcomp.evaluation.results.load import load_results, with_byte_columns
from kvcomp.evaluation.results.names import BASELINE
from kvcomp.evaluation.results.statistics import means, paired_differences
from kvcomp.files import write_files

# ---- A row for each cell.

_SIZES = ["kept_fraction", "cache_bytes", "cache_fraction", "measured_byte_fraction"]
_TIMES = ["first_token_seconds", "seconds_per_token"]
_ANSWER_SIZES = ["peak_cache_bytes", "mean_cache_bytes", "compared_bytes", "measured_ratio"]
_LENGTHS = ["generated_tokens", "cut_off_fraction", "ended_in_reasoning"]
_MEANS = ["kl_divergence", "top1_agreement", *_SIZES, *_TIMES, *_ANSWER_SIZES, *_LENGTHS]
# A summary has these only if some row does.
_OPTIONAL_ESTIMATES = ["normalized_accuracy", "perplexity", "bits_per_byte"]
_OPTIONAL_MEANS = ["evicted_attention", "attention_error", "tokens_per_second"]


def summary(results: pd.DataFrame, note: str = "") -> pd.DataFrame:
    """A row per cell: its score, difference from the baseline, fidelity, size, cost and length.

    A cell that is left out has no numbers. The `note` joins those on each setting.
    """
    rows = with_compared_sizes(with_whole_batches(with_byte_columns(results)))
    rows = rows.assign(cut_off_fraction=_is_cut_off(rows))
    optional = [*_OPTIONAL_MEANS, *batch_columns(rows).values()]
    averaged = [*_MEANS, *(name for name in optional if has_values(rows, name))]
    estimated = ["score", *(name for name in _OPTIONAL_ESTIMATES if has_values(rows, name))]
    comparison = on_same_questions(rows)
    values, notes = _compared_values(rows, comparison, [*estimated, *averaged, "peak_memory_bytes"])
    rows = rows.assign(**values, questions=comparison.used)

    cells = rows.groupby(CELL_COLUMNS, dropna=False, sort=False, as_index=False)
    table = cells["questions"].sum()
    for metric in estimated:
        parts = [_renamed(means(rows, metric), "mean", metric)]
        if metric in ("score", "perplexity") and BASELINE in set(rows["press"]):
            name = "difference" if metric == "score" else f"{metric}_difference"
            parts.append(_renamed(paired_differences(rows, metric, BASELINE), "difference", name))
        for part in parts:
            table = table.merge(part, on=CELL_COLUMNS, how="left")
    tasks = rows.groupby([*CELL_COLUMNS, "task"], dropna=False, as_index=False)[averaged].mean()
    averages = tasks.groupby(CELL_COLUMNS, dropna=False, as_index=False)[averaged].mean()
    for part in (averages, cells[["peak_memory_bytes", "at_peak"]].max(), comparison.cells):
        table = table.merge(part, on=CELL_COLUMNS, how="left")
    settings = table[SETTING_COLUMNS].itertuples(index=False, name=None)
    own = [joined([x, note, *notes[key]]) for x, key in zip(table["notes"], settings, strict=True)]
    return table.assign(notes=own)


def _compared_values(
    rows: pd.DataFrame, comparison: Comparison, metrics: list[str]
) -> tuple[dict[str, pd.Series], dict[tuple[str, ...], list[str]]]:
    """The metrics where they are compared, and by setting, a note on those with gaps of their own.

    A metric may have failed on an answer, or been measured on only some of a cell's questions.
    """
    answers, values = Answers(rows), {}
    gaps: dict[tuple[int, int, int], list[str]] = defaultdict(list)
    for metric, column in rows.reindex(columns=metrics).astype(float).items():
        has = comparison.used & column.notna().to_numpy()
        values[str(metric)] = column.where(used := answers.shared(has))
        for setting in set(answers.setting[has & ~used]):
            counts = answers.counts(used)[setting], answers.counts(has)[setting]
            gaps[(setting, *counts)].append(str(metric))
    settings = list(rows[SETTING_COLUMNS].drop_duplicates().itertuples(index=False, name=None))
    notes = defaultdict(list)
    for (setting, shared, asked), names in gaps.items():
        on = f"on {shared} of {asked} questions" if shared < asked else f"on {asked} questions"
        notes[settings[setting]].append(f"{', '.join(names)} {on}, for the cells that have those")
    return values, notes


def _is_cut_off(results: pd.DataFrame) -> pd.Series:
    """1 for an answer that `max_new_tokens` ended, 0 for another, and NaN where it is not known."""
    reasons = results["stop_reason"]
    return reasons.isin(["max_new_tokens"]).astype(float).where(reasons.notna())


def _renamed(estimates: pd.DataFrame, old: str, new: str) -> pd.DataFrame:
    names = {old: new, "low": f"{new}_low", "high": f"{new}_high"}
    return estimates[[*CELL_COLUMNS, *names]].rename(columns=names)


# ---- Cells ranked against the others of their size.


def leaderboard(results: pd.DataFrame, note: str = "") -> pd.DataFrame:
    """The `summary`, with each cell's `rank` in its `group`.

    A group holds the cells of one size. Scores decide, and equal ones share a rank. In a setting
    without scores perplexity decides, and without that, KL divergence.
    """
    table = summary(results, note)
    keys = size_keys(table)
    size = list(keys.columns)
    merit = -table["kl_divergence"]
    for column, sign in (("perplexity", -1), ("score", 1)):  # the last that a setting has decides
        if column in table:
            measured = table[column].notna().groupby(keys["setting"]).transform("any")
            merit = merit.mask(measured, sign * table[column])
    # Rounded, as equal means may differ in their last digit.
    keys = keys.assign(demerit=-merit.round(12), kl_divergence=table["kl_divergence"])
    rank = keys.groupby(size, dropna=False)["demerit"].rank(method="min")
    table.insert(len(SETTING_COLUMNS), "rank", rank.where(keys["pressed"]).astype("Int64"))
    keys = keys.sort_values(list(keys.columns))
    competes = keys["pressed"] & ~table["is_left_out"][keys.index]
    group = (competes & ~keys.duplicated(size)).groupby(keys["setting"]).cumsum().where(competes)
    return table.loc[keys.index].assign(group=group.astype("Int64"))


# ---- The files that a sweep ends with. They are written again only if something has changed.

_FILES = ("predictions.csv", "summary.csv", "score.png")
_NOTE = ".summary.json"  # the last summary, with what it was made from and the files made with it
_NOTE_FORMAT = 2  # raise it when a summary's columns or statistics change


def sum_up(folder: Path) -> pd.DataFrame:
    """The folder's `summary`, with each `cell_id`, and after it those of the cells that it leaves
    out. The folder's files are brought up to date.
    """
    # Taken before reading, so that a row which arrives meanwhile makes the next command read again.
    sources = {"kvcomp": [version("kvcomp"), _NOTE_FORMAT], "records": _states(store.files(folder))}
    paths = [folder / name for name in _FILES]
    note = json_lines.as_object((folder / _NOTE).read_bytes()) if (folder / _NOTE).exists() else {}
    if note.get("sources") == sources and note.get("files") == _states(paths):
        return pd.DataFrame(note["summary"])

    from kvcomp.evaluation.results.plots import lines as overview  # matplotlib is slow to import

    results = load_results(folder)
    if results.empty:
        return results
    cells = summary(results)
    predictions = spreadsheet.as_csv(results.drop(columns="config"))
    contents = predictions, spreadsheet.as_csv(cells), overview.overview_png(cells)
    write_files(folder, dict(zip(_FILES, contents, strict=True)))
    ids = results.drop_duplicates("cell_id")[[*CELL_COLUMNS, "cell_id"]]
    cells = pd.concat([cells, *(summary(*x) for x in further_comparisons(results))])
    cells = cells.merge(ids, on=CELL_COLUMNS)
    note = {"sources": sources, "files": _states(paths), "summary": cells.to_dict("list")}
    write_files(folder, {_NOTE: json.dumps(note).encode()})
    return cells


def _states(paths: Iterable[Path]) -> dict[str, list[int]]:
    found = {path.name: path.stat() for path in paths if path.exists()}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}
