"""First and second moments of each class, in float64, gathered a batch at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import nan
from operator import add
from typing import SupportsFloat

import torch
from jaxtyping import Float, Int
from torch import Tensor

ROUNDING = 1e-5
"""Singular values below this share of the largest are float32's rounding, and count as zero."""


@dataclass(frozen=True, eq=False)
class Moments:
    """Add two to pool two batches of the same classes. A class with no image has a mean of zero."""

    counts: Float[Tensor, " group"]
    means: Float[Tensor, "group width"]
    spreads: Float[Tensor, " group"]
    """Each class's summed squared distance from its mean."""
    scatter: Float[Tensor, "axis axis"]
    """The summed outer product of every image's offset from its class's mean."""
    basis: Float[Tensor, "width axis"] | None = None
    """Orthonormal axes, if the scatter is kept only along those."""

    def __add__(self, other: "Moments") -> "Moments":
        counts, gaps = self.counts + other.counts, other.means - self.means
        share = other.counts / counts.clamp(min=1)
        between = gaps * (self.counts * share).sqrt()[:, None]
        return Moments(
            counts,
            self.means + share[:, None] * gaps,
            self.spreads + other.spreads + between.square().sum(1),
            self.scatter + other.scatter + self.along(between).T @ self.along(between),
            self.basis,
        )

    def along(self, vectors: Float[Tensor, "row width"]) -> Float[Tensor, "row axis"]:
        """Vectors in the coordinates of the scatter."""
        return vectors if self.basis is None else vectors @ self.basis

    @property
    def present(self) -> Tensor:
        """Which classes have an image."""
        return self.counts > 0

    @property
    def covariance(self) -> Float[Tensor, "axis axis"]:
        """The pooled covariance within classes, Σ_W."""
        return self.scatter / self.counts.sum().clamp(min=1)


def class_moments(
    features: Float[Tensor, "image width"],
    classes: Int[Tensor, " image"],
    count: int | None = None,
    basis: Float[Tensor, "width axis"] | None = None,
) -> Moments:
    """The moments of classes 0 to `count` − 1. By default the last is the largest in `classes`."""
    count = int(classes.max()) + 1 if count is None else count

    def of(h: Tensor, y: Tensor) -> Moments:
        counts = y.bincount(minlength=count).to(h)
        means = h.new_zeros(count, h.shape[1]).index_add(0, y, h) / counts.clamp(min=1)[:, None]
        offsets = h - means[y]
        spreads = h.new_zeros(count).index_add(0, y, offsets.norm(dim=1).square())
        offsets = offsets if basis is None else offsets @ basis
        return Moments(counts, means, spreads, offsets.T @ offsets, basis)

    batches = zip(features.split(4096), classes.to(features.device).split(4096), strict=True)
    return pooled(of(h.double(), y) for h, y in batches)


def pooled(parts: Iterable[Moments]) -> Moments:
    """The moments of several batches of the same classes."""
    return reduce(add, parts)


def joined(parts: Sequence[Moments]) -> Moments:
    """The moments of several sets of different classes, one set after another."""
    return Moments(
        torch.cat([part.counts for part in parts]),
        torch.cat([part.means for part in parts]),
        torch.cat([part.spreads for part in parts]),
        reduce(add, (part.scatter for part in parts)),
        parts[0].basis,
    )


def spectrum(covariance: Float[Tensor, "width width"]) -> Float[Tensor, " width"]:
    """The standard deviation along each principal axis, largest first."""
    return torch.linalg.eigvalsh(covariance).clamp(min=0).sqrt().flip(0)


def rank(singular_values: Float[Tensor, " value"]) -> int:
    """How many singular values, given largest first, are more than rounding."""
    return int((singular_values > ROUNDING * singular_values[:1]).sum())


def effective_rank(singular_values: Float[Tensor, " value"]) -> float:
    """The exponential of the entropy of the singular values' shares; zero if all are zero."""
    total = singular_values.sum()
    return float(torch.special.entr(singular_values / total).sum().exp()) if total > 0 else 0.0


def ratio(numerator: SupportsFloat, denominator: SupportsFloat) -> float:
    """A quotient, or NaN, which tables show as undefined, where the denominator is zero."""
    return float(numerator) / float(denominator) if denominator != 0 else nan
