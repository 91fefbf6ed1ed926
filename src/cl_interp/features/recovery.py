"""Lost or hidden: whether a checkpoint, alone, still holds a feature."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from scipy.stats import rankdata
from torch import Tensor


@dataclass(frozen=True)
class Recovery:
    """Scores on test rows. They are NaN for a feature that never varies there."""

    recoverability: Float[Tensor, " feature"]
    """R² of the best affine map from the activations to the latent."""
    decodability: Float[Tensor, " feature"]
    """Area under the ROC curve of a linear probe for whether it fires; chance is 0.5."""


def recovery(
    train: Float[Tensor, "row width"],
    train_latents: Float[Tensor, "row feature"],
    test: Float[Tensor, "test width"],
    test_latents: Float[Tensor, "test feature"],
) -> Recovery:
    """Predict each latent from one checkpoint's activations. Shuffle `train_latents` for a
    control."""
    targets = torch.cat([train_latents, (train_latents > 0).to(train)], 1)
    values, scores = _ridge(train, targets, test).tensor_split(2, 1)
    error = (values - test_latents).square().mean(0)
    variance = test_latents.var(0, correction=0)
    explained = torch.where(variance > 0, 1 - error / variance, torch.nan)
    return Recovery(explained, area_under_curve(scores, test_latents > 0))


def _ridge(train: Tensor, targets: Tensor, test: Tensor) -> Tensor:
    """Ridge regression, with each target's penalty chosen by generalised cross-validation."""
    mean, centre = train.mean(0), targets.mean(0)
    x, y = (train - mean).double(), (targets - centre).double()
    variances, axes = torch.linalg.eigh(x.T @ x)
    variances = variances.clamp_min(0)
    moments = axes.T @ (x.T @ y)
    penalties = (variances.max() + 1e-30) * torch.logspace(-7, 1, 9).to(x)[:, None]
    gains = 1 / (variances + penalties)
    errors = y.square().sum(0) - (2 * gains - variances * gains**2) @ moments.square()
    freedom = (len(x) - 1 - (variances * gains).sum(1, keepdim=True)).clamp_min(1e-3)
    weights = axes @ (gains[(errors / freedom**2).argmin(0)].T * moments)
    return (test - mean) @ weights.to(test) + centre


def area_under_curve(
    scores: Float[Tensor, "row feature"], fires: Bool[Tensor, "row feature"]
) -> Float[Tensor, " feature"]:
    """The chance that a row on which the feature fires outscores one on which it does not."""
    ranks = torch.from_numpy(rankdata(scores.T.contiguous().cpu(), axis=1).T).to(scores.device)
    firing = fires.sum(0).double()
    wins = (ranks * fires).sum(0) - firing * (firing + 1) / 2
    return (wins / (firing * (len(fires) - firing))).to(scores)


def verdicts(before: Recovery, after: Recovery, shuffled: Recovery) -> list[str]:
    """By the share that the later checkpoint keeps of what the earlier one had above chance:
    "hidden" from a half, "lost" under a fifth, and "weakened" between. It is "unknown" where the
    earlier one had little."""
    floor = shuffled.recoverability.clamp_min(0)
    had = before.recoverability - floor
    kept = (after.recoverability - floor) / had
    names = ("lost", "weakened", "hidden")
    levels = torch.bucketize(kept, torch.tensor([0.2, 0.5]).to(kept), right=True).tolist()
    return [names[x] if known else "unknown" for x, known in zip(levels, had > 0.1, strict=True)]
