"""The coordinates in which a pool starts: principal axes, half whitened."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders.activations import checked
from crosscoders.errors import DataError
from crosscoders.model import Crosscoder
from crosscoders.scaling import Scaling, fit_scaling, row_weights

WHITENING = 0.25
"""Each axis is divided by this power of its variance. Full whitening, 0.5, magnifies noise; with
none, the few axes that a classifier stretches take up the whole dictionary."""
ROUNDING = 1e-6
"""Axes with less than this share of the largest variance hold only rounding."""
SCALING_ROWS = 4096


@dataclass(frozen=True)
class Projection:
    """An affine map from the activations at all checkpoints to a few coordinates."""

    scaling: Scaling
    matrix: Float[Tensor, "unit axis"]

    def crosscoder(
        self, weight: Float[Tensor, "latent axis"], bias: Float[Tensor, " latent"]
    ) -> Crosscoder:
        """A crosscoder of the activations with this encoder of the coordinates, and no decoder."""
        centre = self.scaling.centre
        encoder = (weight @ self.matrix.T).unflatten(1, centre.shape) / self.scaling.scale
        bias = bias - encoder.flatten(1) @ centre.flatten()
        return Crosscoder(encoder, bias, torch.zeros_like(encoder), centre)


def principal_projection(
    batches: Sequence[Tensor], device: torch.device, random: torch.Generator
) -> tuple[Projection, Float[Tensor, "row axis"]]:
    """The projection, and each row's coordinates. Only those are held in memory, and only as
    many axes are kept as the rows can pin down: twice the square root of their number.

    A huge row is shortened, so that it counts as it does in training.
    """
    count, sample = _sample(batches, random)
    scaling = fit_scaling(sample.to(device))

    def scaled() -> Iterator[Tensor]:
        for batch in batches:
            x = scaling.apply(batch.detach().to(device))
            yield x.mul_(row_weights(x).sqrt_())

    inputs, axes = sample.shape[1] * sample.shape[2], math.ceil(2 * math.sqrt(count))
    if inputs <= 2 * axes:
        basis = torch.eye(inputs, device=device)
    else:  # Subspace iteration, with a few axes to spare.
        basis = torch.randn(inputs, min(axes + 16, inputs), generator=random).to(device)
        for _ in range(2):
            basis = torch.linalg.qr(sum(x.T @ (x @ basis) for x in scaled())).Q
    rows = torch.cat([x @ basis for x in scaled()])
    covariance = rows.T @ rows / count
    variances, rotation = (x.flip(-1)[..., :axes] for x in torch.linalg.eigh(covariance.double()))
    real = variances > ROUNDING * variances[0]
    rotation = (rotation[:, real] * variances[real] ** -WHITENING).float()
    return Projection(scaling, basis @ rotation), rows @ rotation


def _sample(batches: Sequence[Tensor], random: torch.Generator) -> tuple[int, Tensor]:
    """The number of rows, and some rows from every batch, all of which are checked."""
    count = 0
    parts: list[Tensor] = []
    for batch in batches:
        batch = checked(batch, parts[0].shape[1:] if parts else None)
        count += len(batch)
        share = math.ceil(SCALING_ROWS / len(batches))
        parts.append(batch[torch.randperm(len(batch), generator=random)[:share]])
    if not count:
        raise DataError("There are no activations: the tensor or the list is empty.")
    return count, torch.cat(parts)
