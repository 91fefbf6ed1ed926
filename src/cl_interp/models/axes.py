"""The axes of a site's activations, and the one layout in which the pipeline holds them all."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class Axes:
    """How to read a site's activations. The first axis is the batch."""

    channels: int = -1
    """The axis of the units. Every other one is flattened into positions."""
    grid: tuple[int, int] | None = None
    """The rows and columns of the image that the last positions cover."""

    def as_positions(self, activation: Tensor) -> Float[Tensor, "image position width"]:
        """A vector, a sequence of tokens or a convolutional map, in one layout."""
        moved = activation.movedim(self.channels, -1)
        return moved.reshape(len(moved), -1, moved.shape[-1])

    def from_positions(
        self, positions: Float[Tensor, "image position width"], shape: torch.Size
    ) -> Tensor:
        """The inverse of `as_positions`, for a site whose activations have this shape."""
        sizes = [size for axis, size in enumerate(shape) if axis != self.channels % len(shape)]
        return positions.reshape(-1, *sizes[1:], positions.shape[-1]).movedim(-1, self.channels)


def default_axes(shape: torch.Size) -> Axes:
    """The usual axes of an activation of this shape."""
    if len(shape) == 4:
        # A square map followed by another size is channels-last, as in Swin.
        if shape[1] == shape[2] != shape[3]:
            return Axes(-1, (shape[1], shape[2]))
        return Axes(1, (shape[2], shape[3]))
    side = int(shape[1] ** 0.5) if len(shape) == 3 else 0
    return Axes(-1, (side, side) if side > 1 else None)
