"""How much of a toy's truth the pipeline found."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from cl_interp.features.geometry import drift_angle, strength, unit
from toy_models.bridge.toy import Toy

RECOVERED = 0.9
"""The least cosine between a true feature and its match, over both checkpoints' directions; and,
if it fires in the first task, the least correlation of their values on that task's test set."""


@dataclass(frozen=True)
class Score:
    """A result beside the truth."""

    recovered: float
    """The share of true features that have a match of their own."""
    right_fate: float
    """The share of all true features that are recovered and given their true fate."""
    found: int
    """How many features the pipeline reported."""
    features: pd.DataFrame
    """A row for each true feature: its match, their cosine and correlation, and the true and found
    fate, drift angle and strength ratio (after over before). If it was not recovered, its found
    fate is "missed"."""
    causes: pd.DataFrame
    """The `true` and `found` accuracy lost to each of the account's three parts."""


def pair_features(
    true: Float[Tensor, "true checkpoint width"], found: Float[Tensor, "found checkpoint width"]
) -> tuple[Int[Tensor, " true"], Float[Tensor, " true"]]:
    """Pair features one to one for the greatest total cosine: each true feature's partner and their
    cosine, or -1 and 0 where the found ones run out."""
    cosines = unit(true.flatten(1)) @ unit(found.flatten(1).to(true)).T
    rows, columns = map(torch.as_tensor, linear_sum_assignment(cosines.numpy(), maximize=True))
    partner, cosine = torch.full((len(true),), -1), true.new_zeros(len(true))
    partner[rows], cosine[rows] = columns, cosines[rows, columns]
    return partner, cosine


def score(toy: Toy, result: Any) -> Score:
    """Compare what `cl_interp.run(toy.study, ...)` returned with the truth."""
    found = result.directions(0, "features")
    partner, cosine = pair_features(toy.directions, found)
    rows = result.features.query("checkpoint == after").set_index("feature")
    table = pd.DataFrame({"match": partner.numpy(), "cosine": cosine.numpy()})
    values = pd.DataFrame(toy.study.tasks[0].test.tensors[0].numpy())
    latents = pd.DataFrame(result.latents(0, "features").cpu()[:, partner].numpy())
    fires = values.columns[values.any()]
    varies = fires.intersection(latents.columns[latents.any()])
    table["correlation"] = values[varies].corrwith(latents[varies]).reindex(fires, fill_value=0)
    recovered = (table.cosine >= RECOVERED) & ~(table.correlation < RECOVERED)
    table["true_fate"] = list(toy.fates)
    table["found_fate"] = table.match.map(rows.fate.astype(str)).where(recovered, "missed")
    for name, directions in {"true": toy.directions, "found": found[partner]}.items():
        before, after = directions.cpu().unbind(1)
        table[f"{name}_drift"] = drift_angle(before, after).numpy()
        table[f"{name}_ratio"] = (strength(after) / strength(before)).numpy()
    table.loc[~recovered, ["found_drift", "found_ratio"]] = float("nan")
    (account,) = result.summary["accounts"]
    parts = {part: (account | account["causes"])[part] for part in toy.causes}
    causes = pd.DataFrame({"true": toy.causes, "found": parts})
    right = table.true_fate == table.found_fate
    return Score(float(recovered.mean()), float(right.mean()), len(found), table, causes)
