"""Principal axes, and their rotation into one-sided independent components."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class Axes:
    """The principal axes of two checkpoints' activations, each scaled to the same variance first.

    Read with `(x.flatten(1) - mean) @ readers.T`.
    """

    mean: Float[Tensor, " input"]
    readers: Float[Tensor, "axis input"]
    variances: Float[Tensor, " axis"]

    def rank(self, share: float) -> int:
        """How many axes hold this share of the variance."""
        held = self.variances.cumsum(0)
        return min(int((held < share * held[-1]).sum()) + 1, len(held))

    def scores(
        self, rows: Float[Tensor, "row checkpoint width"], rank: int
    ) -> Float[Tensor, "row rank"]:
        """Coordinates along the leading axes."""
        return (rows.flatten(1) - self.mean) @ self.readers[:rank].T


def principal_axes(rows: Float[Tensor, "row checkpoint width"]) -> Axes:
    """Axes in order of falling variance, each pointing to its longer tail."""
    centred = rows - rows.mean(0)
    spread = centred.square().sum(2, keepdim=True).mean(0).sqrt()
    weight = torch.where(spread > 0, 1 / spread, 0).expand(rows.shape[1:]).flatten()
    x = centred.flatten(1) * weight
    variances, vectors = torch.linalg.eigh((x.T @ x / len(x)).double())
    variances, vectors = variances.flip(0).to(x).clamp_min(1e-12), vectors.flip(1).to(x)
    return Axes(rows.mean(0).flatten(), vectors.T * weight, variances)


def skewed_rotation(
    whitened: Float[Tensor, "row axis"], variances: Float[Tensor, " axis"], steps: int = 200
) -> Float[Tensor, "axis axis"]:
    """The rotation that maximises Σ skewness² + Σ (log variance)², by fixed-point iteration.

    A feature is present or absent, so its values are skewed, and a third moment varies far less
    between samples than the fourth that ICA usually takes. Among directions with no skew, which
    ICA would mix at random, the second term prefers the principal axes.
    """
    lengths = whitened.norm(dim=1, keepdim=True)
    u = whitened * (lengths.quantile(0.99) / lengths.clamp_min(1e-12)).clamp(max=1)
    size = (variances / variances[-1]).log()
    size = size / size[0].clamp_min(1)
    rotation = torch.eye(len(variances)).to(u)
    for _ in range(steps):
        skew_pull, size_pull = (u @ rotation.T).square().T @ u / len(u), rotation * size
        ascent = sum(
            pull * (pull * rotation).sum(1, keepdim=True) for pull in (skew_pull, size_pull)
        )
        left, _, right = torch.linalg.svd(ascent + 0.05 * rotation)
        previous, rotation = rotation, left @ right
        if (previous * rotation).sum(1).abs().min() > 1 - 1e-5:
            break
    return rotation
