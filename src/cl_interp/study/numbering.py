"""Giving each of a study's checkpoints its task and its id."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cl_interp.checkpoints.checkpoint import Checkpoint
from cl_interp.errors import InputError


def numbered_checkpoints(given: Sequence[Any], initial: Any, tasks: int) -> dict[int, Checkpoint]:
    """The checkpoints by id: each task's last, then the earlier ones, then the initial one.

    A bare module or function belongs to the task at its position in the list.
    """
    if len(given) != tasks and not all(isinstance(x, Checkpoint) for x in given):
        raise InputError(
            f"There are {len(given)} checkpoints for {tasks} tasks. Give one for each task; name a "
            "checkpoint from before the first task as `initial`."
        )
    checkpoints = [_as_checkpoint(source, position) for position, source in enumerate(given)]
    if strays := [x.task for x in checkpoints if not 0 <= x.task < tasks]:
        raise InputError(f"A checkpoint has task {strays[0]}, but tasks run from 0 to {tasks - 1}.")
    by_task = [_in_order([x for x in checkpoints if x.task == task], task) for task in range(tasks)]
    ordered = [group[-1] for group in by_task] + [x for group in by_task for x in group[:-1]]
    found = dict(enumerate(ordered))
    if initial is not None:
        found[-1] = replace(_as_checkpoint(initial, -1), task=-1)
    return {id: replace(x, id=id, name=x.name or f"checkpoint {id}") for id, x in found.items()}


def _as_checkpoint(source: Any, task: int) -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source
    if not callable(source):
        raise InputError(f"Checkpoint {task} is a {type(source).__name__}, not a module.")
    return Checkpoint(source, task=task)


def _in_order(checkpoints: list[Checkpoint], task: int) -> list[Checkpoint]:
    if not checkpoints:
        raise InputError(f"Task {task} has no checkpoint.")
    steps = [x.step for x in checkpoints]
    if len(set(steps)) < len(steps):
        raise InputError(f"Task {task} has {len(steps)} checkpoints. Give each its own `step`.")
    return sorted(checkpoints, key=lambda x: math.inf if x.step is None else x.step)
