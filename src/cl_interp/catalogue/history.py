"""Each feature through all checkpoints, and the features that lie nearest to it."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.accounts.pair import Pair
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.features import geometry
from cl_interp.features.fates import CHANGED, REMNANT
from cl_interp.store.site import Site

NEIGHBOURS = 5
_FEATURES_AT_ONCE = 1024


def scaled_directions(
    site: Site, dictionary: Dictionary
) -> Float[Tensor, "checkpoint feature width"]:
    """The directions, without any growth of the whole layer that the later layers undo."""
    coordinates = Pair(site, 0, site.checkpoints[-1]).coordinates
    scales = torch.tensor([coordinates[s].scale for s in site.checkpoints])
    return dictionary.directions.cpu() / scales[:, None, None]


def history_table(
    dictionary: Dictionary, directions: Float[Tensor, "checkpoint feature width"]
) -> pd.DataFrame:
    """A row for each feature and checkpoint. `strength` is a share of the feature's greatest, and
    `turn` the angle from its direction then. A remnant has neither that nor a `capacity`."""
    lengths, features = geometry.strength(directions), torch.arange(len(dictionary))
    strength = lengths / lengths.amax(0).clamp_min(1e-30)
    strongest = directions[(strength > 1 - 1e-4).byte().argmax(0), features]
    scores = dictionary.probe_scores
    measures = {
        "strength": strength,
        "recoverability": torch.stack([x.recovery.recoverability for x in scores]),
        "shuffled": torch.stack([x.shuffled.recoverability for x in scores]),
        "turn": geometry.angle(directions, strongest).where(strength >= REMNANT, torch.nan),
        "capacity": torch.stack([geometry.capacity(x) for x in directions]).where(
            strength >= REMNANT, torch.nan
        ),
    }
    feature, checkpoint = np.indices(strength.T.shape).reshape(2, -1)
    columns = {name: x.T.flatten().cpu().numpy() for name, x in measures.items()}
    return pd.DataFrame({"feature": feature, "checkpoint": checkpoint, **columns})


def course_table(strength: Float[np.ndarray, "feature checkpoint"]) -> pd.DataFrame:
    """When each feature `appears`, `fades` and `returns`, or -1; and the last of those that it
    does.

    It is present from `CHANGED` of its greatest strength until it falls under `REMNANT`, so that a
    small wobble is no event.
    """
    checkpoints = np.arange(strength.shape[1])

    def first(happens: np.ndarray, after: np.ndarray) -> np.ndarray:
        happens = happens & (checkpoints >= after[:, None]) & (after[:, None] >= 0)
        return np.where(happens.any(1), happens.argmax(1), -1)

    strong, weak = strength >= CHANGED, strength < REMNANT
    present = np.where(weak[:, 0], strong.argmax(1), 0)
    fades = first(weak, present)
    returns = first(strong, fades)
    events = [returns >= 0, fades >= 0, present > 0]
    course = np.select(events, ["returns", "fades", "appears"], "steady")
    appears = np.where(present > 0, present, -1)
    return pd.DataFrame({"course": course, "appears": appears, "fades": fades, "returns": returns})


def neighbour_table(directions: Float[Tensor, "checkpoint feature width"]) -> pd.DataFrame:
    """Each feature's nearest others, by the cosine of their directions at all checkpoints."""
    units, parts = geometry.unit(directions.transpose(0, 1).flatten(1)), []
    for some in torch.arange(len(units)).split(_FEATURES_AT_ONCE):
        cosines = (units[some] @ units.T).scatter(1, some[:, None], -1)
        top = cosines.topk(min(NEIGHBOURS, len(units)))
        features = some[:, None].expand_as(top.indices)
        columns = {"feature": features, "neighbour": top.indices, "cosine": top.values}
        parts.append(pd.DataFrame({name: x.flatten().numpy() for name, x in columns.items()}))
    return pd.concat(parts, ignore_index=True).query("cosine > 0")
