"""Stability: whether independent dictionaries find a feature too."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from crosscoders import correlations

STABLE = 0.7


@dataclass(frozen=True)
class Matches:
    """Each feature's best correlation with a feature of another dictionary, and which that is."""

    stability: Float[Tensor, " feature"]
    partner: Int[Tensor, " feature"]


def match(latents: Float[Tensor, "row feature"], others: Float[Tensor, "row other"]) -> Matches:
    """Match two dictionaries' features by their values on the same rows."""
    best = pad(correlations(latents, others), (0, not others.shape[1])).max(1)
    return Matches(best.values.clamp(0, 1), best.indices)


def stability(
    latents: Float[Tensor, "row feature"],
    first: Float[Tensor, "row first"],
    second: Float[Tensor, "row second"],
) -> Float[Tensor, " feature"]:
    """How well each feature recurs in two dictionaries of disjoint halves of its images.

    Each half shares images with the feature's own dictionary, but nothing with the other half. So
    this is the least of the three correlations among a feature and its two matches.
    """
    ours, theirs = match(latents, first), match(latents, second)
    between = pad(correlations(first, second), (0, 1, 0, 1))[ours.partner, theirs.partner]
    return torch.stack([between, ours.stability, theirs.stability]).amin(0).clamp_min(0)
