"""Whether a layer turned as a whole."""

import torch
from jaxtyping import Float
from torch import Tensor


def best_rotation(
    source: Float[Tensor, "row width"], target: Float[Tensor, "row width"]
) -> Float[Tensor, "width width"]:
    """The orthogonal Q that brings `source @ Q` closest to `target` (Procrustes)."""
    left, _, right = torch.linalg.svd((source.T @ target).double())
    return (left @ right).to(source.dtype)
