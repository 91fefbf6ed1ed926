"""Long streams of two-class tasks, on points of a square and on images."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import tee
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

from case_studies.data import Images
from case_studies.networks import Builder
from case_studies.sweep import Experiment, Tables
from cl_interp.analyses.ftle import dead_units, feature_rank, ftle
from cl_interp.devices import default_device
from cl_interp.training import (
    Method,
    Schedule,
    train_stream,
)

FLOOR = -10.0
"""The exponent given to a point that the network ignores, and to any below it."""
GRID = 40
Split = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class LongStream(Experiment):
    """One network on one stream. The head is set to zero before each task, as in the paper."""

    network: Builder
    schedule: Schedule
    tasks: int
    points: int | None = None
    """The size of a task of the toy. Without it, each task is two random classes of the images."""
    method: Method = field(default_factory=Method)
    fresh: bool = False
    """Whether each task starts from the initial weights, to compare plasticity with."""
    draw: int = 0
    """Another number gives other initial weights and batches, on the same stream."""

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The table `stream`, with a row for each task, and for the toy its last FTLE `map`."""
        torch.manual_seed(1000 * self.draw + seed)
        model = self.network((2,) if self.points else images.shape, 2).to(default_device())
        assert isinstance(model, nn.Sequential)
        body, head = model[:-1], model[-1]
        initial, rows, former = copy.deepcopy(model.state_dict()), [], None
        ahead, tasks = tee(self._tasks(images, seed))
        splits, last = (train for train, _ in ahead), str(len(body))
        learned = train_stream(model, splits, 2, self.method, self.schedule, head=last)
        for task, (train, test) in enumerate(tasks):
            if self.fresh:
                model.load_state_dict(initial)
            for weight in head.parameters():
                nn.init.zeros_(weight)
            next(learned)
            row = {"task": task, "test": _score(model, test), "train": _score(model, train)}
            if former:
                row["forgetting"] = rows[-1]["test"] - _score(body + former[0], former[1])
            rows.append(row | _geometry(body, test[0]))
            former = copy.deepcopy(model[-1:]), test
        tables = {"stream": pd.DataFrame(rows)}
        if self.points and seed == 0:
            grid = torch.cartesian_prod(*[torch.linspace(-1, 1, GRID, device=default_device())] * 2)
            tables["map"] = pd.DataFrame({"ftle": exponents(body, grid).tolist()}).round(2)
        return tables

    def _tasks(self, images: Images, seed: int) -> Iterator[list[Split]]:
        """A seed's stream is the same for every network and method."""
        random = torch.Generator().manual_seed(seed)
        for _ in range(self.tasks):
            splits = _toy(self.points, random) if self.points else _pair(images, random)
            yield [(x.to(default_device()), y.to(default_device())) for x, y in splits]


def _toy(points: int, random: torch.Generator) -> list[Split]:
    """Points of the square, split evenly by a random smooth boundary."""
    x = 2 * torch.rand(points + 1000, 2, generator=random) - 1
    waves, phases = 2 * torch.randn(2, 16, generator=random), torch.rand(16, generator=random)
    height = (x @ waves + 2 * torch.pi * phases).cos().sum(1)
    y = (height > height.median()).long()
    return [(x[:points], y[:points]), (x[points:], y[points:])]


def _pair(images: Images, random: torch.Generator) -> list[Split]:
    classes = torch.randperm(len(images.groups), generator=random)[:2].tolist()
    task = images.task(classes)
    return [(x, (y == classes[1]).long()) for x, y in (task.train.tensors, task.test.tensors)]


@torch.no_grad()
def _score(model: nn.Module, split: Split) -> float:
    return 100 * float((model(split[0]).argmax(1) == split[1]).float().mean())


def exponents(body: nn.Module, inputs: Tensor) -> Tensor:
    """Each input's FTLE, or `FLOOR`."""
    return ftle(body, inputs, batch_size=256).values.clamp(min=FLOOR)


def _geometry(body: nn.Module, inputs: Tensor) -> dict[str, float]:
    spread = inputs[:: max(len(inputs) // 32, 1)]
    with torch.no_grad():
        features = body(inputs[:: max(len(inputs) // 200, 1)])
    return {
        "ftle": float(exponents(body, spread).median()),
        "rank": feature_rank(features),
        "dead": 100 * float(dead_units(features).float().mean()),
    }
