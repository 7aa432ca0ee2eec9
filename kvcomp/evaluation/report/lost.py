"""The answers that the baseline had, and a press lost."""

import pandas as pd

from kvcomp.evaluation.results.comparison import on_same_questions
from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import CELL_COLUMNS, SETTING_COLUMNS

_QUESTION = [*SETTING_COLUMNS, "sample_id"]
_ANSWER = ["prediction", "score"]


def lost_answers(results: pd.DataFrame) -> pd.DataFrame:
    """The rows that score at most half of what the baseline does, where that is above 0."""
    baseline = results.loc[results["press"] == BASELINE, [*_QUESTION, *_ANSWER]]
    columns = [*CELL_COLUMNS, "cell_id", "task", "sample_id", "question", "references", *_ANSWER]
    rows = results[columns].merge(baseline, on=_QUESTION, suffixes=("", "_baseline"))
    lost = rows[(rows["score_baseline"] > 0) & (rows["score"] <= rows["score_baseline"] / 2)]
    cells = on_same_questions(results).cells[[*CELL_COLUMNS, "remarks", "notes"]]
    return lost.merge(cells, on=CELL_COLUMNS, how="left")
