"""The table with a row for each feature at each checkpoint."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.accounts.pair import Pair
from cl_interp.attribution.blame import Attribution
from cl_interp.dictionaries.dictionary import Dictionary, ProbeScores
from cl_interp.features import geometry
from cl_interp.features.fates import CHANGED, GONE, REMNANT, changes, fates
from cl_interp.features.recovery import information_kept, verdicts

HARDLY_USED = 0.25
"""A feature is a later task's if its RMS on every task so far is under this share of its most."""


def feature_table(
    pair: Pair,
    dictionary: Dictionary,
    attribution: Attribution,
    frequency: Float[Tensor, " feature"],
) -> pd.DataFrame:
    """Every feature that fires, at each checkpoint of the pair's span."""
    constant = {
        "stability": dictionary.stability.cpu().numpy(),
        "frequency": frequency.cpu().numpy(),
        "supports": pd.Series(attribution.supports, dtype="string"),
    }
    tables = [_at(pair, dictionary, attribution, s).assign(**constant) for s in pair.span]
    live = (dictionary.scale > 0).cpu().numpy()
    return pd.concat([table[live] for table in tables], ignore_index=True)


def _at(pair: Pair, dictionary: Dictionary, attribution: Attribution, s: int) -> pd.DataFrame:
    coordinates, step = pair.coordinates[s], s - pair.before
    # A frozen branch is unchanged, whatever the branches that were added beside it hold.
    shared = pair.shared_units(s)
    old, new = dictionary.directions[[pair.before, s], :, :shared]
    new, readouts = new / coordinates.scale, attribution.readouts[..., :shared]
    before, after = dictionary.probe_scores[pair.before], dictionary.probe_scores[s]
    kept = information_kept(before.recovery, after.recovery, after.shuffled)
    change = changes(torch.stack([old, new]), readouts[[0, step]], kept)
    remnant = ~(change.strength >= REMNANT)
    incomparable = remnant | (change.strength >= 1 / GONE) | (not coordinates.related)
    measures = {
        "strength": geometry.strength(new),
        "capacity": geometry.capacity(new).masked_fill(remnant, torch.nan),
        "drift_angle": geometry.drift_angle(old, new).masked_fill(incomparable, torch.nan),
        "readout_angle": geometry.readout_angle(new, readouts[step]).masked_fill(
            remnant, torch.nan
        ),
        "blame": attribution.blame[step],
        "blame_old": attribution.blame_old[step],
        "blame_new": attribution.blame[step] - attribution.blame_old[step],
    }
    table = recovery_table(before, after).assign(
        checkpoint=s, **{name: x.cpu().numpy() for name, x in measures.items()}, fate=fates(change)
    )
    # What changes in a feature that only later tasks use is those tasks moving in.
    usage = dictionary.usage
    later = usage[: pair.task + 1].amax(0) < HARDLY_USED * usage.amax(0)
    moved = (table.fate != "kept") | (change.strength > 1 / CHANGED).cpu().numpy()
    table.loc[later.cpu().numpy() & moved, "fate"] = "new"
    # Only a feature that came to harm can be hidden.
    unharmed = table.fate.isin(["kept", "new"]) & (table.information == "hidden")
    table.loc[unharmed, "information"] = "intact"
    first = ["feature", "checkpoint", *measures, "fate"]
    return table[[*first, *table.columns.drop(first)]]


def recovery_table(before: ProbeScores, after: ProbeScores) -> pd.DataFrame:
    """How well an earlier and a later checkpoint, each alone, predict each feature."""
    scores = {"_before": before.recovery, "": after.recovery, "_shuffled": after.shuffled}
    columns = {
        name + suffix: x.cpu().numpy()
        for suffix, score in scores.items()
        for name, x in vars(score).items()
    }
    information = verdicts(information_kept(*scores.values()))
    return pd.DataFrame({"feature": range(len(information)), **columns, "information": information})
