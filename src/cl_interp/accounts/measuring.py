"""Measuring every pair, and keeping the results in the store."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from cl_interp.accounts.account_tables import (
    account_row,
    confusion_table,
    dictionary_row,
    image_table,
    restoration_table,
)
from cl_interp.accounts.batchnorm import reestimated_accuracy
from cl_interp.accounts.faces import best_ranking, face_table, leading
from cl_interp.accounts.feature_table import feature_table
from cl_interp.accounts.ranking import rank
from cl_interp.accounts.trial import try_out
from cl_interp.devices import Team
from cl_interp.dictionaries import fitting
from cl_interp.dictionaries.pair import Pair, pairs
from cl_interp.keys import key_of, source_key
from cl_interp.progress import progress
from cl_interp.store.context import Context
from cl_interp.store.findings import Findings
from cl_interp.store.shards import Shard

PAIR_COLUMNS = ["task", "site", "before", "after"]
FEATURE_COLUMNS = [
    "feature",
    "checkpoint",
    "strength",
    "capacity",
    "drift_angle",
    "readout_angle",
    "blame",
    "stability",
    "fate",
]
TABLES = ("features", "dictionaries", "accounts", "restoration", "images", "confusions", "faces")


def measure(context: Context, team: Team) -> Findings:
    """The tables of all pairs. Each begins with `PAIR_COLUMNS`."""
    everything, shards = pairs(context), context.shards
    for pair in progress(team.share(everything), "Measuring features", "pairs"):
        tables_key, latents_key = _keys(pair)
        if tables_key not in shards or latents_key not in shards:
            findings, latents = _measure(pair)
            shards.cached(tables_key, findings.to_shard)
            shards.cached(latents_key, partial(Shard, {"latents": latents}))
        reestimated_accuracy(pair)
    team.wait()
    parts: dict[str, list[pd.DataFrame]] = {name: [] for name in TABLES}
    for pair in everything:
        tables = Findings.from_shard(shards.read(_keys(pair)[0])).tables
        if "accounts" in tables:
            tables["accounts"]["accuracy_batchnorm"] = reestimated_accuracy(pair)
        identity = dict(zip(PAIR_COLUMNS, (pair.task, pair.site, *pair.ends), strict=True))
        for name, table in tables.items():
            if len(table):
                parts[name].append(table.assign(**identity)[[*identity, *table.columns]])
    return Findings(
        {
            name: pd.concat(x, ignore_index=True) if x else pd.DataFrame(columns=_columns(name))
            for name, x in parts.items()
        }
    )


def _columns(table: str) -> list[str]:
    """The columns that a table has even with no rows."""
    return PAIR_COLUMNS + (FEATURE_COLUMNS if table == "features" else [])


def latents_of(pair: Pair) -> Tensor:
    """The features' values on the old task's test images, averaged over positions."""
    return pair.context.shards.read(_keys(pair)[1]).tensors["latents"].clone()


def _keys(pair: Pair) -> list[str]:
    package = Path(__file__).parents[1]
    code = [source_key(package / name) for name in ("accounts", "features")]
    return [key_of(fitting.key(pair), pair.context.layout.names, code, part) for part in range(2)]


def _measure(pair: Pair) -> tuple[Findings, Tensor]:
    fits = fitting.dictionaries(pair)
    readouts: dict[int, Any] = {
        s: pair.context.readout(s, pair.site) for s in pair.span if pair.info.cuts
    }
    readouts = readouts if all(readouts.values()) else {}
    ranked = rank(pair, fits, readouts)
    trial = try_out(pair, fits, ranked, readouts)
    features, least = feature_table(pair, fits, ranked, trial)
    quality = dictionary_row(fits[0], ranked[0], trial, least)
    tables = {"features": features, "dictionaries": pd.DataFrame([quality])}
    if readouts:
        ranking = ranked[0].first(fits[0].size)
        lengths = fits[0].directions[[0, -1]][:, fits[0].old].flatten(1).norm(dim=1)
        growth = float(lengths[1] / lengths[0])
        images = image_table(pair, ranking, trial)
        tables |= {
            "accounts": pd.DataFrame(
                [account_row(pair, trial) | {"fvu": quality["fvu"], "growth": growth}]
            ),
            "restoration": restoration_table(pair, ranking, trial),
            "images": images,
            "confusions": confusion_table(pair, images, trial),
        }
    by = best_ranking(tables.get("restoration"))
    shown = leading(features[features.checkpoint == pair.after], by).feature.tolist()
    tables["faces"] = face_table(pair, fits[0].without_background(), shown, trial["latents 0"])
    return Findings(tables), trial["latents 0"]
