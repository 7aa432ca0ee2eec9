"""Cells ranked against the others of their size."""

import pandas as pd

from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import SETTING_COLUMNS
from kvcomp.evaluation.results.summary import summary


def leaderboard(results: pd.DataFrame) -> pd.DataFrame:
    """The `summary`, with each cell's `rank` among those of its ratio, budget and bits.

    Scores decide, and equal ones share a rank. Where there are no labels, KL divergence decides.
    """
    table = summary(results)
    setting = table.groupby(SETTING_COLUMNS, sort=False).ngroup()
    labelled = table["score"].notna().groupby(setting).transform("any")
    # Rounded, as equal means may differ in their last digit.
    merit = table["score"].where(labelled, -table["kl_divergence"]).round(12)
    keys = table[["ratio", "budget", "bits", "kl_divergence"]].assign(
        setting=setting, pressed=table["press"] != BASELINE, merit=merit
    )
    size = {"setting": True, "pressed": True, "ratio": True, "budget": False, "bits": False}
    rank = keys.groupby(list(size), dropna=False)["merit"].rank(method="min", ascending=False)
    table.insert(len(SETTING_COLUMNS), "rank", rank.where(keys["pressed"]).astype("Int64"))
    order = size | {"merit": False, "kl_divergence": True}
    keys["bits"] = keys["bits"].fillna(float("inf"))
    return table.loc[keys.sort_values(list(order), ascending=list(order.values())).index]
