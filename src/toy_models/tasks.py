"""A toy task: which sparse features fire, and what each is worth. Leading axes are batch axes."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Generator, Tensor

from cl_interp.errors import InputError


@dataclass(frozen=True)
class Task:
    """Features fire independently, uniform from 0 to 1. The target is `y = f @ weights`."""

    density: Float[Tensor, "*#batch feature"]
    """The chance that each feature fires: 1 minus its sparsity, and 0 if the task lacks it."""
    weights: Float[Tensor, "*#batch feature output"]
    """What each feature adds to each output. The length of a row is its importance."""

    def __post_init__(self) -> None:
        if not ((self.density >= 0) & (self.density <= 1)).all():
            raise InputError("`density` is each feature's chance of firing: keep it from 0 to 1.")

    @property
    def second_moment(self) -> Float[Tensor, "*batch feature feature"]:
        """`Σ = E[f fᵀ]`."""
        mean = self.density / 2
        variance = self.density / 3 - mean**2
        return mean[..., :, None] * mean[..., None, :] + torch.diag_embed(variance)

    @property
    def cross_moment(self) -> Float[Tensor, "*batch feature output"]:
        """`β = E[f yᵀ]`."""
        return self.second_moment @ self.weights


def sample(
    density: Float[Tensor, "*batch feature"], count: int, generator: Generator
) -> Float[Tensor, "*batch example feature"]:
    """Draw feature values. Given that a draw falls below the density, it is uniform below it."""
    *batch, features = density.shape
    draws = torch.rand(*batch, count, features, generator=generator, dtype=density.dtype)
    chance = density[..., None, :].clamp_min(torch.finfo(density.dtype).tiny)
    return (1 - draws / chance).relu_() * (density[..., None, :] > 0)


def random_task(
    density: Float[Tensor, "*#batch feature"],
    generator: Generator,
    importance: Float[Tensor, "*#batch #feature"] | float = 1.0,
    outputs: int = 1,
) -> Task:
    """A task in which each feature pushes the outputs a random way, as far as its importance."""
    length = torch.ones_like(density) * importance
    pushes = torch.randn(*length.shape, outputs, generator=generator, dtype=density.dtype)
    return Task(density, length[..., None] * pushes / pushes.norm(dim=-1, keepdim=True))


def seeded(seed: int) -> Generator:
    """A source of randomness that leaves torch's global one alone."""
    return Generator().manual_seed(seed)
