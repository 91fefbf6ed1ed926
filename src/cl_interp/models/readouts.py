"""Readouts: functions from a site's activations to logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from cl_interp.errors import InputError
from cl_interp.models.axes import resized
from cl_interp.models.heads import agree
from crosscoders.products import linear

Readout = Callable[[Tensor], Tensor]
"""From activations, (image, position, width), to logits, (image, output)."""
_AXES_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class Head:
    """A readout that needs no model: affine in the features, or in their direction (cosine)."""

    weight: Float[Tensor, "output width"]
    bias: Float[Tensor, " output"]
    cosine: bool = False

    def __call__(self, features: Tensor) -> Float[Tensor, "image output"]:
        """Logits, from features with or without their axis of one position."""
        h = features.flatten(1)
        h = normalize(h, dim=1) if self.cosine else h
        return linear(h, self.weight.to(h), self.bias.to(h))

    def to(self, device: torch.device) -> "Head":
        """This head on another device."""
        return replace(self, weight=self.weight.to(device), bias=self.bias.to(device))


@dataclass(frozen=True)
class InContext:
    """A readout that also needs the inputs, as one inside a text model does."""

    on: Callable[[Tensor], Readout]
    """The readout for the activations of these inputs."""

    def __call__(self, activations: Tensor) -> Tensor:
        """Refuse to go on without them."""
        raise InputError("This readout needs the texts. Call `readout.on(inputs)(activations)`.")


def nearest_mean_head(means: Float[Tensor, "output width"]) -> Head:
    """Picks the mean that is nearest once means and features are normalised. Its logits are
    cosines; an output whose mean is zero gets less than any."""
    return Head(normalize(means), torch.where(means.any(1), 0.0, -2.0), cosine=True)


def widened(readout: Readout, own: int, width: int) -> Readout:
    """A readout of `own` units, for activations that are padded to `width`."""
    if own == width:
        return readout
    if isinstance(readout, Head):
        return replace(readout, weight=resized(readout.weight, width))
    return lambda h: readout(resized(h, own))


@torch.no_grad()
def extract_head(readout: Readout, features: Float[Tensor, "image 1 width"]) -> Head | None:
    """Read a head's weights off its outputs, whatever modules make it up. None if it is neither
    affine nor cosine on these features."""
    # A power of two keeps the division exact, and a large one keeps the bias out of the weights.
    scale = 2.0**20
    width = features.shape[-1]

    def along_each_axis(length: float) -> Tensor:
        blocks = (one_hot(x, width) for x in torch.arange(width).split(_AXES_AT_ONCE))
        return torch.cat([readout(length * axes.to(features).unsqueeze(1)) for axes in blocks])

    up, down = along_each_axis(scale), along_each_axis(-scale)
    slope = ((up - down) / 2).nan_to_num(nan=0).T.contiguous()
    affine = Head(slope / scale, readout(torch.zeros_like(features))[0].clone())
    cosine = Head(slope, (up[0] + down[0]) / 2, cosine=True)
    varied = torch.cat([features, features.flip(2), -3 * features])
    logits = readout(varied)
    return next((head for head in (affine, cosine) if agree(head(varied), logits)), None)
