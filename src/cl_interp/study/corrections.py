"""A study's `bias_correction`, in the one form in which it is applied."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cl_interp.errors import InputError


def corrections_by_task(given: Sequence[Sequence[Any]], tasks: int) -> list[Tensor]:
    """For each checkpoint, a scale and a shift for each task so far. The first checkpoint, which
    has nothing to correct, may be left out."""
    given = [[1, 0], *given] if len(given) == tasks - 1 else given
    if len(given) != tasks:
        raise InputError(f"`bias_correction` has {len(given)} entries for {tasks} tasks.")
    return [_of_checkpoint(entry, task) for task, entry in enumerate(given)]


def _of_checkpoint(entry: Sequence[Any], task: int) -> Tensor:
    advice = (
        f"`bias_correction` has {entry!s:.80} for checkpoint {task}. Give [scale, shift], with a "
        f"scale above 0, for its newest task, or {task + 1} such pairs, one for each task so far."
    )
    try:
        pairs = torch.as_tensor(entry, dtype=torch.float32)
    except (TypeError, ValueError) as error:
        raise InputError(advice) from error
    if pairs.shape == (2,):
        pairs = torch.cat([torch.tensor([1.0, 0.0]).expand(task, 2), pairs[None]])
    if pairs.shape != (task + 1, 2) or not pairs.isfinite().all() or (pairs[:, 0] <= 0).any():
        raise InputError(advice)
    return pairs
