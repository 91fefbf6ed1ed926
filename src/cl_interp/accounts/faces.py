"""Faces: the test images that excite a blamed feature, and where in them it is."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.pair import Pair
from cl_interp.features.geometry import unit
from cl_interp.features.stability import STABLE

FEATURES, IMAGES = 10, 8


def best_ranking(restoration: pd.DataFrame | None) -> str:
    """The column by which features are shown: blame, unless its own part restores clearly more.
    Where there is no account, and so no blame, strength."""
    if restoration is None or restoration.empty:
        return "strength"
    scores = restored_by(restoration)
    return "blame_own" if scores["own"] > scores["blame"] + 0.01 else "blame"


def restored_by(restoration: pd.DataFrame) -> pd.Series:
    """Each order's accuracy with as many features restored as are shown. Its name is that count."""
    rows = restoration[(restoration.edit == "restore") & (restoration.features <= FEATURES)]
    return rows.pivot(index="features", columns="order", values="accuracy").iloc[-1]


def leading(features: pd.DataFrame, by: str) -> pd.DataFrame:
    """The features at the later checkpoint that are highest in a column, stable ones first."""
    shown = features[(features[by] > 0) & (features.frequency > 0)].nlargest(FEATURES, by)
    return pd.concat([shown[shown.stability > STABLE], shown[shown.stability <= STABLE]])


@torch.no_grad()
def face_table(
    pair: Pair, fit: Dictionary, features: list[int], latents: Float[Tensor, "image feature"]
) -> pd.DataFrame:
    """Each feature's top test images. Where the site has a grid, also a map, at each checkpoint,
    of how far each position lies along the feature's old direction."""
    top = latents[:, features].T.topk(min(IMAGES, len(latents)))
    faces = [
        {"feature": feature, "row": row, "value": value}
        for feature, rows, values in zip(
            features, top.indices.tolist(), top.values.tolist(), strict=True
        )
        for row, value in zip(rows, values, strict=True)
        if value > 0
    ]
    if faces and pair.info.positions > 1 and (grid := pair.info.grid):
        for rows, h in pair.whole("test", top.indices.unique(), pair.ends):
            place = {row: i for i, row in enumerate(rows.tolist())}
            for face in (face for face in faces if face["row"] in place):
                direction = unit(fit.directions[0, face["feature"]])
                for name, s in zip(("heat_before", "heat_after"), pair.ends, strict=True):
                    heat = (h[s][place[face["row"]]] - pair.means[s]) @ direction
                    face[name] = heat[-grid[0] * grid[1] :].tolist()
    return pd.DataFrame(faces)
