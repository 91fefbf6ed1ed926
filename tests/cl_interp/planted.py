"""A world of sparse features whose networks can be damaged in one known way at a time."""

import copy

import torch
from torch import nn
from torch.utils.data import TensorDataset

from cl_interp import Study, Task

WIDTH, PER_CLASS, CLASSES, NUISANCE = 40, 3, 4, 8
FEATURES = PER_CLASS * CLASSES + NUISANCE
OLD = list(range(2 * PER_CLASS))
"""The features that tell task 0's classes apart."""
AXES = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))).Q


def examples(classes, count, seed):
    """Each row has one feature of its class, and a few nuisance features."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.tensor(classes)[torch.randint(len(classes), (count,), generator=random)]
    active = torch.rand(count, FEATURES, generator=random) < 0.2
    active[:, :-NUISANCE] = False
    own = labels * PER_CLASS + torch.randint(PER_CLASS, (count,), generator=random)
    active[torch.arange(count), own] = True
    return TensorDataset(active * (0.6 + torch.rand(count, FEATURES, generator=random)), labels)


def tasks(train=2000, test=600):
    return [
        Task(examples(c, train, c[0]), examples(c, test, 10 + c[0]), c) for c in ([0, 1], [2, 3])
    ]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Linear(WIDTH, WIDTH, bias=False)
        nn.init.eye_(self.mlp.weight).data.mul_(0.01)

    def forward(self, h):
        return h + self.mlp(h)


class Net(nn.Module):
    """Feature i lies along axis i. The head reads each class's features, and some nuisance."""

    def __init__(self, depth=0):
        super().__init__()
        self.embed, self.head = nn.Linear(FEATURES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.Sequential(*(Residual() for _ in range(depth)))
        own = torch.eye(CLASSES).repeat_interleave(PER_CLASS, 1)
        nuisance = 0.2 * torch.tensor([[1.0, -1.0], [-1.0, 1.0]]).repeat(2, NUISANCE // 2)
        self.embed.weight.data, self.embed.bias.data = (
            AXES[:, :FEATURES].clone(),
            torch.zeros(WIDTH),
        )
        self.head.weight.data = torch.cat([own, nuisance], 1) @ AXES[:, :FEATURES].T
        self.head.bias.data.zero_()

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))


def moved(net, features, directions):
    """A copy with these features along other directions, and the same mean on task 0."""
    net, mean = copy.deepcopy(net), tasks()[0].train.tensors[0].mean(0)
    before = net.embed(mean).detach()
    net.embed.weight.data[:, features] = directions
    net.embed.bias.data += before - net.embed(mean).detach()
    return net


def turned(features, degrees):
    """These features' directions, turned towards axes that nothing uses."""
    angle = torch.tensor(degrees).deg2rad()
    return angle.cos() * AXES[:, features] + angle.sin() * AXES[:, [FEATURES + i for i in features]]


def damaged(cause):
    net = Net()
    if cause == "drift":
        return moved(net, OLD, turned(OLD, 85.0))
    if cause == "degradation":
        return moved(net, OLD, 0 * AXES[:, OLD])
    if cause == "shift":
        net.embed.bias.data += 1.5 * AXES[:, 0]
    if cause == "readout":
        net.head.weight.data[1] += 0.9 * AXES[:, :PER_CLASS].sum(1)
    if cause == "competition":
        net.head.bias.data[2] += 1.2
    return net


QUICK = {"fits": 1, "latents": 24}
"""Dictionary settings for tests that are not about features."""


def study(after, before=None, **settings):
    settings = {"scenario": "class", "analyses": [], "tasks": tasks()} | settings
    return Study(checkpoints=[before or Net(), after], **settings)
