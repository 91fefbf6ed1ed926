"""Readouts: functions from a site's activations to logits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.models.heads import agree

Readout = Callable[[Tensor], Tensor]
"""From activations, (image, position, width), to logits, (image, output)."""


@dataclass(frozen=True, eq=False)
class Head:
    """A readout that needs no model: affine in the features, or in their direction (cosine)."""

    weight: Float[Tensor, "output width"]
    bias: Float[Tensor, " output"]
    cosine: bool = False

    def __call__(self, features: Tensor) -> Float[Tensor, "image output"]:
        """Logits, from features with or without their axis of one position."""
        h = features.flatten(1)
        h = torch.nn.functional.normalize(h, dim=1) if self.cosine else h
        return torch.addmm(self.bias.to(h), h, self.weight.to(h).T)


@torch.no_grad()
def extract_head(readout: Readout, features: Float[Tensor, "image 1 width"]) -> Head | None:
    """Read a head's weights off its outputs, whatever modules make it up. None if it is neither
    affine nor cosine on these features."""
    # A power of two keeps the division exact, and a large one keeps the bias out of the weights.
    scale = 2.0**20
    axes = scale * torch.eye(features.shape[-1]).to(features).unsqueeze(1)
    up, down = readout(axes), readout(-axes)
    slope = ((up - down) / 2).nan_to_num(nan=0).T.contiguous()
    affine = Head(slope / scale, readout(torch.zeros_like(features))[0].clone())
    cosine = Head(slope, (up[0] + down[0]) / 2, cosine=True)
    varied = torch.cat([features, features.flip(2), -3 * features])
    logits = readout(varied)
    return next((head for head in (affine, cosine) if agree(head(varied), logits)), None)
