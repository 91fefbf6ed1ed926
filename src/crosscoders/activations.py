"""The forms in which activations are accepted, and their checks."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from crosscoders.errors import DataError

type Activations = Tensor | Iterable[Tensor]
"""A (samples, checkpoints, width) tensor, or an iterable of such batches."""

BLOCK_ELEMENTS = 2**22
"""Size of the temporaries of a pass over many rows."""


def check_shape(x: Any, shape: tuple[int, ...] | None = None) -> None:
    """Refuse anything but a (samples, checkpoints, width) tensor, with rows of `shape` if given."""
    if not isinstance(x, Tensor):
        raise DataError(
            f"Activations must be torch tensors, not {type(x).__name__}: use torch.as_tensor."
        )
    if x.ndim != 3 or 0 in x.shape[1:]:
        raise DataError(
            f"Activations must have shape (samples, checkpoints, width), not {tuple(x.shape)}. "
            "Join checkpoints with torch.stack(..., dim=1); for one checkpoint use x[:, None]."
        )
    if shape is not None and x.shape[1:] != shape:
        raise DataError(
            f"Expected activations with (checkpoints, width) = {tuple(shape)}, "
            f"but got {tuple(x.shape[1:])}."
        )
    if not x.is_floating_point():
        raise DataError(f"Activations must be floating point, not {x.dtype}: use x.float().")


def is_finite(x: Tensor) -> bool:
    """Whether `x` is free of NaN and infinity, in one pass and without a mask of its size."""
    return x.numel() == 0 or bool(torch.stack(torch.aminmax(x)).isfinite().all())


def checked(x: Any, shape: tuple[int, ...] | None = None) -> Tensor:
    """`x` without its autograd history, once its shape is right and its values finite."""
    check_shape(x, shape)
    x = x.detach()
    if not is_finite(x):
        row, checkpoint, _ = (~x.isfinite()).nonzero()[0].tolist()
        raise DataError(
            f"Activations hold NaN or infinity, first in row {row} of checkpoint {checkpoint}. "
            "Check that checkpoint's weights, or record in float32."
        )
    return x


def blocks(activations: Any, shape: tuple[int, ...], latents: int) -> Iterator[Tensor]:
    """One pass over checked `activations`, in blocks small enough to encode at once."""
    rows = max(256, BLOCK_ELEMENTS // max(latents, shape[0] * shape[1]))
    empty = True
    for batch in [activations] if isinstance(activations, Tensor) else activations:
        if len(batch := checked(batch, shape)):
            empty = False
            yield from batch.split(rows)
    if empty:
        raise DataError("There are no activations: the tensor is empty or the iterator used up.")
