"""Taking the noise out of the rows that a pool's fits are trained on.

A real network's activations are a few features, and much that belongs to one input alone. Both
steps here act only as far as trial fits show such noise, so rows that are sparse stay as they are.
"""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from crosscoders.activations import BLOCK_ELEMENTS
from crosscoders.model import Crosscoder
from crosscoders.steps import fastest_dtype

NEIGHBOURS, MOST_ROUNDS = 10, 6
CLEAN, NOISY = 0.88, 0.68
"""The agreement between trial fits at which rows get no round of averaging, and all rounds."""
CANDIDATES = 2**15
"""The most rows among which neighbours are sought, so that the search grows as the rows do."""


def axis_gains(rows: Float[Tensor, "row axis"], trial: Crosscoder) -> Float[Tensor, " axis"]:
    """Factors that whiten each axis, and then weight it by the share that `trial` explains.

    Faint axes that tell similar features apart count in full, and axes of noise hardly at all.
    """
    sample = rows[:: math.ceil(len(rows) / 2**13)]
    error = (sample - trial.decode(trial.encode(sample[:, None]))[:, 0]).square().mean(0)
    variance = rows.square().mean(0)
    return (1 - error / variance).clamp_min(0.01) / variance.sqrt()


def neighbour_means(rows: Float[Tensor, "row axis"], agreement: float) -> Float[Tensor, "row axis"]:
    """Each row averaged with its nearest neighbours, the more often the less trial fits agree.

    That keeps what neighbours share. It would blur independent features, but fits agree on those.
    """
    rounds = min(round(MOST_ROUNDS * (CLEAN - agreement) / (CLEAN - NOISY)), MOST_ROUNDS)
    count = min(NEIGHBOURS, len(rows) // 32)
    if rounds <= 0 or not count:
        return rows
    neighbours = nearest_neighbours(rows, count + 1)
    for _ in range(rounds):
        rows = embedding_bag(neighbours, rows, mode="mean")
    return rows


def nearest_neighbours(rows: Float[Tensor, "row axis"], count: int) -> Int[Tensor, "row neighbour"]:
    """For each row, the `count` rows of highest cosine, itself included. A large set is searched
    in interleaved parts of at most `CANDIDATES` rows."""
    unit = normalize(rows).to(fastest_dtype(rows.device))
    found = torch.empty(len(rows), count, dtype=torch.long, device=rows.device)
    parts = math.ceil(len(rows) / CANDIDATES)
    for first in range(parts):
        part = unit[first::parts].contiguous()
        blocks = part.split(max(BLOCK_ELEMENTS // len(part), 1))
        nearest = torch.cat([(block @ part.T).topk(count).indices for block in blocks])
        found[first::parts] = first + parts * nearest
    return found
