"""Stability: whether independent fits find a feature too."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.features.geometry import unit

STABLE = 0.7


@dataclass(frozen=True)
class Matches:
    """Each feature's best correlation with a feature of another fit, and which that is."""

    stability: Float[Tensor, " feature"]
    partner: Int[Tensor, " feature"]


def correlations(
    latents: Float[Tensor, "row feature"], others: Float[Tensor, "row other"]
) -> Float[Tensor, "feature other"]:
    """Pearson correlations over the rows; 0 for a feature that never varies."""
    return unit((latents - latents.mean(0)).T) @ unit((others - others.mean(0)).T).T


def match(latents: Float[Tensor, "row feature"], others: Float[Tensor, "row other"]) -> Matches:
    """Match two fits' features by their values on the same rows."""
    best = torch.nn.functional.pad(correlations(latents, others), (0, not others.shape[1])).max(1)
    return Matches(best.values.clamp(0, 1), best.indices)


def replicate(
    latents: Float[Tensor, "row feature"],
    first: Float[Tensor, "row first"],
    second: Float[Tensor, "row second"],
) -> tuple[Float[Tensor, " feature"], Int[Tensor, "2 feature"]]:
    """Each feature's stability, and its match in each of two fits to disjoint halves of its images.

    The halves share images with the feature's own fit but not with each other, so stability is the
    least of the three correlations among a feature and its two matches.
    """
    matches = [match(latents, half) for half in (first, second)]
    ours, theirs = (found.partner for found in matches)
    between = torch.nn.functional.pad(correlations(first, second), (0, 1, 0, 1))[ours, theirs]
    least = torch.stack([between, *(found.stability for found in matches)]).amin(0)
    return least.clamp_min(0), torch.stack([ours, theirs])
