"""Seeded choices of rows."""

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor


def shuffled(count: int, seed: int) -> Int[Tensor, " row"]:
    """The numbers below `count` in a random order."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def balanced_sample(
    labels: Int[np.ndarray, " row"], count: int, seed: int, always: Bool[np.ndarray, " row"]
) -> Bool[np.ndarray, " row"]:
    """`count` rows, as even over the classes as they allow, with `always` and every class in."""
    place = _place_in_class(labels, seed, first=always)
    needed = always | (place == 0)
    chosen = needed.copy()
    chosen[np.lexsort((place, ~needed))[:count]] = True
    return chosen


def held_out(
    labels: Int[np.ndarray, " row"], fraction: float, seed: int, never: Bool[np.ndarray, " row"]
) -> Bool[np.ndarray, " row"]:
    """A fraction of each class, of at least one row and leaving at least one, but not `never`."""
    _, member, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    quota = np.minimum(np.maximum(np.round(fraction * sizes), 1), sizes - 1)
    return (_place_in_class(labels, seed, first=~never) < quota[member]) & ~never


def _place_in_class(
    labels: Int[np.ndarray, " row"], seed: int, first: Bool[np.ndarray, " row"]
) -> Int[np.ndarray, " row"]:
    """Each row's place in a shuffle of its class that begins with the rows `first`."""
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), ~first, labels))
    place = np.empty(len(labels), np.int64)
    place[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return place
