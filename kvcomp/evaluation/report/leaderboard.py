"""Cells ranked against the others of their size."""

import pandas as pd

from kvcomp.evaluation.results.load import SETTING_COLUMNS
from kvcomp.evaluation.results.sizes import size_keys
from kvcomp.evaluation.results.summary import summary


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
