"""Augmentations for `Schedule.augment`."""

import torch
from jaxtyping import Float
from torch import Tensor


def flip(images: Float[Tensor, "image colour y x"]) -> Float[Tensor, "image colour y x"]:
    """Mirror half of the images."""
    return images.where(torch.rand_like(images[:, :1, :1, :1]) < 0.5, images.flip(3))
