"""Measures of a drift: the change in an old task's outputs, (image, output)."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.analyses.moments import ratio

RELATIVE_RIDGE = 0.1
"""The default λ, as a share of the mean of the diagonal of `K_BB`."""


@dataclass(frozen=True)
class Modes:
    """The leading eigenspaces of an old task's kernel `K_AA`, largest first."""

    values: Float[Tensor, " mode"]
    vectors: Float[Tensor, "mode image part"]
    """Orthonormal. A head's have one part, which stands for each output alike."""
    repeats: int = 1
    """The dimension of each eigenspace: for a head, the number of outputs."""

    def coordinates(self, drift: Float[Tensor, "image output"]) -> Float[Tensor, "mode repeat"]:
        """A drift's coordinates in each eigenspace. They are differentiable, and the mean of their
        squares, times μ, is the spectral regulariser."""
        vectors = self.vectors.flatten(1).to(drift)
        return vectors @ drift.reshape(vectors.shape[1], -1)

    def energy(self, drift: Float[Tensor, "image output"]) -> Float[Tensor, " mode"]:
        """The share of a drift's squared norm in each eigenspace; NaN if there is no drift."""
        return self.coordinates(drift).square().sum(1) / drift.square().sum()


def vulnerable_rank(
    modes: Modes, drift: Float[Tensor, "image output"], share: float = 0.9
) -> int | None:
    """The dimension of the fewest leading eigenspaces that hold `share` of a drift's energy, or
    None if these modes hold less."""
    enough = (modes.energy(drift).cumsum(0) >= share).nonzero()
    return (int(enough[0]) + 1) * modes.repeats if len(enough) else None


def principal_angles(first: Modes, second: Modes) -> Float[Tensor, " angle"]:
    """Degrees between the spans of two sets of modes on the same images, smallest first."""
    overlaps = first.vectors.flatten(1).double() @ second.vectors.flatten(1).double().T
    return torch.linalg.svdvals(overlaps).clamp(max=1).acos().rad2deg()


@dataclass(frozen=True)
class Agreement:
    """How a forecast compares with the drift observed. NaN where either is zero."""

    cosine: float
    centred_cosine: float
    """After taking off each output's mean over the images, which is the easy part to guess."""
    norm_ratio: float


def agreement(
    predicted: Float[Tensor, "image output"], observed: Float[Tensor, "image output"]
) -> Agreement:
    """Compare two drifts."""

    def cosine(a: Tensor, b: Tensor) -> float:
        return ratio((a * b).sum(), a.norm() * b.norm())

    predicted, observed = predicted.double(), observed.to(predicted.device).double()
    return Agreement(
        cosine(predicted, observed),
        cosine(predicted - predicted.mean(0), observed - observed.mean(0)),
        ratio(predicted.norm(), observed.norm()),
    )
