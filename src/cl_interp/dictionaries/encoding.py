"""From activations to latents, and from latents to directions."""

import torch
from jaxtyping import Float
from torch import Tensor

from crosscoders import Crosscoder

NEGLIGIBLE = 0.1
"""A latent whose part of a row is under this share of the largest part does not fire."""


def encode(coder: Crosscoder, rows: Float[Tensor, "row 2 width"]) -> Float[Tensor, "row latent"]:
    """A TopK encoder only chooses the latents; least squares then gives their values.

    A linear encoder cannot tell apart features in superposition, and its error would pass into
    every measure. Solving for the few values removes about two thirds of the residual.
    """
    latents = coder.encode(rows)
    if coder.kind != "topk" or coder.k is None:
        return latents
    values, chosen = latents.topk(coder.k)
    directions = coder.directions.flatten(1)
    gram = (directions @ directions.T)[chosen[:, :, None], chosen[:, None]]
    wanted = ((rows - coder.offset).flatten(1) @ directions.T).gather(1, chosen)
    own = gram.diagonal(dim1=1, dim2=2)
    fires = (values > 0) & (own > 0)
    for _ in range(2):  # once to find the negligible ones, and once without them
        among = gram * (fires[:, :, None] & fires[:, None])
        values = torch.linalg.solve(among + torch.diag_embed(1e-3 * own + ~fires), wanted * fires)
        parts = values * own.sqrt()
        fires = parts > NEGLIGIBLE * parts.amax(1, keepdim=True).clamp_min(0)
    return torch.zeros_like(latents).scatter(1, chosen, values * fires)


def energies(coder: Crosscoder, latents: Float[Tensor, "row latent"]) -> Float[Tensor, " latent"]:
    """The variance of each latent's part of the reconstruction."""
    return latents.var(0) * coder.directions.square().sum((1, 2))


def regressor(latents: Float[Tensor, "row latent"]) -> Float[Tensor, "latent row"]:
    """The matrix that takes any activations on these rows to their least-squares directions."""
    centred = (latents - latents.mean(0)).double()
    scatter = centred.T @ centred
    # A trace of a ridge lets collinear latents share a direction, and gives constant ones none.
    scatter.diagonal().mul_(1 + 1e-8).add_(scatter.diagonal() == 0)
    return torch.cholesky_solve(centred.T, torch.linalg.cholesky(scatter)).float()
