"""Top-activating examples: the test images that excite a feature most, and where in them it is."""

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.accounts.pair import Pair
from cl_interp.dictionaries.dictionary import Dictionary

IMAGES = 8


@torch.no_grad()
def top_example_table(
    pair: Pair,
    dictionary: Dictionary,
    features: Int[Tensor, " shown"],
    latents: Float[Tensor, "image feature"],
) -> pd.DataFrame:
    """Each feature's top test images. Where the dictionary reads a grid of positions, also a map
    of the feature as each of the two checkpoints, alone, predicts it."""
    top = latents.index_select(1, features).to_dense().T.topk(min(IMAGES, len(latents)))
    faces = [
        {"feature": feature, "row": row, "value": value}
        for feature, rows, values in zip(
            features.tolist(), top.indices.tolist(), top.values.tolist(), strict=True
        )
        for row, value in zip(rows, values, strict=True)
        if value > 0
    ]
    grid, by_position = pair.site.info.grid, dictionary.tokens not in ("class", "pooled")
    if faces and grid and by_position and pair.site.info.positions > 1:
        for rows, h in pair.site.whole(pair.task, "test", top.indices.unique().cpu(), pair.ends):
            place = {row: i for i, row in enumerate(rows.tolist())}
            for name, s in zip(("heat_before", "heat_after"), pair.ends, strict=True):
                heat = dictionary.predict(h[s], s)[:, -grid[0] * grid[1] :]
                for face in (face for face in faces if face["row"] in place):
                    face[name] = heat[place[face["row"]], :, face["feature"]].tolist()
    return pd.DataFrame(faces)
