"""Measuring every pair, and keeping the results in the store."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.accounts.account import account_of
from cl_interp.accounts.attribution import attribute
from cl_interp.accounts.batchnorm import reestimated_accuracy
from cl_interp.accounts.competition import RefittedHeads
from cl_interp.accounts.faces import face_table
from cl_interp.accounts.feature_table import feature_table
from cl_interp.accounts.image_tables import confusion_table, image_table
from cl_interp.accounts.observation import Observation, observe
from cl_interp.accounts.pair import Pair, pairs
from cl_interp.accounts.restoration import SHOWN, restore
from cl_interp.devices import Team
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.fitting import dictionary_key, load_dictionary
from cl_interp.features.account import Estimate
from cl_interp.features.stability import STABLE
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
TABLES = (
    "features",
    "dictionaries",
    "accounts",
    "restoration",
    "specificity",
    "images",
    "confusions",
    "faces",
)
_UNDEFINED = Estimate(torch.nan, torch.nan, torch.nan)


def measure(context: Context, team: Team) -> Findings:
    """The tables of all pairs. Each begins with `PAIR_COLUMNS`."""
    everything, shards = pairs(context), context.shards
    dictionary_of, heads = cache(load_dictionary), RefittedHeads(context)
    for pair in progress(team.share(everything), "Measuring features", "pairs"):
        tables_key, latents_key = _keys(pair)
        if tables_key not in shards or latents_key not in shards:
            # A fresh pair, so that its readouts do not keep networks in memory afterwards.
            findings, latents = _measure(
                Pair(pair.site, *pair.ends), dictionary_of(pair.site), heads
            )
            shards.cached(tables_key, findings.to_shard)
            shards.cached(latents_key, partial(_sparse_shard, latents))
        reestimated_accuracy(pair)
    team.wait()
    parts: dict[str, list[pd.DataFrame]] = {name: [] for name in TABLES}
    for pair in everything:
        tables = Findings.from_shard(shards.read(_keys(pair)[0])).tables
        if "accounts" in tables:
            tables["accounts"]["accuracy_batchnorm"] = reestimated_accuracy(pair)
        identity = dict(zip(PAIR_COLUMNS, (pair.task, pair.site.name, *pair.ends), strict=True))
        for name, table in tables.items():
            if len(table):
                parts[name].append(table.assign(**identity)[[*identity, *table.columns]])
    return Findings(
        {
            name: pd.concat(x, ignore_index=True) if x else pd.DataFrame(columns=_columns(name))
            for name, x in parts.items()
        }
    )


def latents_of(pair: Pair) -> Float[Tensor, "image feature"]:
    """The features' values on the old task's test images, averaged over positions."""
    shard = pair.context.shards.read(_keys(pair)[1])
    latents = torch.zeros(shard.meta["shape"])
    return latents.index_put_(tuple(shard.tensors["indices"]), shard.tensors["values"])


def _sparse_shard(latents: Tensor) -> Shard:
    tensors = {"indices": latents.indices(), "values": latents.values()}
    return Shard(tensors, {"shape": list(latents.shape)})


def _columns(table: str) -> list[str]:
    """The columns that a table has even with no rows."""
    return PAIR_COLUMNS + (FEATURE_COLUMNS if table == "features" else [])


def _keys(pair: Pair) -> list[str]:
    inputs = pair.key, dictionary_key(pair.site), source_key(Path(__file__).parent)
    return [key_of(inputs, part) for part in ("tables", "latents")]


def _measure(pair: Pair, dictionary: Dictionary, heads: RefittedHeads) -> tuple[Findings, Tensor]:
    attribution = attribute(pair, dictionary)
    seen = observe(pair, dictionary, attribution)
    tables = {
        "features": feature_table(pair, dictionary, attribution, seen.frequency),
        "dictionaries": pd.DataFrame([_dictionary_row(dictionary, seen)]),
        "faces": face_table(pair, dictionary, attribution.most_blamed()[:SHOWN], seen.latents),
    }
    if pair.readouts:
        tables["accounts"] = pd.DataFrame([_account_row(pair, seen, heads)])
        tables["images"] = image_table(pair, attribution, seen)
        tables["confusions"] = confusion_table(pair, tables["images"], seen)
    if pair.readouts and len(dictionary) and pair.coordinates[pair.after].related:
        restored = restore(pair, dictionary, attribution, seen.latents)
        tables |= {"restoration": restored.curves, "specificity": restored.specificity}
    return Findings(tables), seen.latents


def _account_row(pair: Pair, seen: Observation, heads: RefittedHeads) -> dict[str, float]:
    account, scores = account_of(pair)
    row = {"scale": pair.coordinates[pair.after].scale}
    for end, when in enumerate(("before", "after")):
        row[f"accuracy_{when}"] = float(scores.overall[end].double().mean())
        row[f"task_accuracy_{when}"] = float(scores.within[end].double().mean())
        row[f"spliced_{when}"] = float(seen.spliced[end])
    for name, estimate in account.estimates().items():
        row[name], row[f"{name}_low"], row[f"{name}_high"] = estimate or _UNDEFINED
    competes = len(pair.choices(pair.after)) > len(pair.own)
    refitted = heads.competition(*pair.ends) if competes else None
    return row | {
        "competition_refitted": refitted.refitted if refitted else torch.nan,
        "competition_frozen": refitted.frozen if refitted else torch.nan,
        "covered": row["task_accuracy_before"] - seen.changed,
        "fvu": float(seen.fvu.nanmean()),
    }


def _dictionary_row(dictionary: Dictionary, seen: Observation) -> dict[str, Any]:
    checked = not dictionary.stability.isnan().any()
    return {
        "latents": len(dictionary),
        "features": int((dictionary.scale > 0).sum()),
        "stable": float((dictionary.stability > STABLE).sum()) if checked else torch.nan,
        "l0": float(seen.frequency.sum()),
        "fvu": float(seen.fvu.nanmean()),
        "fvu_before": float(seen.fvu[0]),
        "fvu_after": float(seen.fvu[1]),
    }
