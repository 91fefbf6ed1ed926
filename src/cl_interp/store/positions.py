"""Which tokens, or positions of a convolutional map, are stored."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.errors import InputError
from cl_interp.models.model import SiteInfo


def has_class_token(site: SiteInfo) -> bool:
    """Whether the site's first position is a class token."""
    if site.class_token is not None:
        return site.class_token
    return site.grid is None or site.positions > site.grid[0] * site.grid[1]


def stored_count(name: str, site: SiteInfo, tokens: int | str) -> int:
    """How many vectors are stored for each image."""
    if tokens == "class" and site.positions > 1 and not has_class_token(site):
        raise InputError(f"The site {name!r} has no class token. Set `tokens` to a number.")
    if isinstance(tokens, int):
        return min(tokens, site.positions)
    return site.positions if tokens == "all" else 1


def choose(images: int, count: int, site: SiteInfo, seed: int) -> Int[Tensor, "image stored"]:
    """A seeded choice of positions for each image, ascending, always with the class token."""
    lots = torch.rand(images, site.positions, generator=torch.Generator().manual_seed(seed))
    if has_class_token(site):
        lots[:, 0] = 1
    return lots.topk(count).indices.sort().values


def gather(
    activations: Float[Tensor, "image position width"], chosen: Int[Tensor, "image stored"]
) -> Float[Tensor, "image stored width"]:
    """Each image's activations at its chosen positions."""
    return activations.take_along_dim(chosen.to(activations.device).unsqueeze(-1), dim=1)
