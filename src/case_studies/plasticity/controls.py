"""Short streams and pairs of points on which the effect on plasticity or FTLE is known or
isolated."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

from case_studies.data import Images
from case_studies.networks import Builder, mlp
from case_studies.plasticity.stream import exponents
from case_studies.sweep import Experiment, Tables
from cl_interp.training import Mixup, Schedule, train_stream

PAIRS, APART = 24, 0.15


def stretched(shape: Sequence[int], outputs: int, width: int, factor: float) -> nn.Sequential:
    """A tanh network whose first layer is multiplied by `factor` and frozen. A tiny factor plants
    a collapse, and a huge one chaos."""
    model = mlp(shape, outputs, width, depth=2, activation="tanh")
    for weight in model[1].requires_grad_(False).parameters():
        weight.mul_(factor)
    if factor > 1:  # A sine keeps neighbours apart, where a steep tanh would only saturate.
        model[2] = _Sine()
    return model


class _Sine(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.sin()


class OtherClassMixup(Mixup):
    """Mixup that pairs only images of different classes."""

    def may_pair(self, same_class: Tensor) -> Tensor:
        return ~same_class


@dataclass(frozen=True, kw_only=True)
class Pairs(Experiment):
    """Train on pairs of nearby points, and see how the FTLE between the two changes."""

    network: Builder
    schedule: Schedule
    same_class: bool = True
    planted: float | None = None
    """For a control: no training, but another initial network whose features are multiplied by the
    exponential of this."""

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The table `pairs`, with the mean `change` at the pairs' midpoints."""
        middles, angles = 2 * torch.rand(PAIRS, 2) - 1, 2 * math.pi * torch.rand(PAIRS)
        offsets = APART / 2 * torch.stack([angles.cos(), angles.sin()], 1)
        first = torch.arange(PAIRS) % 2
        labels = torch.cat([first, first if self.same_class else 1 - first])
        before = self.network((2,), 2)
        after = copy.deepcopy(before) if self.planted is None else self.network((2,), 2)
        assert isinstance(before, nn.Sequential) and isinstance(after, nn.Sequential)
        body = after[:-1]
        if self.planted is None:
            task = torch.cat([middles + offsets, middles - offsets]), labels
            next(train_stream(after, [task], 2, schedule=self.schedule, head=str(len(body))))
        else:
            body.register_forward_hook(lambda _, __, h: h * math.exp(self.planted))
        change = exponents(body, middles) - exponents(before[:-1], middles)
        return {"pairs": pd.DataFrame({"change": [float(change.mean())]})}
