"""Head repair (ours)."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cl_interp.analyses.moments import Moments, class_moments
from cl_interp.analyses.probes.discriminant import discriminant
from cl_interp.models.readouts import Head

Memory = Moments


@dataclass(frozen=True)
class Pairs:
    """Images as the last checkpoint and the new one see them."""

    before: Float[Tensor, "image width"]
    after: Float[Tensor, "image new_width"]
    targets: Int[Tensor, " image"]


def remember(memory: Memory | None, features: Tensor, targets: Tensor, outputs: int) -> Memory:
    """Add a task."""
    new = class_moments(features, targets, outputs)
    return new if memory is None else memory + new


def carry(memory: Memory, current: Pairs, buffer: Pairs) -> Memory:
    """Carry the statistics over a boundary."""
    x, y = (
        torch.cat(p).double()
        for p in ((current.before, buffer.before), (current.after, buffer.after))
    )
    mx, my = x.mean(0), y.mean(0)
    x, y = x - mx, y - my
    a = torch.linalg.pinv(x.T @ x, rtol=1e-8, hermitian=True) @ x.T @ y
    r = y - x @ a
    scatter = a.T @ memory.scatter @ a + r.T @ r / len(r) * memory.counts.sum()
    return Moments(memory.counts, (memory.means - mx) @ a + my, memory.spreads, scatter)


def repaired_head(memory: Memory) -> Head:
    """The head."""
    return discriminant(memory, memory.covariance)
