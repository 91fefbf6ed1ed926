"""How well a score ranks forgotten images above kept ones."""

from dataclasses import dataclass
from math import nan

import pandas as pd


@dataclass(frozen=True)
class Auc:
    """The chance that a forgotten image scores above a kept one of its group. Ties count half."""

    value: float
    error: float
    """Its standard error, by DeLong's method."""
    images: int
    """How many images were compared: those of the groups that have both kinds."""


def auc(scores: pd.Series, forgotten: pd.Series, groups: pd.Series) -> Auc:
    """The area under the ROC curve within each group, averaged with the group's size as weight.
    Images with no score are left out. It is undefined, NaN, if no group has both kinds."""
    table = pd.DataFrame({"score": scores, "forgotten": forgotten, "group": groups}).dropna()
    table = table[table.groupby("group").forgotten.transform("nunique") == 2]
    if table.empty:
        return Auc(nan, nan, 0)
    group, kind = table.groupby("group").score, table.groupby(["group", "forgotten"]).score
    others = group.transform("size") - kind.transform("size")
    table["beaten"] = (group.rank() - kind.rank()) / others
    kinds = table.groupby(["group", "forgotten"]).beaten
    weights = group.size() / len(table)
    # One image alone shows no spread, so it gets the most that a share can have.
    variances = (kinds.var().fillna(0.25) / kinds.size()).groupby("group").sum()
    value = (weights * kinds.mean().xs(True, level="forgotten")).sum()
    return Auc(float(value), float((weights**2 * variances).sum() ** 0.5), len(table))
