"""The account: lost accuracy, shared out among the things that differ between two checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import factorial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cl_interp.features.fates import GONE
from cl_interp.features.geometry import strength, unit

SWAPS = ("fading", "rotation", "shift", "unexplained", "readout")
CAUSES = ("competition", "fading", "rotation", "shift", "readout", "unexplained")


@dataclass(frozen=True)
class Side:
    """One checkpoint's view of some images: h = mean + centred latents · directions + residual."""

    activations: Float[Tensor, "image position width"]
    mean: Float[Tensor, "position width"]
    directions: Float[Tensor, "feature width"]
    right: Callable[[Tensor], Tensor]
    """Which images this checkpoint's readout gets right from given activations, choosing among
    the classes of the earlier checkpoint."""


def mixed_directions(
    before: Float[Tensor, "feature width"], after: Float[Tensor, "feature width"]
) -> Float[Tensor, "2 2 feature width"]:
    """`[i, j]` has the lengths of checkpoint i and the directions of checkpoint j.

    What is left of a deleted feature points nowhere in particular, so all its change is fading;
    likewise for a new one.
    """
    old, new = strength(before)[:, None], strength(after)[:, None]
    one_sided = torch.minimum(old, new) <= GONE * torch.maximum(old, new)
    unturned = one_sided | (unit(before) == unit(after)).all(1, keepdim=True)
    turned = torch.where(unturned, before, torch.where(old == new, after, old * unit(after)))
    faded = torch.where(unturned, after, torch.where(old == new, before, new * unit(before)))
    return torch.stack([before, turned, faded, after]).unflatten(0, (2, 2))


def mixtures(
    latents: Float[Tensor, "image position feature"], before: Side, after: Side
) -> Bool[Tensor, "2 2 2 2 2 image"]:
    """Which images are right under each mixture of the two checkpoints, from centred latents.

    The axes are `SWAPS`; index 0 takes the earlier checkpoint's version and 1 the later's.
    """
    sides = (before, after)
    mixed = mixed_directions(before.directions, after.directions)
    features = {(i, j): latents @ mixed[i, j] for i, j in product((0, 1), repeat=2)}
    residuals = [side.activations - side.mean - features[s, s] for s, side in enumerate(sides)]
    right = []
    for lengths, directions, mean, residual in product((0, 1), repeat=4):
        if lengths == directions == mean == residual:
            h = sides[mean].activations
        else:
            h = features[lengths, directions] + sides[mean].mean + residuals[residual]
        right += [before.right(h), after.right(h)]
    return torch.stack(right).unflatten(0, (2,) * 5)


def shapley(value: Float[Tensor, "*swap image"]) -> Float[Tensor, "image swaps"]:
    """Each swap's Shapley value in the fall of `value`, for each image.

    Sums of whole numbers are divided last, so a swap that changes nothing gets exactly zero.
    """
    weights = _orderings(value.ndim - 1).to(value)
    falls = [value.select(swap, 0) - value.select(swap, 1) for swap in range(value.ndim - 1)]
    return (
        torch.stack([weights @ fall.reshape(len(weights), -1) for fall in falls], 1) / weights.sum()
    )


@cache
def _orderings(swaps: int) -> Tensor:
    """In how many orders of all swaps each set of the others comes before a given one."""
    others = [sum(chosen) for chosen in product((0, 1), repeat=swaps - 1)]
    return torch.tensor([factorial(n) * factorial(swaps - 1 - n) for n in others])


def causes(
    mixed: Bool[Tensor, "2 2 2 2 2 image"], right_after: Bool[Tensor, " image"]
) -> Float[Tensor, "image 6"]:
    """Each image's share of the loss, by `CAUSES`. `right_after` is the later checkpoint's
    outcome among all of its own classes. The mean over images is the account."""
    shares = dict(zip(SWAPS, shapley(mixed.double()).T, strict=True))
    shares["competition"] = mixed[1, 1, 1, 1, 1].double() - right_after.double()
    return torch.stack([shares[cause] for cause in CAUSES], 1)


def intervals(
    values: Float[Tensor, "image quantity"], seed: int = 0, draws: int = 1000
) -> Float[Tensor, "2 quantity"]:
    """The 95% bootstrap interval of each column's mean."""
    images, random = len(values), torch.Generator().manual_seed(seed)

    def resampled() -> Tensor:
        counts = torch.randint(images, (images,), generator=random).bincount(minlength=images)
        return counts.to(values) @ values / images

    means = torch.stack([resampled() for _ in range(draws)])
    return means.quantile(torch.tensor([0.025, 0.975]).to(means), 0)
