"""What can be measured of a feature's direction. Leading axes are batch axes."""

import torch
from jaxtyping import Float
from torch import Tensor


def strength(directions: Float[Tensor, "*batch feature width"]) -> Float[Tensor, "*batch feature"]:
    """The length of each feature's direction."""
    return directions.norm(dim=-1)


def capacity(directions: Float[Tensor, "*batch feature width"]) -> Float[Tensor, "*batch feature"]:
    """The share of a dimension that each feature has to itself (Scherlis et al., 2022)."""
    phi = directions.double()
    # Σ_j (φ_i·φ_j)², by way of the smaller of the two square matrices.
    if phi.shape[-2] <= phi.shape[-1]:
        interference = (phi @ phi.mT).square().sum(-1)
    else:
        interference = (phi @ (phi.mT @ phi) * phi).sum(-1)
    own = phi.square().sum(-1).square()
    return torch.where(interference > 0, own / interference, 0).to(directions.dtype)


def unit(directions: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
    """Directions scaled to length 1. A zero direction stays zero."""
    length = directions.norm(dim=-1, keepdim=True)
    return directions / torch.where(length > 0, length, 1)


def angle(
    first: Float[Tensor, "*#batch width"], second: Float[Tensor, "*#batch width"]
) -> Float[Tensor, "*#batch"]:
    """Degrees between vectors, exact near 0 and 180. A zero vector has no angle: NaN."""
    a, b = unit(first), unit(second)
    degrees = torch.rad2deg(2 * torch.atan2((a - b).norm(dim=-1), (a + b).norm(dim=-1)))
    return torch.where(a.any(-1) & b.any(-1), degrees, torch.nan)


def drift_angle(
    before: Float[Tensor, "*#batch feature width"], after: Float[Tensor, "*#batch feature width"]
) -> Float[Tensor, "*#batch feature"]:
    """Degrees through which each feature turned."""
    return angle(before, after)


def readout_angle(
    directions: Float[Tensor, "*#batch feature width"],
    readouts: Float[Tensor, "*#batch #feature width"],
) -> Float[Tensor, "*#batch feature"]:
    """Degrees between each feature and the readout of the class that it supported."""
    return angle(directions, readouts)
