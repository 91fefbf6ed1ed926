"""The axes of a site's activations, and the one layout in which the pipeline holds them all."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.errors import InputError


def resized(values: Float[Tensor, "*row had"], width: int) -> Float[Tensor, "*row width"]:
    """The first `width` units, with zeros for any that are missing. This is how checkpoints of
    different widths stand side by side."""
    if values.shape[-1] == width:
        return values
    return torch.nn.functional.pad(values, (0, width - values.shape[-1]))


@dataclass(frozen=True)
class Axes:
    """How to read a site's activations. Every axis but these two is flattened into positions."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    channels: int = -1
    """The axis of the units."""
    grid: tuple[int, int] | None = None
    """The rows and columns of the image that the last positions cover."""
    class_token: bool = False
    """Whether the first position is a class token."""
    batch: int = 0

    def as_positions(self, activation: Tensor) -> Float[Tensor, "image position width"]:
        """A vector, a sequence of tokens or a convolutional map, in one layout."""
        moved = activation.movedim((self.batch, self.channels), (0, -1))
        return moved.reshape(len(moved), -1, moved.shape[-1])

    def from_positions(
        self, positions: Float[Tensor, "image position width"], shape: torch.Size
    ) -> Tensor:
        """The inverse of `as_positions`, for a site whose activations have this shape."""
        moved = positions.reshape(len(positions), *self.position_sizes(shape), positions.shape[-1])
        return moved.movedim((0, -1), (self.batch, self.channels))

    def position_sizes(self, shape: torch.Size) -> list[int]:
        """The sizes of the axes that make up the positions."""
        own = self.batch % len(shape), self.channels % len(shape)
        return [size for axis, size in enumerate(shape) if axis not in own]

    def require_fit(self, site: str, shape: torch.Size, images: int) -> None:
        """Refuse axes that an activation of this shape, for so many images, cannot have."""
        named, count = (self.batch, self.channels), len(shape)
        if (
            not all(-count <= axis < count for axis in named)
            or self.batch % count == self.channels % count
            or shape[self.batch] != images
            or torch.Size(self.grid or ()).numel() > torch.Size(self.position_sizes(shape)).numel()
        ):
            raise InputError(
                f"The site {site!r} has shape {tuple(shape)} for {images} images, which does not "
                f"fit its `axes`, {self}."
            )


def require_tokens(site: str, shape: torch.Size, tokens: int) -> None:
    """Refuse a text model's site that is not (text, token, width), for texts of so many tokens."""
    if len(shape) != 3 or shape[1] != tokens:
        raise InputError(
            f"The site {site!r} has shape {tuple(shape)}, so it is no vector for each token. Take "
            "one such as 'blocks.0.hook_resid_post'."
        )
