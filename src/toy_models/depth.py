"""Depth couples features: tasks with none in common forget through the layers that they share."""

from collections.abc import Sequence
from itertools import product

import pandas as pd
import torch
from torch import Tensor

from cl_interp.features.geometry import capacity, readout_angle
from cl_interp.progress import progress
from toy_models.reader import Reader, expected_loss, random_reader, silent_loss, squared_loss
from toy_models.tasks import Task, random_task, sample, seeded
from toy_models.training import Training, learn

DEPTHS = (1, 2, 3, 4, 6, 8)
WIRINGS = ("plain", "residual", "scaled residual")
"""A layer replaces its input, adds to it, or adds `1/√depth` of its output to it."""
PER_TASK, WIDTH, DENSITY, SEEDS = 12, 12, 0.15, 40
MATCHED = 0.02
"""The relative error at which training on each task stops."""


def sweep(seed: int = 0, depths: Sequence[int] = DEPTHS, seeds: int = SEEDS) -> pd.DataFrame:
    """A row for each activation, wiring, depth and seed, with the columns of `disjoint_tasks`."""
    designs = list(product((False, True), WIRINGS, depths))
    tables = [
        disjoint_tasks(depth, wiring, relu, seed, seeds).assign(
            activation="ReLU" if relu else "linear", wiring=wiring, depth=depth
        )
        for relu, wiring, depth in progress(designs, "Training", "designs")
    ]
    return pd.concat(tables, ignore_index=True)


def disjoint_tasks(
    depth: int, wiring: str = "plain", relu: bool = False, seed: int = 0, seeds: int = SEEDS
) -> pd.DataFrame:
    """Learn two tasks with no feature in common through one fixed probe, a row for each seed.

    `forgetting` is the rise in the old task's relative error, and `capacity` and `readout_angle`
    the mean changes of its features. `old_error` and `new_error` are each task's relative error as
    its training ended. Every design gets the same tasks, probe and first layer.
    """
    generator = seeded(seed)
    first = (torch.arange(2 * PER_TASK) < PER_TASK).expand(seeds, -1)
    old, new = (random_task(DENSITY * used, generator) for used in (first, ~first))
    start = random_reader(
        2 * PER_TASK,
        WIDTH,
        generator,
        batch=(seeds,),
        depth=depth,
        relu=relu,
        residual=wiring != "plain",
        gain=depth**-0.5 if wiring == "scaled residual" else 1.0,
    )

    def learned(reader: Reader, task: Task) -> Reader:
        until = MATCHED * silent_loss(task)
        training = Training(steps=1000, rate=0.15, until=until, examples=256, seed=seed)
        return learn(reader, task, 0, training)[-1]

    def error(reader: Reader, task: Task) -> Tensor:
        if reader.linear:
            return expected_loss(reader, task, 0) / silent_loss(task)
        return squared_loss(reader, task, 0, sample(task.density, 256, seeded(seed))) / silent_loss(
            task
        )

    def angle(reader: Reader) -> Tensor:
        """Against the probe, or its negative for a feature whose target is negative."""
        return readout_angle(reader.directions, old.weights @ reader.probe(0))[:, :PER_TASK]

    before = learned(start, old)
    after = learned(before, new)
    columns = {
        "seed": torch.arange(seeds),
        "forgetting": error(after, old) - error(before, old),
        "capacity": (capacity(after.directions) - capacity(before.directions))[:, :PER_TASK].mean(
            1
        ),
        "readout_angle": (angle(after) - angle(before)).nanmean(1),
        "old_error": error(before, old),
        "new_error": error(after, new),
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})
