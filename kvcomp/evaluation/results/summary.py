"""A row for each cell: the summary, the leaderboard, and the files that a sweep ends with."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from kvcomp.evaluation.results import store
from kvcomp.evaluation.results.columns import (
    CELL_COLUMNS,
    COLUMNS,
    SETTING_COLUMNS,
    column_named,
    columns_of,
    has_values,
    with_whole_batches,
)
from kvcomp.evaluation.results.comparison import (
    Answers,
    Comparison,
    further_comparisons,
    on_same_questions,
    size_keys,
    with_compared_sizes,
)
from kvcomp.evaluation.results.load import load_results
from kvcomp.evaluation.results.names import BASELINE, joined
from kvcomp.evaluation.results.statistics import means, paired_differences
from kvcomp.evaluation.results.tables import as_csv
from kvcomp.files import write_files

# The order of the means in summary.csv. One that is not named here comes after them.
_ORDER = (
    *("kl_divergence", "top1_agreement", "kept_fraction", "cache_bytes", "cache_fraction"),
    *("measured_byte_fraction", "first_token_seconds", "seconds_per_token", "peak_cache_bytes"),
    *("mean_cache_bytes", "compared_bytes", "measured_ratio", "generated_tokens"),
    *("cut_off_fraction", "ended_in_reasoning", "read_fraction", "device_bytes", "host_bytes"),
)
_RANKED_BY = ("score", "perplexity", "kl_divergence")  # the first of these that a setting has
_FILES = ("predictions.csv", "summary.csv", "score.png")
_CACHE = ".summary.json"  # the last summary, with what it was made from and the files made with it


def summary(results: pd.DataFrame, note: str = "") -> pd.DataFrame:
    """A row per cell: its score, difference from the baseline, fidelity, size, cost and length.

    A cell that is left out has no numbers. The `note` joins those on each setting.
    """
    rows = with_compared_sizes(with_whole_batches(results))
    rows = rows.assign(cut_off_fraction=_is_cut_off(rows))
    columns = [x for x in columns_of(rows, _ORDER) if not x.optional or has_values(rows, x.name)]
    estimated, averaged, highest = (
        [x.name for x in columns if x.summary == how] for how in ("interval", "mean", "max")
    )
    comparison = on_same_questions(rows)
    values, notes = _compared_values(rows, comparison, [*estimated, *averaged, *highest])
    rows = rows.assign(**values, questions=comparison.used)

    cells = rows.groupby(CELL_COLUMNS, dropna=False, sort=False, as_index=False)
    tasks = rows.groupby([*CELL_COLUMNS, "task"], dropna=False, as_index=False)[averaged].mean()
    table = cells["questions"].sum()
    for part in (
        *(part for metric in estimated for part in _estimates(rows, metric)),
        tasks.groupby(CELL_COLUMNS, dropna=False, as_index=False)[averaged].mean(),
        cells[[*highest, "at_peak"]].max(),
        comparison.cells,
    ):
        table = table.merge(part, on=CELL_COLUMNS, how="left")
    settings = table[SETTING_COLUMNS].itertuples(index=False, name=None)
    own = [joined([x, note, *notes[key]]) for x, key in zip(table["notes"], settings, strict=True)]
    return table.assign(notes=own)


def _estimates(rows: pd.DataFrame, metric: str) -> Iterator[pd.DataFrame]:
    """Each cell's mean and, if that is a column, its difference from the baseline."""

    def renamed(estimates: pd.DataFrame, old: str, new: str) -> pd.DataFrame:
        names = {old: new, "low": f"{new}_low", "high": f"{new}_high"}
        return estimates[[*CELL_COLUMNS, *names]].rename(columns=names)

    yield renamed(means(rows, metric), "mean", metric)
    for column in COLUMNS:
        if column.difference_of == metric and BASELINE in set(rows["press"]):
            yield renamed(paired_differences(rows, metric, BASELINE), "difference", column.name)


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


def leaderboard(results: pd.DataFrame, note: str = "") -> pd.DataFrame:
    """The `summary`, with each cell's `rank` in its `group`.

    A group holds the cells of one size. Scores decide, and equal ones share a rank. In a setting
    without scores perplexity decides, and without that, KL divergence.
    """
    table = summary(results, note)
    keys = size_keys(table)
    size = list(keys.columns)
    merit = pd.Series(math.nan, index=table.index)
    for name in reversed(_RANKED_BY):
        if name in table:
            measured = table[name].notna().groupby(keys["setting"]).transform("any")
            merit = merit.mask(measured, column_named(name).sign * table[name])
    # Rounded, as equal means may differ in their last digit.
    keys = keys.assign(demerit=-merit.round(12), kl_divergence=table["kl_divergence"])
    rank = keys.groupby(size, dropna=False)["demerit"].rank(method="min")
    table.insert(len(SETTING_COLUMNS), "rank", rank.where(keys["pressed"]).astype("Int64"))
    keys = keys.sort_values(list(keys.columns))
    competes = keys["pressed"] & ~table["is_left_out"][keys.index]
    group = (competes & ~keys.duplicated(size)).groupby(keys["setting"]).cumsum().where(competes)
    return table.loc[keys.index].assign(group=group.astype("Int64"))


def sum_up(folder: Path) -> pd.DataFrame:
    """Bring the folder's files up to date, and return its `summary`, with each `cell_id`.

    The summaries of the cells that it leaves out follow it. Nothing is read or written again unless
    something has changed.
    """
    # Taken before reading, so that a row which arrives meanwhile makes the next command read again.
    sources = {
        "kvcomp": version("kvcomp"),
        "columns": [column.name for column in COLUMNS],
        "records": _states(store.files(folder)),
    }
    paths = [folder / name for name in _FILES]
    last = store.as_object((folder / _CACHE).read_bytes()) if (folder / _CACHE).exists() else {}
    if last.get("sources") == sources and last.get("files") == _states(paths):
        return pd.DataFrame(last["summary"])

    # matplotlib is slow to import.
    from kvcomp.evaluation.results.plots.lines import overview_png

    results = load_results(folder)
    if results.empty:
        return results
    cells = summary(results)
    contents = as_csv(results.drop(columns="config")), as_csv(cells), overview_png(cells)
    write_files(folder, dict(zip(_FILES, contents, strict=True)))
    ids = results.drop_duplicates("cell_id")[[*CELL_COLUMNS, "cell_id"]]
    cells = pd.concat([cells, *(summary(*x) for x in further_comparisons(results))])
    cells = cells.merge(ids, on=CELL_COLUMNS)
    last = {"sources": sources, "files": _states(paths), "summary": cells.to_dict("list")}
    write_files(folder, {_CACHE: json.dumps(last).encode()})
    return cells


def _states(paths: Iterable[Path]) -> dict[str, list[int]]:
    found = {path.name: path.stat() for path in paths if path.exists()}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}
