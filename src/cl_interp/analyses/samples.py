"""The images that the analyses choose. The same seed and store give the same ones."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from cl_interp.data.sampling import shuffled
from cl_interp.store.context import Context


def sampled_test_rows(context: Context, task: int, count: int) -> Int[Tensor, " row"]:
    """Positions in a task's test split. A smaller sample lies within a larger one."""
    return shuffled(len(context.rows(task, "test")), context.seed)[:count].sort().values


def per_class(
    targets: Int[Tensor, " image"],
    quota: int | Int[Tensor, " target"],
    among: Bool[Tensor, " image"],
    seed: int,
) -> Bool[Tensor, " image"]:
    """A random choice from `among`: `quota` images of each class, or all that there are."""
    rows = shuffled(len(targets), seed)
    rows = rows[among[rows]]
    classes, order = targets[rows].sort(stable=True)
    place = torch.arange(len(rows)) - torch.searchsorted(classes, classes)
    chosen = rows[order][place < (quota if isinstance(quota, int) else quota[classes])]
    return torch.zeros_like(among).index_fill(0, chosen, True)


def control(context: Context, checkpoint: int, task: int) -> Bool[Tensor, " image"]:
    """Training rows never replayed up to `checkpoint`, as many of each class as it replayed."""
    targets = context.rows(task, "train").targets
    quota = targets[context.replayed(checkpoint, task)].bincount(minlength=int(targets.max()) + 1)
    return per_class(targets, quota, never_replayed(context, checkpoint, task), context.seed)


def never_replayed(context: Context, checkpoint: int, task: int) -> Bool[Tensor, " image"]:
    """A task's training rows that no checkpoint up to this one replayed."""
    return ~torch.stack([context.replayed(i, task) for i in range(task, checkpoint + 1)]).any(0)
