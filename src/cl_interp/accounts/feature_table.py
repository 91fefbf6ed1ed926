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
from cl_interp.features.stability import STABLE, Matches, match

HULL_POINTS = 32
_ROWS = 2**13


def feature_table(
    pair: Pair, fits: Sequence[Dictionary], ranked: Sequence[Ranking], trial: Mapping[str, Tensor]
) -> tuple[pd.DataFrame, Thresholds]:
    """The first fit's features, and the thresholds that the second fit's noise sets for fates.
    A stable feature's last fate follows from the mean of its change in the two fits."""
    fit, ranking = fits[0].without_background(), ranked[0].first(fits[0].size)
    phi, matches = fit.directions, _matches(pair, [x.without_background() for x in fits[:2]], trial)
    stable = matches.stability > STABLE
    partners = matches.partner[stable]
    ours, theirs = (_changes(f, r, -1) for f, r in zip(fits[:2], ranked[:2], strict=True))
    ours, theirs = Changes(*(x[stable] for x in ours)), Changes(*(x[partners] for x in theirs))
    least = thresholds(ours, theirs)
    steps = [_changes(fits[0], ranked[0], s) for s in range(len(pair.span))]
    for change, *both in zip(steps[-1], ours, theirs, strict=True):
        change[stable] = torch.stack(both).nanmean(0)
    by_checkpoint = {
        "strength": geometry.strength(phi),
        "capacity": geometry.capacity(fits[0].directions)[:, : fit.size],
        "drift_angle": geometry.drift_angle(phi[0], phi),
        "readout_angle": geometry.readout_angle(phi, ranking.readouts),
        "hull_ratio": _hull_ratios(pair, fit),
        "blame": ranking.blame,
        "blame_old": ranking.blame_old,
        "blame_new": ranking.blame - ranking.blame_old,
    }
    table = pd.DataFrame(
        {
            "feature": np.tile(np.arange(phi.shape[1]), len(pair.span)),
            "checkpoint": np.repeat(pair.span, phi.shape[1]),
            **{name: values.flatten().cpu().numpy() for name, values in by_checkpoint.items()},
            "fate": _fates(fit, steps, least),
        }
    )
    by_feature = recovery_table(pair, fit.features).assign(
        stability=matches.stability.cpu().numpy(),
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


def _fates(fit: Dictionary, steps: Sequence[Changes], least: Thresholds) -> list[str]:
    """At each checkpoint in turn. Least squares shortens directions where the features explain
    less, so between the ends a feature must fade by more than that to count as faded."""
    shrinkage = (
        (fit.explained[[0, -1]].min() / fit.explained).log().div(2).nan_to_num(0).clamp(0, 2)
    )
    found = []
    for change, allowed in zip(steps, shrinkage.tolist(), strict=True):
        named = fates(change, replace(least, fading=least.fading + allowed))
        # What changes in a feature that the old task hardly uses is the later tasks moving in.
        found += [
            x if old or x == "kept" else "new"
            for x, old in zip(named, fit.old.tolist(), strict=True)
        ]
    return found


def _matches(pair: Pair, fits: Sequence[Dictionary], trial: Mapping[str, Tensor]) -> Matches:
    """Over the old task's test images, or the later tasks' for the features that those brought."""
    old = match(*(trial[f"latents {n}"].to(pair.context.device) for n in range(2)))
    rows = pair.rows("test", pair.select(pair.span[1:], "test", _ROWS))
    later = match(*(fit.features(rows) for fit in fits))
    home = fits[0].old
    return Matches(
        old.stability.where(home, later.stability), old.partner.where(home, later.partner)
    )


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
