"""Tiny image tasks, and networks trained on them."""

from functools import cache

import timm
import torch
from torch import nn
from torch.utils.data import TensorDataset

from cl_interp import Task
from cl_interp.training import Replay, Schedule, train

PATTERNS = torch.randn(10, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def images(classes, each, seed):
    labels = torch.tensor(classes).repeat(each)
    noise = torch.randn(len(labels), 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(PATTERNS[labels] + noise, labels)


def tasks(classes=((0, 1), (2, 3), (4, 5)), each=60):
    return [
        Task(images(c, each, i), images(c, each // 2, 99 - i), c) for i, c in enumerate(classes)
    ]


def vit(depth=2):
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": depth, "num_classes": 10}
    return timm.create_model("vit_tiny_patch16_224", **sizes)


def convnet():
    torch.manual_seed(0)

    def stage(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    return nn.Sequential(stage(3, 6), stage(6, 8), nn.Flatten(), nn.Linear(32, 10))


@cache
def trained(build=vit, scenario="class", classes=((0, 1), (2, 3), (4, 5)), **settings):
    schedule = Schedule(epochs=6, batch_size=20, learning_rate=1e-2)
    method = Replay(1) if scenario == "class" else None
    settings = {"analyses": ()} | settings
    return train(
        build(), tasks(classes), scenario=scenario, method=method, schedule=schedule, **settings
    )
