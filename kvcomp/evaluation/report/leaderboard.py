"""Cells ranked against the others of their size."""

import pandas as pd

from kvcomp.evaluation.results.labels import BASELINE
from kvcomp.evaluation.results.load import SETTING_COLUMNS, SIZE_COLUMNS
from kvcomp.evaluation.results.sizes import size_classes
from kvcomp.evaluation.results.summary import summary


def leaderboard(results: pd.DataFrame) -> pd.DataFrame:
    """The `summary`, with each cell's `rank` in its `group`.

    A group's cells asked for one ratio, budget and bit width, and hold about the same bytes. Or
    they asked for one byte fraction, whatever their bits. Scores decide, and equal ones share a
    rank. Where there are no labels, KL divergence decides.
    """
    table = summary(results)
    setting = table.groupby(SETTING_COLUMNS, sort=False).ngroup()
    labelled = table["score"].notna().groupby(setting).transform("any")
    # Rounded, as equal means may differ in their last digit.
    merit = table["score"].where(labelled, -table["kl_divergence"]).round(12)
    keys = table[[*SIZE_COLUMNS, "bits", "kl_divergence"]].assign(
        setting=setting, pressed=table["press"] != BASELINE, merit=merit, held=size_classes(table)
    )
    keys["bits"] = keys["bits"].where(keys["byte_fraction"].isna())
    size = {"setting": True, "pressed": True, "byte_fraction": False, "ratio": True}
    size |= {"budget": False, "bits": False, "held": False}
    rank = keys.groupby(list(size), dropna=False)["merit"].rank(method="min", ascending=False)
    table.insert(len(SETTING_COLUMNS), "rank", rank.where(keys["pressed"]).astype("Int64"))
    order = size | {"merit": False, "kl_divergence": True}
    keys["bits"] = keys["bits"].fillna(float("inf"))
    keys = keys.sort_values(list(order), ascending=list(order.values()))
    opens_group = keys["pressed"] & ~keys.duplicated(list(size))
    group = opens_group.groupby(keys["setting"]).cumsum().where(keys["pressed"])
    return table.loc[keys.index].assign(group=group.astype("Int64"))
