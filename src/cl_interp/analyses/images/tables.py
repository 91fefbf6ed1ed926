"""One row for each compared pair of checkpoints and test image, joined from all that has run."""

from dataclasses import astuple

import pandas as pd

from cl_interp.analyses.images.ranking import auc
from cl_interp.models.sites import FEATURES
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings
from cl_interp.store.outcomes import outcome_table

FORECAST, HINDSIGHT, OUTCOME = "forecast", "sees the later checkpoint", "sees the outcome"

PREDICTORS = {
    "margin_before": ("small margin when learned", -1, FORECAST),
    "ftle": ("high FTLE when learned", 1, FORECAST),
    "ntk_head": ("NTK forecast of the margin, head", -1, FORECAST),
    "ntk_network": ("NTK forecast of the margin, network", -1, FORECAST),
    "exposure": ("exposure to blamed features", 1, HINDSIGHT),
    "probe_margin": ("small margin of the refitted probe", -1, HINDSIGHT),
    "feature_blame": ("blame of the most blamed feature", 1, OUTCOME),
    "margin_change": ("fall in margin", -1, OUTCOME),
}
"""Each column's description, the sign that makes it a risk, and what it knows."""


def compute(context: Context) -> Findings:
    """The tables `images` and `predictors`; none if no checkpoints are compared."""
    if not context.manifest.pairs:
        return Findings()
    table = pd.concat([_outcomes(context, *pair) for pair in context.manifest.pairs])
    for keys, more in _others(context):
        # Ids need not be unique, so repeated ones are matched in order.
        sides = (x.assign(repeat=x.groupby(keys).cumcount()) for x in (table, more))
        table = pd.merge(*sides, on=[*keys, "repeat"], how="left").drop(columns="repeat")
    table = table.reset_index(drop=True)
    return Findings({"images": table, "predictors": _predictors(table[table.right_before])})


def _outcomes(context: Context, before: int, after: int) -> pd.DataFrame:
    table = outcome_table(context, before, after)
    table = table.assign(task=before, before=before, after=after)[
        ["task", "before", "after", *table]
    ]
    table["margin_change"] = table.margin_after - table.margin_before
    table["forgotten"] = table.right_before & ~table.right_after
    return table


def _others(context: Context) -> list[tuple[list[str], pd.DataFrame]]:
    """The other analyses' columns, each set with the columns that it is joined on."""
    found = {
        name: table
        for name, findings in context.findings.items()
        if len(table := findings.tables.get("images", ()))
    }
    parts = []

    def take(table: pd.DataFrame, when: str, **columns: str) -> None:
        names = {old: new for new, old in columns.items()}
        table = table.rename(columns={"checkpoint": when} | names)
        parts.append((["task", when, "id"], table[["task", when, "id", *columns]]))

    if "probes" in found:
        probes = found["probes"].astype({"right": "boolean"})
        take(probes, "after", probe_right="right", probe_margin="margin")
    if "ftle" in found:
        take(found["ftle"], "before", ftle="ftle")
        take(found["ftle"], "after", ftle_after="ftle")
    if "ntk" in found:
        for kernel, rows in found["ntk"].groupby("kernel"):
            take(rows, "before", **{f"ntk_{kernel}": "margin_forecast"})
    if "features" in found:
        sites = list(found["features"].site.unique())
        rows = found["features"].astype({"feature": "Int64"})
        rows = rows[rows.site == (FEATURES if FEATURES in sites else sites[-1])]
        take(rows, "after", **{x: x for x in ("site", "feature", "feature_blame", "exposure")})
    return parts


def _predictors(learned: pd.DataFrame) -> pd.DataFrame:
    scopes = {"task": ["before", "after"], "class": ["before", "after", "label"]}
    groups = {scope: learned.groupby(keys).ngroup() for scope, keys in scopes.items()}
    rows = [
        (column, knows, scope, *astuple(auc(sign * learned[column], learned.forgotten, within)))
        for column, (_, sign, knows) in PREDICTORS.items()
        for scope, within in groups.items()
        if column in learned
    ]
    return pd.DataFrame(rows, columns=["predictor", "knows", "within", "auc", "error", "images"])
