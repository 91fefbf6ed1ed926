"""Tasks of Gaussian blobs, and a small network that learns them in a few steps."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from cl_interp import Task
from cl_interp.study.layout import Layout
from cl_interp.training import Learner, Schedule, train

QUICK = Schedule(epochs=10, batch_size=20, learning_rate=0.03)


def tasks(count=3, images=30):
    random = torch.Generator().manual_seed(0)
    centres = 5 * torch.eye(8)

    def split(task):
        labels = torch.tensor([2 * task, 2 * task + 1]).repeat(images)
        return TensorDataset(centres[labels] + torch.randn(2 * images, 8, generator=random), labels)

    return [Task(split(task), split(task)) for task in range(count)]


def network(outputs=6, unit=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 16), unit(), nn.Linear(16, 16), unit(), nn.Linear(16, outputs)
    )


def trained(method=None, scenario="class", schedule=QUICK, **settings):
    return train(
        network(), tasks(), scenario=scenario, method=method, schedule=schedule, **settings
    )


def learner(model, task=0, scenario="class", criterion="cross-entropy"):
    layout = Layout(scenario, ((0, 1), (2, 3), (4, 5)), {})
    inputs, labels = tasks()[task].train.tensors
    ids = torch.arange(len(inputs))
    return Learner(model, layout, task, inputs, labels, ids, lambda x: x, criterion=criterion)


def accuracy(study, task, checkpoint=2):
    inputs, labels = study.tasks[task].test.tensors
    picked = study.layout.predict(study.checkpoints[checkpoint](inputs), task, checkpoint)
    return float((picked == study.layout.targets(labels)).float().mean())


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()
