"""Which cells are compared: on the same questions, at the same size, and with their remarks.

Every table and plot begins here. So none shows two means of different questions, or a name that
claims more than was run.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kvcomp.evaluation.results.columns import (
    CELL_COLUMNS,
    SETTING_COLUMNS,
    SIZE_COLUMNS,
    check_results,
)
from kvcomp.evaluation.results.names import BASELINE, flatten, joined, named

OWN_PROMPTS = "prompts worded by kvcomp"
_LEAST_SHARE = 0.9  # of its questions, that a comparison keeps for the sake of further cells
_SAME_SIZE = 1.1  # rounding, protected tokens and bookkeeping stay below this
_REQUESTED_SIZE = [*SIZE_COLUMNS, "bits"]


@dataclass(frozen=True)
class Comparison:
    rows: pd.DataFrame  # those that are compared
    used: np.ndarray  # which of the given rows these are
    # A line for each cell that has the metric, with the questions that it has `answered`, whether
    # it `is_left_out`, the `remarks` on it, and the `notes` on all the cells of its setting.
    cells: pd.DataFrame


def on_same_questions(
    results: pd.DataFrame,
    metric: str | None = None,
    *,
    by: Sequence[str] = (),
    within: Sequence[str] = (),
    against: str | None = None,
) -> Comparison:
    """Of the rows that have the metric; if a press is given to compare `against`, on its questions.

    A cell that is left out is still compared in those groups of `by` in which it lacks nothing.
    """
    answers = Answers(results, within)
    has = np.ones(len(results), bool) if metric is None else results[metric].notna().to_numpy()
    offered = has
    if against is not None:
        theirs = answers.question[has & (results["press"] == against).to_numpy(bool)]
        offered = has & np.isin(answers.question, theirs)
    overall = answers.shared(offered)
    used = answers.shared(offered, _codes(results, by)) if by else overall

    numbers, first = np.unique(answers.cell, return_index=True)
    answered, compared = (
        np.bincount(answers.cell[x], minlength=len(numbers)) for x in (has, overall)
    )
    asked, shared = (answers.counts(x)[answers.setting[first]] for x in (has, overall))
    is_left_out = compared == 0
    described = overall | (has & is_left_out[answers.cell])
    of_presses = _remarks_on_presses(results, answers.cell, described)
    own_prompts = set(answers.setting[has & _flags(results, "own_prompts")])
    remarks, notes = [], []
    for cell, setting in zip(numbers, answers.setting[first], strict=True):
        lacks = f"answered only {answered[cell]} of {asked[cell]} questions"
        is_short = compared[cell] < shared[cell] and answered[cell] < asked[cell]
        remarks.append(joined([*of_presses.get(cell, ()), lacks * bool(is_short)]))
        fewer = f"on {shared[cell]} of {asked[cell]} questions" * bool(shared[cell] < asked[cell])
        notes.append(joined([OWN_PROMPTS * (setting in own_prompts), fewer]))
    cells = results[CELL_COLUMNS].iloc[first]
    cells = cells.assign(answered=answered, is_left_out=is_left_out, remarks=remarks, notes=notes)
    rows = results if used.all() else results[used]
    return Comparison(rows, used, cells[answered > 0].reset_index(drop=True))


class Answers:
    """Which cell has answered which question. Each setting is compared by itself, as is each
    group of the columns `within`.
    """

    def __init__(self, results: pd.DataFrame, within: Sequence[str] = ()) -> None:
        self.setting, self.cell = _codes(results, SETTING_COLUMNS), _codes(results, CELL_COLUMNS)
        self.question = _codes(results, [*SETTING_COLUMNS, *within, "sample_id"])
        self._task = _codes(results, ["task"])
        self._is_press = (results["press"] != BASELINE).to_numpy(bool)
        self._groups = _places(_codes(results, [*SETTING_COLUMNS, *within]))

    def shared(self, has: np.ndarray, parts: np.ndarray | None = None) -> np.ndarray:
        """Of the rows that `has` marks, those to compare.

        A cell that lacks too many questions is left out, but for those of the `parts`, such as
        tasks, in which it lacks none.
        """
        used = np.zeros(len(has), bool)
        for places in self._groups:
            if len(places := places[has[places]]):
                used[places] = self._shared(places, None if parts is None else parts[places])
        return used

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """For each setting, how many questions these rows have."""
        settings = np.full(self.question.max(initial=0) + 1, -1)
        settings[self.question[rows]] = self.setting[rows]
        return np.bincount(settings[settings >= 0], minlength=self.setting.max(initial=0) + 1)

    def _shared(self, places: np.ndarray, parts: np.ndarray | None) -> np.ndarray:
        cell, question = (pd.factorize(x[places])[0] for x in (self.cell, self.question))
        answered = np.zeros((cell.max() + 1, question.max() + 1), bool)
        answered[cell, question] = True
        if answered.all():
            return np.ones(len(places), bool)
        is_press, tasks = np.zeros(len(answered), bool), np.zeros(answered.shape[1], int)
        is_press[cell], tasks[question] = self._is_press[places], self._task[places]
        is_kept, common = _common_questions(answered, is_press, tasks)
        used = is_kept[cell] & common[question]
        for own in [] if parts is None or is_kept.all() else _places(parts):
            wanted = np.zeros_like(common)
            wanted[question[own[used[own]]]] = True
            is_whole = answered[:, wanted].sum(1) == wanted.sum()
            used[own] |= is_whole[cell[own]] & wanted[question[own]]
        return used


def _common_questions(
    answered: np.ndarray, is_press: np.ndarray, tasks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From `[cells, questions]`: the cells to compare, and the questions that they all have.

    The press with most answers sets the questions. The other cells join it, the fullest first, as
    long as nine in ten of those are left, and some of each task.
    """
    common = answered[np.argmax(answered.sum(1) * is_press)]
    least, task_count = _LEAST_SHARE * common.sum(), len(set(tasks[common]))
    is_kept = np.zeros(len(answered), bool)
    for cell in np.argsort(-(answered & common).sum(1), kind="stable"):
        left = common & answered[cell]
        if left.sum() >= least and len(np.unique(tasks[left])) == task_count:
            is_kept[cell], common = True, left
    return is_kept, common


def check_one_row_each(results: pd.DataFrame) -> None:
    """Names tell cells apart only within a folder. So rows of two folders may look alike."""
    if (twice := results.duplicated([*CELL_COLUMNS, "sample_id"])).any():
        row = results[twice.to_numpy()].iloc[0]
        raise ValueError(
            f"The press {row['press']} has several rows for the question {row['sample_id']} in "
            "one setting, so different runs would pass for one. To join folders, copy their "
            "records/*.jsonl into one, and load that. To pool settings, such as seeds, give their "
            "rows different values of sample_id."
        )


def further_comparisons(results: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, str]]:
    """For the cells that are left out: all rows of their questions, with a note that says so."""
    answers, everything = Answers(results), np.ones(len(results), bool)
    waiting = ~np.isin(answers.cell, answers.cell[answers.shared(everything)])
    while waiting.any():
        own = answers.cell == np.bincount(answers.cell[waiting]).argmax()
        asked = np.isin(answers.question, answers.question[own])
        joining = np.isin(answers.cell, answers.cell[answers.shared(asked)])
        name = named(results[own][:1])["full_name"].iloc[0]
        yield results[asked & joining], f"only the questions that {name} answered"
        waiting &= ~(own | joining)


def _remarks_on_presses(
    results: pd.DataFrame, cells: np.ndarray, described: np.ndarray
) -> dict[int, list[str]]:
    """By cell. What holds for only some of its questions says for how many."""
    found: dict[int, list[str]] = {}
    totals = np.bincount(cells[described])
    for column in ("differs_from_paper", "no_effect"):
        if column not in results:
            continue
        has_text = described & (results[column].notna() & (results[column] != "")).to_numpy(bool)
        texts = pd.DataFrame({"cell": cells[has_text], "text": results[column][has_text].array})
        for cell, text, count in texts.groupby(["cell", "text"]).size().reset_index().to_numpy():
            on_some = f" on {count} of {totals[cell]} questions" * bool(count < totals[cell])
            found.setdefault(cell, []).append(text + on_some)
    if {"config", "evicts_while_decoding"} <= set(results):
        is_old = np.flatnonzero(described & results["evicts_while_decoding"].isna().to_numpy())
        for cell, place in zip(*np.unique(cells[is_old], return_index=True), strict=True):
            if _decodes(results["config"].iloc[is_old[place]]):
                found.setdefault(cell, []).append("size measured after the answer")
    return found


def _decodes(config: Any) -> bool:
    """Of a press of kvcomp 0.1.0, which did not store that, and measured such a press later."""
    return any(
        key.endswith(".compression_interval") or (key.endswith(".decoding") and value is True)
        for key, value in flatten(config).items()
    )


def _flags(results: pd.DataFrame, column: str) -> np.ndarray:
    return results.reindex(columns=[column])[column].isin([True]).to_numpy()


def _codes(results: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    groups = results.groupby(list(columns), dropna=False, sort=False, observed=True)
    return groups.ngroup().to_numpy()


def _places(codes: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def with_compared_sizes(results: pd.DataFrame) -> pd.DataFrame:
    """The rows, each with its size, which is compared with the baseline's at the same moment.

    That moment is the answer's peak for a cell that evicts while decoding, since it may have
    evicted nothing when the context ends. So it is for one that rounds, if most of its answers are
    longer than their contexts. Turn by turn, it is the whole conversation's peak, for all cells.
    For every other cell it is the context's end.

    Adds these columns, which are NaN where a row, or the baseline's, lacks the measurement:

    - `at_peak`: whether the cell is measured at its peak.
    - `compared_bytes`: `peak_cache_bytes` if so, and otherwise `cache_bytes`.
    - `cache_fraction`: that as a share of the same column in the baseline's row for the question.
    - `measured_ratio`: the share removed, of the peak's bytes or else of the context's entries.
    """
    flags = ["evicts_while_decoding", "rounds_long_answer"]
    check_results(results, [*flags, "cache_bytes", "peak_cache_bytes", "kept_fraction"])
    marked = results[flags].astype("boolean").fillna(False).astype(float)
    shares = marked.groupby([results[x] for x in CELL_COLUMNS], dropna=False).transform("mean")
    at_peak = (shares["evicts_while_decoding"] > 0) | (shares["rounds_long_answer"] > 0.5)
    at_peak |= results.get("turn_by_turn", False)

    def of_baseline(column: pd.Series) -> pd.Series:
        questions = [results[name] for name in (*SETTING_COLUMNS, "sample_id")]
        return column.where(results["press"] == BASELINE).groupby(questions).transform("max")

    peak, after_context = results["peak_cache_bytes"], results["cache_bytes"]
    own = peak.where(at_peak, after_context)
    baseline = of_baseline(peak).where(at_peak, of_baseline(after_context))
    fraction = own / baseline
    return results.assign(
        at_peak=at_peak,
        compared_bytes=own,
        cache_fraction=fraction,
        measured_ratio=1 - fraction.where(at_peak, results["kept_fraction"]),
    )


def held_sizes(results: pd.DataFrame) -> pd.DataFrame:
    """For each cell, its mean sizes, its `size_class`, and whether most peers are in that."""
    rows = with_compared_sizes(results)
    sizes = ["cache_fraction", "compared_bytes"]
    for keys in ([*CELL_COLUMNS, "task"], CELL_COLUMNS):  # tasks weigh the same, as in a summary
        rows = rows.groupby(keys, dropna=False, as_index=False)[sizes].mean()
    cells = rows.assign(size_class=_size_classes(rows))
    peers = cells.groupby([*SETTING_COLUMNS, *_REQUESTED_SIZE], dropna=False)["size_class"]
    return cells.assign(usual_size=cells["size_class"] == peers.transform(lambda x: x.mode()[0]))


def size_keys(cells: pd.DataFrame) -> pd.DataFrame:
    """Columns that are equal for the cells which compete, and that sort them from the largest.

    Such cells asked for one ratio, budget and bit width, and hold about the same bytes. Or they
    asked for one byte fraction, whatever their bits, or for one read fraction, whatever they hold.
    Each setting's baseline comes first, alone.
    """
    return pd.DataFrame(
        {
            "setting": cells.groupby(SETTING_COLUMNS, sort=False).ngroup(),
            "pressed": cells["press"] != BASELINE,
            "read_fraction": -cells["target_read_fraction"],
            "byte_fraction": -cells["byte_fraction"].where(cells["target_read_fraction"].isna()),
            "ratio": cells["ratio"],
            "budget": -cells["budget"],
            "bits": -cells["bits"].mask(has_fraction(cells)).fillna(math.inf),
            "held": -_size_classes(cells),
        }
    )


def has_fraction(cells: pd.DataFrame) -> pd.Series:
    """Whether each was sized to a share of the bytes, held or read."""
    return cells["byte_fraction"].notna() | cells["target_read_fraction"].notna()


def _size_classes(cells: pd.DataFrame) -> pd.Series:
    """For each cell, 0 if it is among the smallest that asked for its size, then 1, and so on.

    A class holds the cells with up to 10% more bytes than its smallest. A press may free less than
    it was asked to: one that evicts while decoding frees nothing in a short answer. No cell
    exceeds its byte or read fraction, so those that have one are all in class 0. A cell that is
    left out of the comparison has no size, and is in class -1.
    """
    classes, others = pd.Series(0, index=cells.index), cells[~has_fraction(cells)]
    classes = classes.mask(cells["compared_bytes"].isna(), -1)
    others = others.dropna(subset="compared_bytes")
    for _, peers in others.groupby([*SETTING_COLUMNS, *_REQUESTED_SIZE], dropna=False):
        has_baseline = peers["cache_fraction"].notna().all()
        sizes = peers["cache_fraction" if has_baseline else "compared_bytes"].sort_values()
        number, smallest = 0, sizes.iloc[0]
        for index, size in sizes.items():
            if size > _SAME_SIZE * smallest:
                number, smallest = number + 1, size
            classes[index] = number
    return classes
