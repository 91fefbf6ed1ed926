"""The units of training: centred, all checkpoints equally long, the median row of length 1."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

LONG_ROW = 3.0
"""A row longer than this many median rows counts only as much as one of this length."""


@dataclass(frozen=True)
class Scaling:
    """The map between the activations' own units and those of training."""

    centre: Float[Tensor, "*fit checkpoint width"]
    scale: Float[Tensor, "*fit checkpoint 1"]

    def apply(self, x: Float[Tensor, "*row checkpoint width"]) -> Float[Tensor, "*row unit"]:
        """Rows in training units, with the checkpoints side by side."""
        return torch.sub(x, self.centre).div_(self.scale).float().flatten(-2)


def fit_scaling(sample: Float[Tensor, "row checkpoint width"]) -> Scaling:
    """A centre and a scale that a few huge rows cannot move."""
    centre = sample[0].float()
    x = sample.float() - centre
    unit = torch.linalg.vector_norm(x, torch.inf, (0, 2))[:, None].clamp_min(1e-30)
    x, weight = x.div_(unit), x.new_ones(len(x))  # In this unit no square overflows.
    for _ in range(3):
        mean = torch.tensordot(weight / weight.sum(), x, dims=1)
        centre, x = centre + unit * mean, x.sub_(mean)
        length = x.norm(dim=2)
        # Where most rows are alike the median says nothing, and a constant checkpoint has no scale.
        usual = length.kthvalue(math.ceil(0.99 * len(length)), 0).values
        mean_length = torch.where(usual > 0, length.minimum(usual), length).mean(0)
        scale = torch.maximum(length.median(0).values, mean_length / LONG_ROW)
        scale *= x.shape[1] ** 0.5
        weight = row_weights(length / scale.clamp_min(1e-30))[:, 0]
    return Scaling(centre, torch.where(scale[:, None] > 0, unit * scale[:, None], 1))


def row_weights(x: Float[Tensor, "row unit"]) -> Float[Tensor, "row 1"]:
    """Each row's weight in the loss: 1, or less for a long row."""
    return x.norm(dim=1, keepdim=True).div_(LONG_ROW).clamp_min_(1).pow_(-2)


def long_share(x: Float[Tensor, "row unit"]) -> float:
    """The share of the rows' squared length that `row_weights` takes away."""
    square = x.norm(dim=1, keepdim=True).square()
    return float(((1 - row_weights(x)) * square).sum() / square.sum().clamp_min(1e-12))
