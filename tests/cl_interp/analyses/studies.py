"""Small studies on vectors, whose checkpoints are made without a training loop."""

import copy

import torch
from torch import nn
from torch.utils.data import TensorDataset

import cl_interp
from cl_interp.analyses.probes import fit_probe

WIDTH = 12


def blobs(classes, per_class, seed=0, width=WIDTH, spread=1.0):
    """Gaussian classes. Their centres do not depend on the seed."""
    centres = spread * torch.randn(100, width, generator=torch.Generator().manual_seed(99))
    labels = torch.tensor(classes).repeat(per_class)
    noise = torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed))
    return centres[labels] + noise, labels


def tasks_of(classes, per_class=60):
    return [
        cl_interp.Task(
            TensorDataset(*blobs(labels, per_class, seed=task)),
            TensorDataset(*blobs(labels, 40, seed=50 + task)),
            labels,
        )
        for task, labels in enumerate(classes)
    ]


class Cosine(nn.Linear):
    def forward(self, h):
        return 5 * nn.functional.linear(nn.functional.normalize(h), self.weight)


class Curved(nn.Linear):
    def forward(self, h):
        return super().forward(h).asinh()


def drifting(scenario="class", classes=((0, 1), (2, 3), (4, 5)), head=nn.Linear, **settings):
    """The body drifts at random, and each task fits its own rows of the head and no others."""
    torch.manual_seed(0)
    tasks = settings.pop("tasks", None) or tasks_of(classes)
    outputs = len(classes[0]) if scenario == "domain" else sum(map(len, classes))
    model = nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), head(16, outputs))
    checkpoints = [model] * len(tasks)
    layout = cl_interp.Study(scenario=scenario, tasks=tasks, checkpoints=checkpoints).layout
    with torch.no_grad():
        for index, task in enumerate(tasks):
            model[0].weight += 0.1 * torch.randn(16, WIDTH)
            inputs, labels = task.train.tensors
            fitted = fit_probe(model[:2](inputs), layout.targets(labels), outputs, c=1.0)
            rows = layout.columns(index)
            model[2].weight[rows], model[2].bias[rows] = fitted.weight[rows], fitted.bias[rows]
            checkpoints[index] = copy.deepcopy(model)
    return cl_interp.Study(
        scenario=scenario, tasks=tasks, checkpoints=checkpoints, check=False, **settings
    )


def first_rows(count, tasks=3, rows=120):
    """The ids of each task's first rows, which alternate between its classes."""
    return [task * rows + row for task in range(tasks) for row in range(count)]
