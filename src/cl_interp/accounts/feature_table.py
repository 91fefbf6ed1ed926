"""The table with a row for each feature at each checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cl_interp.accounts.ranking import Ranking
from cl_interp.data.sampling import shuffled
from cl_interp.dictionaries.dictionary import Dictionary
from cl_interp.dictionaries.pair import Pair
from cl_interp.features import geometry
from cl_interp.features.fates import Changes, Thresholds, changes, fates, thresholds
from cl_interp.features.recovery import recovery, verdicts
from cl_interp.features.stability import STABLE, replicate

HULL_POINTS = 32
_ROWS = 2**13


def feature_table(
    pair: Pair, fits: Sequence[Dictionary], ranked: Sequence[Ranking], trial: Mapping[str, Tensor]
) -> tuple[pd.DataFrame, Thresholds]:
    """The reported features, and the thresholds that the noise between halves sets for fates."""
    fit, ranking = fits[0].without_background(), ranked[0].first(fits[0].size)
    phi, (stability, partners) = fit.directions, _replicated(pair, fits[:3], trial)
    halves = [
        Changes(*(x[matches[stability > STABLE]] for x in _changes(fits[n], ranked[n], -1)))
        for n, matches in enumerate(partners, 1)
    ]
    least = thresholds(*halves)
    by_checkpoint = {
        "strength": geometry.strength(phi),
        "capacity": geometry.capacity(fits[0].directions)[:, : fit.size],
        "drift_angle": geometry.drift_angle(phi[0], phi),
        "readout_angle": geometry.readout_angle(phi, ranking.readouts),
        "hull_ratio": _hull_ratios(pair, fit),
        "blame": ranking.blame,
        "blame_old": ranking.blame_old,
        "blame_new": ranking.blame - ranking.blame_old,
        "blame_own": ranking.blame_own,
    }
    table = pd.DataFrame(
        {
            "feature": np.tile(np.arange(phi.shape[1]), len(pair.span)),
            "checkpoint": np.repeat(pair.span, phi.shape[1]),
            **{name: values.flatten().cpu().numpy() for name, values in by_checkpoint.items()},
            "fate": _fates(fits[0], ranked[0], least),
        }
    )
    by_feature = recovery_table(pair, fit.features).assign(
        stability=stability.cpu().numpy(),
        frequency=trial["firing"].mean(0).numpy(),
        supports=pd.Series(ranking.supports, dtype="string"),
    )
    # Only a feature that came to harm can be hidden.
    unharmed = table.fate[table.checkpoint == pair.after].isin(["kept", "new"]).to_numpy()
    by_feature.loc[unharmed & (by_feature.information == "hidden"), "information"] = "intact"
    return table.join(by_feature.set_index("feature"), on="feature"), least


def _changes(fit: Dictionary, ranking: Ranking, later: int) -> Changes:
    """Of the features. The background counts among what crowds them."""
    found = changes(fit.directions[[0, later]], ranking.readouts[[0, later]])
    return Changes(*(x[: fit.size] for x in found))


def _fates(fit: Dictionary, ranking: Ranking, least: Thresholds) -> list[str]:
    """At each checkpoint in turn. Least squares shortens directions where the features explain
    less, so between the ends a feature must fade by more than that to count as faded."""
    shrinkage = (
        (fit.explained[[0, -1]].min() / fit.explained).log().div(2).nan_to_num(0).clamp(0, 2)
    )
    found = []
    for s, allowed in enumerate(shrinkage.tolist()):
        named = fates(_changes(fit, ranking, s), replace(least, fading=least.fading + allowed))
        # What changes in a feature that the old task hardly uses is the later tasks moving in.
        found += [
            x if old or x == "kept" else "new"
            for x, old in zip(named, fit.old[: fit.size].tolist(), strict=True)
        ]
    return found


def _replicated(
    pair: Pair, fits: Sequence[Dictionary], trial: Mapping[str, Tensor]
) -> tuple[Tensor, ...]:
    """Over the old task's test images, or the later tasks' for the features that those brought."""
    old = replicate(*(trial[f"latents {n}"].to(pair.context.device) for n in range(3)))
    rows = pair.rows("test", pair.select(pair.span[1:], "test", _ROWS))
    later = replicate(*(fit.without_background().features(rows) for fit in fits))
    return tuple(x.where(fits[0].old[: fits[0].size], y) for x, y in zip(old, later, strict=True))


def _hull_ratios(pair: Pair, fit: Dictionary) -> Tensor:
    images = pair.select([pair.task], "train", _ROWS)
    latents = fit.features(pair.rows("train", images))
    top = latents.T.topk(min(HULL_POINTS, len(latents)))
    points = (pair.stored(s, "train", images).flatten(0, 1)[top.indices] for s in pair.span)
    volumes = torch.stack([geometry.hull_volume(cloud) for cloud in points])
    return torch.where((volumes[0] > 0) & (top.values[:, 0] > 0), volumes / volumes[0], torch.nan)


def recovery_table(
    pair: Pair, encode: Callable[[Tensor], Tensor], centred: bool = True
) -> pd.DataFrame:
    """How well each checkpoint alone predicts the latents that `encode` finds in the pair's
    rows."""
    train, test = (
        pair.rows(split, pair.select([pair.task], split, _ROWS), centred)
        for split in ("train", "test")
    )
    known, wanted = encode(train), encode(test)
    order = shuffled(len(known), pair.context.seed)
    scores = {
        "_before": recovery(train[:, 0], known, test[:, 0], wanted),
        "": recovery(train[:, 1], known, test[:, 1], wanted),
        "_shuffled": recovery(train[:, 1], known[order], test[:, 1], wanted),
    }
    columns = {
        name + suffix: x.cpu().numpy()
        for suffix, score in scores.items()
        for name, x in vars(score).items()
    }
    return pd.DataFrame(
        {"feature": range(known.shape[1]), **columns, "information": verdicts(*scores.values())}
    )
