"""Measures of neural collapse. NaN stands for a measure that its input leaves undefined."""

from dataclasses import dataclass
from math import nan

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.analyses.moments import Moments, rank, ratio


@dataclass(frozen=True)
class Collapse:
    """NC1 to NC3. A perfect simplex with a matching head scores 0, 0, 0 and 1."""

    nc1: float = nan
    """`tr(Σ_W Σ_B⁺) / K`. Undefined unless two means differ and some class has two images."""
    nc2_norms: float = nan
    """The standard deviation of the centred means' norms, over their mean. Needs three classes."""
    nc2_cosines: float = nan
    """The root mean square distance of their cosines from `−1/(K−1)`. Needs three classes."""
    nc3: float = nan
    """The mean cosine between a class's centred head row and its centred mean."""


def neural_collapse(moments: Moments, head: Float[Tensor, "group width"] | None = None) -> Collapse:
    """How nearly the classes that have images form a simplex. `head` has a row for each class."""
    means = _centred(moments.means[moments.present])
    values, axes = _span(means)
    if not len(values):
        return Collapse()
    classes, norms = len(means), means.norm(dim=1)
    # Σ_B = Σ_k values_k² axes_k axes_kᵀ / K, so the two factors of K cancel.
    axes = moments.along(axes)
    nc1 = ((axes @ moments.covariance * axes).sum(1) / values.square()).sum()
    units = means / norms[:, None]
    gaps = (units @ units.T + 1 / (classes - 1)).fill_diagonal_(0)
    rows = None if head is None else _centred(head.to(means)[moments.present])
    return Collapse(
        nc1=float(nc1) if moments.counts.max() > 1 else nan,
        nc2_norms=float(norms.std(correction=0) / norms.mean()) if classes > 2 else nan,
        nc2_cosines=float(gaps.norm()) / (classes * (classes - 1)) ** 0.5 if classes > 2 else nan,
        nc3=nan if rows is None else float(((rows * units).sum(1) / rows.norm(dim=1)).mean()),
    )


def nearest_mean(features: Float[Tensor, "image width"], moments: Moments) -> Int[Tensor, " image"]:
    """The class whose mean is nearest. NC4 is how often the network picks the same."""
    offsets = (-moments.means.square().sum(1) / 2).where(moments.present, -torch.inf)
    return torch.addmm(offsets, features.double(), moments.means.T).argmax(1)


def mean_spectrum(*means: Float[Tensor, "_ width"]) -> Float[Tensor, " value"]:
    """The singular values of class means, with each set of them centred on its own."""
    return torch.linalg.svdvals(torch.cat([_centred(part.double()) for part in means]))


def signal_to_noise(moments: Moments) -> float:
    """`‖μ₁ − μ₂‖² / tr(Σ₁ + Σ₂)`, averaged over all pairs of classes with two images or more."""
    known = moments.counts > 1
    variances = (moments.spreads / moments.counts)[known]
    first, second = torch.triu_indices(len(variances), len(variances), 1, device=known.device)
    ratios = torch.pdist(moments.means[known]).square() / (variances[first] + variances[second])
    return ratio(ratios.sum(), len(ratios))


@dataclass(frozen=True)
class ActiveSplit:
    """Class means, measured from the current means' centre, and split by the span of those."""

    inside: Float[Tensor, " group"]
    outside: Float[Tensor, " group"]
    share: Float[Tensor, " group"]
    """The part of the squared length that lies inside."""
    mixture: Float[Tensor, " group"]
    """Our estimate of the mixture weight π: the length inside, over the current means' length."""


def active_split(
    means: Float[Tensor, "group width"], current: Float[Tensor, "current width"]
) -> ActiveSplit:
    """Split each mean by the active subspace. With one current class there is none."""
    offsets, current = means.double() - current.double().mean(0), _centred(current.double())
    values, axes = _span(current)
    within = offsets @ axes.T
    inside = within.norm(dim=1) * (1 if len(values) else nan)
    return ActiveSplit(
        inside=inside,
        outside=(offsets - within @ axes).norm(dim=1),
        share=(inside / offsets.norm(dim=1)).square(),
        mixture=inside / current.norm(dim=1).mean(),
    )


def _centred(rows: Tensor) -> Tensor:
    # Taking the first row off first leaves equal rows at exactly zero.
    rows = rows - rows[:1]
    return rows - rows.mean(0)


def _span(rows: Tensor) -> tuple[Tensor, Tensor]:
    _, values, axes = torch.linalg.svd(rows, full_matrices=False)
    return values[: rank(values)], axes[: rank(values)]
