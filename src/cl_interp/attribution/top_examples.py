"""Top-activating examples: the test images that excite a feature most, and where in them it is."""

import math
from collections.abc import Sequence

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.accounts.pair import Pair
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.store.site import Site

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
    table = pd.DataFrame(faces)
    if faces and has_heat_maps(pair.site):
        maps = heat_maps(pair.site, dictionary, pair.task, pair.ends, table)
        table["heat_before"], table["heat_after"] = maps.tolist()
    return table


def has_heat_maps(site: Site) -> bool:
    """Whether the site's dictionary reads a grid of positions."""
    by_position = site.store.manifest.tokens not in ("class", "pooled")
    return site.info.grid is not None and site.info.positions > 1 and by_position


@torch.no_grad()
def heat_maps(
    site: Site, dictionary: Dictionary, task: int, checkpoints: Sequence[int], wanted: pd.DataFrame
) -> Float[Tensor, "checkpoint example cell"]:
    """Where in the test image at each `row` of `wanted` its `feature` is, as each checkpoint,
    alone, predicts it. Cells are the grid's, row by row."""
    cells = math.prod(site.info.grid or ())
    images, features = (torch.tensor(wanted[name].tolist()) for name in ("row", "feature"))
    maps = torch.zeros(len(checkpoints), len(wanted), cells)
    for rows, h in site.whole(task, "test", images.unique(), sorted(set(checkpoints))):
        here = torch.isin(images, rows)
        places = torch.searchsorted(rows, images[here])
        for number, s in enumerate(checkpoints):
            maps[number, here] = dictionary.predict(h[s], s).cpu()[places, -cells:, features[here]]
    return maps
