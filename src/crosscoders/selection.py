"""An exact top-k for the CPU, several times as fast as `torch.topk`.

The `k` largest values of a row lie in the `k` groups with the largest maxima, so two small
selections replace one large one. Positive floats order as their bits do, so a value and its
position pack into one integer, on which NumPy's partition is vectorised.
"""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

GROUP = 16
"""The largest group. Rows whose length is a multiple of this are the fastest."""


def top_positive(x: Float[Tensor, "row column"], k: int) -> Int[np.ndarray, " entry"]:
    """Ascending positions in `x.flatten()` of the positive ones of each row's `k` largest."""
    rows, columns = x.shape
    bits = x.view(torch.int16 if x.element_size() == 2 else torch.int32)
    size = GROUP
    while size > 1 and (columns % size or size * size * k > 2 * columns):
        size //= 2
    groups = columns // size
    grouped = bits.view(rows, size, groups)
    maxima = grouped.amax(1) if size > 1 else bits
    keys, mask = _largest(maxima.numpy(), np.arange(groups, dtype=np.int32), k, columns)
    if size > 1:
        best = (keys & mask).astype(np.int32)
        members = grouped.gather(2, torch.from_numpy(best).long()[:, None].expand(-1, size, -1))
        places = np.tile(best, size)
        places += np.arange(0, columns, groups, dtype=np.int32).repeat(k)
        keys, mask = _largest(members.flatten(1).numpy(), places, k, columns)
    # Places of values that are not positive become −1, and are dropped after sorting.
    places = np.sort(np.where(keys > mask, keys & mask, -1))
    return (places + np.arange(0, rows * columns, columns)[:, None])[places >= 0]


def _largest(bits: np.ndarray, places: np.ndarray, k: int, columns: int) -> tuple[np.ndarray, int]:
    """Each row's `k` largest keys, and the mask that takes a key's place back out."""
    shift = 16 if bits.itemsize == 2 and columns <= 2**16 else 32
    keys = np.left_shift(bits, shift, dtype=np.int32 if shift == 16 else np.int64)
    keys |= places
    keys.partition(-k)
    return keys[:, -k:], 2**shift - 1
