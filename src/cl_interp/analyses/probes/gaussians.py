"""Head repair: keep a Gaussian for each class, carry it along as the features drift, and fit
the head to the Gaussians.

A buffer's own statistics make a poor head, because the network has memorised it. Here it only
helps to fit the drift, beside all of the current task's images. Its relatives are LDC (arXiv
2407.08536), AdaGauss (2409.18265) and DPCR (2503.05423).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.analyses.moments import class_moments
from cl_interp.analyses.probes.logistic import NEVER, fit_probe
from cl_interp.errors import InputError
from cl_interp.models.readouts import Head

_BUFFER_WEIGHT = 5.0
"""How many current images a replayed one counts for in fitting the drift."""
_BUFFER_NOISE = 0.8
"""The share of the unexplained drift's covariance that is taken from the replayed images."""
_RIDGE = 3e-3
"""For the drift and for the head, relative to the mean variance of a unit."""


@dataclass(frozen=True)
class Views:
    """The same images at the latest checkpoints, oldest first. Two will do; more do better."""

    features: Sequence[Tensor]
    targets: Int[Tensor, " image"]

    def __post_init__(self) -> None:
        if not self.features or any(len(h) != len(self.targets) for h in self.features):
            raise InputError("`Views` needs at least one checkpoint, each with a row per target.")


@dataclass(frozen=True)
class Memory:
    """All that is kept of the classes learned so far."""

    targets: Int[Tensor, " group"]
    means: Sequence[Tensor]
    """The class means, (group, width), at each of the latest checkpoints."""
    covariances: Float[Tensor, "#group width width"]
    """At the latest checkpoint: one for each class, or one for all."""


@torch.no_grad()
def remember(
    memory: Memory | None, current: Views, buffer: Views | None = None, shared: bool = False
) -> Memory:
    """Call when a task ends, with its training images and the old ones that it replayed.
    `shared` keeps one covariance for all classes, which is smaller and repairs a little less."""
    targets, places = current.targets.to(current.features[-1].device).unique(return_inverse=True)
    h = current.features[-1]
    means = [class_moments(features, places).means for features in current.features]
    sets = [places >= 0] if shared else [places == place for place in range(len(targets))]
    covariances = torch.stack([class_moments(h[x], places[x]).covariance.float() for x in sets])
    if memory is None:
        return Memory(targets, means, covariances)
    old = _drift_compensated(memory, current, buffer)
    if shared:
        share = len(targets) / (len(targets) + len(old.targets))
        covariances = old.covariances.mean(0, keepdim=True).lerp(covariances, share)
    else:
        covariances = torch.cat([old.covariances.expand(len(old.targets), -1, -1), covariances])
    means = [torch.cat(pair) for pair in zip(old.means, means[-len(old.means) :], strict=True)]
    return Memory(torch.cat([old.targets, targets]), means, covariances)


def _drift_compensated(memory: Memory, current: Views, buffer: Views | None) -> Memory:
    """The old classes at the new checkpoint. Their means follow an affine map from all the earlier
    views, and their covariances one from the last, plus the noise that it leaves."""
    sets = [current] if buffer is None else [current, buffer]
    earlier = min(len(memory.means), *(len(views.features) - 1 for views in sets))
    if not earlier:
        raise InputError("After the first task, `Views` needs the checkpoint before it too.")
    *before, after = (
        torch.cat([x.features[i] for x in sets]).double() for i in range(-earlier - 1, 0)
    )
    weights, fresh = after.new_full((len(after),), _BUFFER_WEIGHT), len(current.targets)
    weights[:fresh] = 1
    means = memory.means[-earlier:]
    slope, offset = _drift(before, after, weights)
    carried = torch.cat(list(means), dim=1) @ slope + offset

    slope, offset = _drift(before[-1:], after, weights)
    residuals = after - before[-1] @ slope - offset
    noise = class_moments(residuals[:fresh], weights.new_zeros(fresh).long()).covariance
    if buffer is not None and len(buffer.targets):
        replayed = class_moments(residuals[fresh:], buffer.targets)
        freedom = len(buffer.targets) - int(replayed.present.sum())
        trust = _BUFFER_NOISE * min(1, freedom / len(noise))
        noise = noise.lerp(replayed.scatter / max(freedom, 1), trust)
    covariances = slope.T.float() @ memory.covariances @ slope.float() + noise.float()
    return Memory(memory.targets, [*means, carried], covariances)


def _drift(before: list[Tensor], after: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The slope and offset of a weighted regression, with a ridge toward no drift at all."""
    x, shares = torch.cat(before, dim=1), weights / weights.sum()
    still = x.new_zeros(x.shape[1], after.shape[1])
    still[-before[-1].shape[1] :].fill_diagonal_(1)
    centre = shares @ x
    x -= centre
    gram, cross = x.T * shares @ x, x.T * shares @ after
    ridge = (_RIDGE * float(gram.diagonal().mean()) or 1.0) * torch.eye(len(gram)).to(gram)
    slope = torch.linalg.solve(gram + ridge, cross + ridge @ still)
    return slope, shares @ after - centre @ slope


@torch.no_grad()
def repaired_head(
    memory: Memory,
    outputs: int | None = None,
    rivals: Sequence[Tensor] | None = None,
    seed: int = 0,
) -> Head:
    """A linear head with `outputs` rows, fitted to draws from the remembered Gaussians.
    With separate heads, `rivals` lists the targets of each."""
    means = memory.means[-1].float()
    (classes, width), noise = means.shape, torch.Generator().manual_seed(seed)
    variances = (
        memory.covariances.diagonal(dim1=1, dim2=2).mean(),
        means.var(0, correction=0).mean(),
    )
    # With one image a class there is no variance, and the means' own spread sets the scale.
    variance = float(variances[0] + 1e-3 * variances[1]) or 1.0
    pairs = max(16, min(300 * width, 30_000) // classes)
    draws = means.new_empty(classes, 2 * pairs, width)
    for place, covariance in enumerate(memory.covariances.expand(classes, -1, -1)):
        lift = 1e-5 * (variance + covariance.trace()) * torch.eye(width).to(means) / width**0.5
        root = torch.linalg.cholesky((covariance + lift).double()).float()
        offsets = torch.randn(pairs, width, generator=noise).to(means) @ root.T
        draws[place] = means[place] + torch.cat([offsets, -offsets])

    weight = means.new_zeros(outputs or int(memory.targets.max()) + 1, width)
    bias = means.new_full((len(weight),), NEVER)
    for among in [memory.targets] if rivals is None else rivals:
        chosen = torch.isin(memory.targets, among.to(means.device))
        h, rows = draws[chosen].flatten(0, 1), memory.targets[chosen]
        c = 1 / (_RIDGE * variance * len(h))
        head = fit_probe(h, rows.repeat_interleave(2 * pairs), len(weight), c=c, tolerance=1e-4)
        weight[rows], bias[rows] = head.weight[rows], head.bias[rows]
    return Head(weight, bias)
