"""Least-squares directions for given latents: no shrinkage, at any checkpoint."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import torch
from jaxtyping import Float64
from torch import Tensor

from crosscoders.activations import Activations, blocks, is_finite
from crosscoders.errors import DataError
from crosscoders.model import Crosscoder

RIDGE = 1e-6
"""Combinations of standardised latents with less variance than this count as collinear."""


def refit(coder: Crosscoder, activations: Activations) -> Crosscoder:
    """`coder` with the directions and offset that best explain `activations` from its latents.

    This frees whole directions where Latent Scaling frees only their lengths. A latent that never
    fires on `activations` gets the zero direction.
    """
    rows = (
        x.to(coder.bias.device) for x in blocks(activations, coder.offset.shape, len(coder.bias))
    )
    directions, offset = least_squares((coder.encode(x), x) for x in rows)
    return replace(coder, directions=directions.float(), offset=offset.float())


def least_squares(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Minimise ‖latents @ directions + offset − targets‖² in one pass, in float64.

    Each batch is (latents (n, L), targets (n, ...)). Returns (directions (L, ...), offset (...))
    in the targets' dtype. Constant latents get zero, and collinear ones share their direction.
    Each vector along the targets' last axis is solved by itself, so equal checkpoints give
    bit-equal directions.
    """
    pairs = (pair for pair in batches if len(pair[0]) or len(pair[1]))
    if (first := next(pairs, None)) is None:
        raise DataError("There are no rows to fit: the batches are empty or the iterator used up.")
    _check_pair(first, first)
    shape, dtype = first[1].shape[1:], torch.promote_types(first[1].dtype, torch.float32)

    # Sums are taken about the first row: a large mean costs no digits, and a constant is exactly 0.
    z0, y0 = first[0][0].detach().double(), _by_vector(first[1][:1])
    count, z_sum, y_sum = 0, torch.zeros_like(z0), torch.zeros_like(y0)
    zz, zy = z0.new_zeros(len(z0), len(z0)), [y.new_zeros(len(z0), y.shape[1]) for y in y0]
    for pair in chain([first], pairs):
        _check_pair(pair, first)
        z, y = pair[0].detach() - z0, _by_vector(pair[1]) - y0
        count += len(z)
        z_sum += z.sum(0)
        zz.addmm_(z.T, z)
        for total, product, vectors in zip(y_sum, zy, map(torch.clone, y), strict=True):
            total += vectors.sum(0)
            product.addmm_(z.T, vectors)
    if not (is_finite(zz) and is_finite(y_sum)):
        raise DataError("The latents or the targets hold NaN or infinity.")

    z_mean, y_mean = z_sum / count, y_sum / count
    directions = _solve(
        zz.addr_(z_sum, z_mean, alpha=-1),
        [product - z_sum[:, None] * mean for product, mean in zip(zy, y_mean, strict=True)],
    )
    offset = y0 + y_mean - torch.stack([(z0 + z_mean)[None] @ d for d in directions])
    return torch.stack(directions, 1).reshape(-1, *shape).to(dtype), offset.reshape(shape).to(dtype)


def _by_vector(targets: Tensor) -> Float64[Tensor, "vector row width"]:
    width = targets.shape[-1] if targets.ndim > 1 else 1
    return targets.detach().reshape(len(targets), -1, width).transpose(0, 1).double().contiguous()


def _check_pair(pair: tuple[Tensor, Tensor], first: tuple[Tensor, Tensor]) -> None:
    (z, y), (z0, y0) = pair, first
    if (
        z.ndim != 2
        or len(z) != len(y)
        or (z.shape[1:], y.shape[1:]) != (z0.shape[1:], y0.shape[1:])
    ):
        raise DataError(
            "Each batch must be latents (n, L) and targets (n, ...), alike from batch to batch; "
            f"got {tuple(z.shape)} and {tuple(y.shape)}."
        )


def _solve(covariance: Float64[Tensor, "latent latent"], sides: list[Tensor]) -> list[Tensor]:
    """Solve for each right-hand side by ridge regression, with the ridge's bias refined away."""
    variance = covariance.diagonal()
    scale = torch.where(variance > 0, variance.rsqrt(), 0)[:, None]
    correlation = scale * covariance * scale.T
    correlation.diagonal().add_(RIDGE)
    factor = torch.linalg.cholesky(correlation)

    def solve(side: Tensor) -> Tensor:
        solution = torch.zeros_like(side)
        for _ in range(3):
            solution = torch.cholesky_solve(scale * side + RIDGE * solution, factor)
        return scale * solution

    return [solve(side) for side in sides]
