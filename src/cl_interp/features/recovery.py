"""Lost or hidden: whether a checkpoint, alone, still holds a feature."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cl_interp.features.regression import RidgeRegression

KNOWN = 0.1
"""The recoverability above chance from which a checkpoint counts as holding a feature."""
_CUTS = (-30.0, -1.0, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The thresholds tried, in standard deviations of a probe's output. The first leaves it linear."""
_FEATURES_AT_ONCE = 1024


@dataclass(frozen=True)
class Probes:
    """Predicts each feature from one checkpoint, as `floor + gain * relu(h @ weight + bias)`."""

    weight: Float[Tensor, "width feature"]
    bias: Float[Tensor, " feature"]
    gain: Float[Tensor, " feature"]
    floor: Float[Tensor, " feature"]

    def scores(self, h: Float[Tensor, "*row width"]) -> Float[Tensor, "*row feature"]:
        """The linear part."""
        return h @ self.weight + self.bias

    def __call__(self, h: Float[Tensor, "*row width"]) -> Float[Tensor, "*row feature"]:
        """The features' predicted values."""
        return self.floor + self.gain * self.scores(h).relu()


class ProbeFitter:
    """Fits probes to one checkpoint's rows. Ridge regression finds each probe's direction; every
    fifth row is kept from it, to set the threshold and the gain."""

    def __init__(self, rows: Float[Tensor, "row width"]) -> None:
        order = torch.arange(len(rows), device=rows.device)
        self._held, self._fitted = order[order % 5 == 0], order[order % 5 > 0]
        self._ridge, self._held_rows = RidgeRegression(rows[self._fitted]), rows[self._held]

    def __call__(self, latents: Float[Tensor, "row feature"]) -> Probes:
        """Probes for these latents, dense or sparse."""
        features = torch.arange(latents.shape[1], device=latents.device)
        parts = [
            vars(self._fit(latents.index_select(1, some).to_dense()))
            for some in features.split(_FEATURES_AT_ONCE)
        ]
        return Probes(**{name: torch.cat([part[name] for part in parts], -1) for name in parts[0]})

    def _fit(self, latents: Tensor) -> Probes:
        linear = self._ridge.fit(latents[self._fitted], each=True).predict
        scores, wanted = linear(self._held_rows), latents[self._held]
        mean = scores.mean(0)
        spread = (scores - mean).square().mean(0).sqrt()
        cuts = mean + spread * torch.tensor(_CUTS).to(mean)[:, None]
        gains, floors, explained = (torch.zeros_like(cuts) for _ in range(3))
        for n, cut in enumerate(cuts):
            above = (scores - cut).relu_()
            centred = above - above.mean(0)
            covariance = (centred * (wanted - wanted.mean(0))).sum(0).clamp_min(0)
            gains[n] = covariance / centred.square().sum(0).clamp_min(1e-30)
            floors[n], explained[n] = (wanted - gains[n] * above).mean(0), gains[n] * covariance
        best = explained.argmax(0, keepdim=True)
        cut, gain, floor = (x.gather(0, best)[0] for x in (cuts, gains, floors))
        return Probes(linear.weight, linear.bias - cut, gain, floor)


@dataclass(frozen=True)
class Recovery:
    """Probes' scores on test rows. They are NaN for a feature that never varies there."""

    recoverability: Float[Tensor, " feature"]
    """R² of the predicted latent."""
    decodability: Float[Tensor, " feature"]
    """Area under the ROC curve for whether it fires; chance is 0.5."""


def recovery(
    probes: Probes, test: Float[Tensor, "row width"], latents: Float[Tensor, "row feature"]
) -> Recovery:
    """How well the probes predict the latents, dense or sparse, from the test rows."""
    latents = latents.to_dense()
    error, variance = (probes(test) - latents).square().mean(0), (latents - latents.mean(0)) ** 2
    explained = torch.where(variance.mean(0) > 0, 1 - error / variance.mean(0), torch.nan)
    return Recovery(explained, area_under_curve(probes.scores(test), latents > 0))


def area_under_curve(
    scores: Float[Tensor, "row feature"], fires: Bool[Tensor, "row feature"]
) -> Float[Tensor, " feature"]:
    """The chance that a row on which the feature fires outscores one on which it does not."""
    columns = zip(
        scores.T.contiguous().cpu().numpy(), fires.T.contiguous().cpu().numpy(), strict=True
    )
    areas = []
    for values, firing in columns:
        positive, negative = np.sort(values[firing]), np.sort(values[~firing])
        wins = (
            negative.searchsorted(positive) + negative.searchsorted(positive, "right")
        ).sum() / 2
        areas.append(wins / pairs if (pairs := len(positive) * len(negative)) else np.nan)
    return torch.tensor(areas).to(scores)


def information_kept(
    before: Recovery, after: Recovery, shuffled: Recovery
) -> Float[Tensor, " feature"]:
    """The share of the earlier checkpoint's recoverability, above chance, that the later one has.
    NaN where the earlier one had little."""
    floor = shuffled.recoverability.clamp_min(0)
    had = before.recoverability - floor
    return torch.where(had > KNOWN, (after.recoverability - floor) / had, torch.nan)


def verdicts(kept: Float[Tensor, " feature"]) -> list[str]:
    """ "hidden" where half of the information is kept, "lost" under a fifth, "weakened" between,
    and "unknown" for NaN."""
    names = ("lost", "weakened", "hidden", "unknown")
    levels = torch.bucketize(kept.contiguous(), torch.tensor([0.2, 0.5]).to(kept), right=True)
    return [names[level] for level in levels.masked_fill(kept.isnan(), 3).tolist()]
