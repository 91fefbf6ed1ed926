"""What the study measures of one run's features, and of its layers."""

from collections.abc import Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import crosscoders
from case_studies.accounts import account_table
from case_studies.sweep import Tables
from cl_interp import Result
from cl_interp.features import geometry
from cl_interp.features.fates import FATES
from cl_interp.features.regression import RidgeRegression
from cl_interp.features.stability import STABLE

LEADING = 10
Tokens = Float[Tensor, "row width"]


def feature_tables(result: Result, site: str) -> Tables:
    """Of the first task: its `accounts`; `fates`, each fate's share of the blame; and `leading`,
    the median change of the ten features that best parted its two classes when it was learned."""
    features = result.features.query("checkpoint == after")
    blame = features.blame.clip(lower=0).groupby(features.fate).sum().astype(float)
    shares = 100 * blame.reindex(FATES, fill_value=0) / blame.sum()
    before, after = result.directions(0, site)[:, [0, -1]].unbind(1)
    apart = separation(result.latents(0, site), result.context.rows(0, "test").targets, before)
    leading = apart.argsort(descending=True)[:LEADING]
    medians = {
        "strength": (geometry.strength(after) / geometry.strength(before))[leading].median(),
        "room": room_left(before, after)[leading].median(),
    }
    stable = {"features": len(features), "stable": (features.stability > STABLE).sum()}
    return {
        "accounts": account_table(result.tables["accounts"]),
        "fates": pd.DataFrame([shares]),
        "leading": pd.DataFrame([{name: float(x) for name, x in medians.items()} | stable]),
    }


def separation(
    latents: Float[Tensor, "image feature"],
    labels: Tensor,
    directions: Float[Tensor, "feature width"],
) -> Float[Tensor, " feature"]:
    """How far apart each feature sets the means of the classes 0 and 1."""
    return (latents[labels == 0].mean(0) - latents[labels == 1].mean(0)).abs() * directions.norm(
        dim=1
    )


def room_left(
    before: Float[Tensor, "feature width"], after: Float[Tensor, "feature width"]
) -> Float[Tensor, " feature"]:
    """Each feature's capacity once all have turned to their later directions, over what it was.
    All keep their earlier lengths, so that only overlap changes it, and fading does not."""
    turned = geometry.unit(after) * geometry.strength(before)[:, None]
    return geometry.capacity(turned) / geometry.capacity(before)


def _pooled(views: Sequence[Tokens], seed: int) -> tuple[crosscoders.Crosscoder | None, Tensor]:
    rows = torch.stack(list(views), 1)
    return crosscoders.pool(rows, crosscoders.Config(seed=seed), fits=4), rows


def capacity_gain(before: Tokens, after: Tokens, seed: int) -> float:
    """The total capacity of a layer's features at a later checkpoint, over that at an earlier."""
    coder, _ = _pooled([before, after], seed)
    if coder is None:
        return torch.nan
    earlier, later = geometry.capacity(coder.directions.transpose(0, 1)).nansum(1)
    return float(later / earlier)


def reappearance(late: Tokens, before: Tokens, after: Tokens, seed: int) -> float:
    """How much better a middle layer predicts a late layer's features after the later tasks, in R².

    One crosscoder reads the late layer at the earlier checkpoint, and the middle one at both. The
    late features are the third whose decoder is longest at the late layer, relative to the middle
    one. Both choices treat the middle layer's two checkpoints alike.
    """
    coder, rows = _pooled([late, before, after], seed)
    if coder is None:
        return torch.nan
    lengths = coder.directions.norm(dim=2) / (rows - rows.mean(0)).square().sum(2).mean(0).sqrt()
    chosen = (lengths[:, 0] / lengths[:, 1:].mean(1)).topk(max(len(lengths) // 3, 1)).indices
    latents, half = coder.encode(rows)[:, chosen], len(rows) // 2

    def explained(layer: Tokens) -> Tensor:
        predicted = (
            RidgeRegression(layer[:half]).fit(latents[:half], each=True).predict(layer[half:])
        )
        return 1 - (predicted - latents[half:]).square().mean(0) / latents[half:].var(0)

    return float((explained(after) - explained(before)).nanmedian())
