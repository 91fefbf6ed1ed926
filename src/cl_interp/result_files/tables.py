"""The main tables: every pair's account and features, joined."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields

import pandas as pd

from cl_interp.accounts.pair import PairId
from cl_interp.accounts.stage import PairAccount
from cl_interp.attribution.stage import Coverage, FeatureTables, PairFeatures

PAIR_COLUMNS = list(PairId._fields)
_FEATURE_COLUMNS = [
    *("feature", "checkpoint", "strength", "capacity", "drift_angle", "readout_angle"),
    *("blame", "stability", "fate"),
]
"""The columns that `features` has even with no rows."""
PROMPT_PARTS = ("choice", "overwriting", "head")


@dataclass(frozen=True)
class MainTables(FeatureTables):
    """The tables that every run has. Each begins with `PAIR_COLUMNS`."""

    accounts: pd.DataFrame = field(default_factory=pd.DataFrame)
    steps: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The account at each checkpoint, where some lie within a task."""
    depth: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The account at each block that is not among the study's sites, from a sample of `images`."""

    def of_pair(self, pair: PairId) -> "MainTables":
        """Each table's rows about one pair."""
        return MainTables(
            **{
                name: x[(x.site == pair.site) & (x.before == pair.before) & (x.after == pair.after)]
                for name, x in vars(self).items()
            }
        )


MAIN_TABLES = [table.name for table in fields(MainTables)]


def main_tables(
    accounts: Mapping[PairId, PairAccount],
    features: Mapping[PairId, PairFeatures],
    steps: pd.DataFrame,
    depth: pd.DataFrame,
) -> MainTables:
    """The tables of all pairs, in the order of `features`."""
    parts: dict[str, list[pd.DataFrame]] = {name: [] for name in MAIN_TABLES}
    parts["steps"] = [steps] if len(steps) else []
    parts["depth"] = [depth] if len(depth) else []
    for pair, found in features.items():
        tables = dict(vars(found.tables))
        if pair in accounts:
            tables["accounts"] = pd.DataFrame([_account_row(accounts[pair], found.coverage)])
        for name, table in tables.items():
            if len(table):
                parts[name].append(table.assign(**pair._asdict())[[*PAIR_COLUMNS, *table.columns]])
    return MainTables(**{name: _joined(name, tables) for name, tables in parts.items()})


def _joined(name: str, tables: list[pd.DataFrame]) -> pd.DataFrame:
    if tables:
        return pd.concat(tables, ignore_index=True)
    return pd.DataFrame(columns=PAIR_COLUMNS + (_FEATURE_COLUMNS if name == "features" else []))


def _account_row(found: PairAccount, coverage: Coverage) -> dict[str, float]:
    row = {
        "scale": found.scale,
        "accuracy_before": found.before.overall,
        "task_accuracy_before": found.before.within,
        "spliced_before": coverage.spliced_before,
        "accuracy_after": found.after.overall,
        "task_accuracy_after": found.after.within,
        "spliced_after": coverage.spliced_after,
    }
    row |= found.account.columns()
    if found.prompts:
        row["prompts_switched"] = found.prompts.switched
        for name in PROMPT_PARTS:
            column = f"prompt_{name}"
            row[column], row[f"{column}_low"], row[f"{column}_high"] = getattr(found.prompts, name)
    return row | {
        "related": found.related,
        "unchanged_units": found.unchanged_units,
        "competition_refitted": found.refitted.refitted if found.refitted else math.nan,
        "competition_frozen": found.refitted.frozen if found.refitted else math.nan,
        "covered": found.before.within - coverage.changed,
        "fvu": coverage.fvu,
        "accuracy_batchnorm": found.batchnorm,
    }
