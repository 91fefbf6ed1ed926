"""Which training rows the buffers in the checkpoints hold. A buffer keeps pixels, not ids."""

from collections.abc import Sequence
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.checkpoints.contents import read_contents
from cl_interp.checkpoints.method_state import saved_buffer
from cl_interp.data.examples import Examples
from cl_interp.errors import InputError
from cl_interp.study.study import Task

_SIDE, _ROWS_AT_ONCE = 8, 1024
_SAME = 0.02
"""The RMS difference, between images shrunk to `_SIDE`, up to which they are one. It allows for
another JPEG encoding."""


def buffered_rows(files: Sequence[Path], tasks: Sequence[Task]) -> list[list[int]] | None:
    """For each checkpoint, the ids of the training rows in its buffer. None if some of the
    images are not among those rows, as when they were stored augmented."""
    buffers = [_signatures(_images(file)) for file in files]
    wanted, places = torch.cat(buffers).unique(dim=0, return_inverse=True)
    nearest, ids = torch.full((len(wanted),), torch.inf), torch.zeros(len(wanted), dtype=torch.long)
    for examples in (task.train for task in tasks):
        for rows in torch.arange(len(examples)).split(_ROWS_AT_ONCE):
            known = _signatures(_colours(examples, rows.tolist()))
            if known.shape[1] != wanted.shape[1]:
                return None
            distances, best = torch.cdist(wanted, known).min(1)
            ids = torch.where(distances < nearest, examples.ids[rows][best], ids)
            nearest = nearest.minimum(distances)
    if (nearest > _SAME * wanted.shape[1] ** 0.5).any():
        return None
    return [own.unique().tolist() for own in ids[places].split(list(map(len, buffers)))]


def _colours(examples: Examples, rows: list[int]) -> Tensor:
    inputs = examples.read(rows).inputs
    return inputs if (pictures := examples.pictures(rows, inputs)) is None else pictures


def _images(file: Path) -> Tensor:
    if (buffer := saved_buffer(read_contents(file))) is None:
        raise InputError(f"[replay] has `buffer = true`, but {file.name} holds no buffer.")
    return buffer[0]


def _signatures(images: Float[Tensor, "image *shape"]) -> Float[Tensor, "image value"]:
    if images.ndim != 4:
        return images.float().flatten(1)
    return torch.nn.functional.adaptive_avg_pool2d(images.float(), _SIDE).flatten(1)
