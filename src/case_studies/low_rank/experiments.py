"""Forecasts of drift against real training, and the spectral regulariser against its rivals."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from case_studies.data import DIGITS, Data, Images
from case_studies.networks import RESNET18, Adapted, Builder, from_timm, mlp, resnet
from case_studies.pretraining import pretrained
from case_studies.sweep import Experiment, Tables
from cl_interp import Team, record
from cl_interp.analyses import ntk
from cl_interp.analyses.collapse import effective_rank
from cl_interp.models.heads import find_head
from cl_interp.training import (
    EWC,
    DarkReplay,
    LwF,
    Method,
    Replay,
    Ridge,
    Schedule,
    Spectral,
    train,
)

REGIMES = ("frozen backbone", "adapters", "full fine-tuning")
KEPT = 20
METHODS = {
    "none": Method(),
    "EWC": EWC(),
    "LwF": LwF(),
    "replay": Replay(KEPT),
    "DER++": DarkReplay(KEPT),
    "spectral": Spectral(KEPT),
    "spectral, 50 modes": Spectral(KEPT, modes=50),
    "DER": DarkReplay(KEPT, beta=0.0),
}


@dataclass(frozen=True, kw_only=True)
class Forecast(Experiment):
    """Train as the forecast assumes, with squared loss and a ridge, and compare the two."""

    network: Builder
    schedule: Schedule
    regime: str
    pretraining: Schedule | None
    """How to train the backbone first, on images that no task has; None if it comes trained."""
    tasks: int = 5
    per_class: int = 100
    ridge: float = 10.0

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The `ntk` analysis's `forecasts`, `modes` and `subspaces`, with the features' rank."""
        frozen = self.regime == "frozen backbone"
        study = train(
            self.model(images, seed),
            images.split(self.tasks, 2, slice(self.per_class)),
            scenario="class",
            method=Ridge(self.ridge),
            schedule=self.schedule,
            seed=seed,
            pairs=(),
            check=False,
        )
        context = record(study, scratch, team=Team())
        tables = (
            ntk.analysis(
                kernels=["head" if frozen else "network"],
                images=2 * self.per_class,
                modes=context.manifest.sites["features"].width if frozen else 20,
                ridge=self.ridge,
                loss="squared",
            )
            .compute(context)
            .tables
        )
        features = nn.functional.pad(context.activations(0, 0, "test"), (0, 1), value=1)
        tables["subspaces"]["gram_rank"] = effective_rank(torch.linalg.svdvals(features) ** 2)
        tables["modes"] = tables["modes"].query("mode <= 20")
        return {name: tables[name] for name in ("forecasts", "modes", "subspaces")}

    def model(self, images: Images, seed: int) -> nn.Module:
        """A trained backbone under a head of zeros, with only the regime's weights left free."""
        model: Any = self.network(images.shape, len(images.groups))
        if self.pretraining:
            others = images.task(list(range(len(images.groups))), slice(self.per_class, None))
            model = pretrained(model, others, self.pretraining, seed)
        (head,) = find_head(model, images.test.tensors[0][:4])
        model.requires_grad_(self.regime == "full fine-tuning")
        for path, layer in list(model.named_modules()):
            if self.regime == "adapters" and isinstance(layer, nn.Linear) and path != head:
                model.set_submodule(path, Adapted(layer, rank=4))
        for weight in model.get_submodule(head).requires_grad_().parameters():
            nn.init.zeros_(weight)
        return model


@dataclass(frozen=True, kw_only=True)
class Contest(Experiment):
    """One method on five tasks of two classes, from scratch."""

    network: Builder
    schedule: Schedule
    method: Method
    scenario: str = "class"
    tasks: int = 5

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The table `accuracy`: each task's when it was learned, and at the end."""
        study = train(
            self.network(images.shape, 2 * self.tasks),
            images.split(self.tasks, 2),
            scenario=self.scenario,
            method=self.method,
            schedule=self.schedule,
            seed=seed,
            pairs=(),
            check=False,
        )
        matrix = record(study, scratch, team=Team()).accuracy()
        learned = [row[task] for task, row in enumerate(matrix)]
        return {"accuracy": 100 * pd.DataFrame({"learned": learned, "final": matrix[-1]})}


def experiments(scale: str) -> list[Experiment]:
    """The forecast in three regimes; each method with one head; and no method with five heads."""
    data = Data("zalando-datasets/fashion_mnist", 1000, 200, size=28, channels=1)
    # The forecast is of the minimum. These steps cut a head's gradient to a ten-thousandth.
    descent = partial(torch.optim.SGD, momentum=0.98)
    converged = Schedule(1000, 200, 1e-3, weight_decay=0.0, optimizer=descent, criterion="squared")
    usual, network = Schedule(5, 64), partial(mlp, width=256)
    forecast = Forecast(
        name="", data=data, network=network, schedule=converged, regime="", pretraining=usual
    )
    contests = {"": Contest(name="", data=data, network=network, schedule=usual, method=Method())}
    if scale == "smoke":
        small: Any = {"data": Data(DIGITS, 40, 10, size=8, channels=1), "tasks": 3}
        small["network"] = partial(mlp, width=16)
        forecast = replace(forecast, **small, per_class=10, schedule=replace(converged, epochs=20))
        contests = {"": replace(contests[""], **small)}
    if scale == "paper":
        cifar, mnist = Data("uoft-cs/cifar10"), Data("ylecun/mnist", size=28, channels=1)
        transformer = partial(from_timm, name="vit_base_patch16_224", size=224)
        schedule = replace(converged, learning_rate=1e-4)
        forecast = replace(
            forecast, data=cifar, network=transformer, schedule=schedule, pretraining=None
        )
        deep = partial(resnet, **RESNET18)
        contests = {
            "": replace(contests[""], data=cifar, network=deep, schedule=Schedule(50)),
            "MNIST: ": replace(contests[""], data=mnist),
        }
    found: list[Experiment] = [replace(forecast, name=x, regime=x) for x in reversed(REGIMES)]
    for prefix, contest in contests.items():
        found += [replace(contest, name=prefix + name, method=x) for name, x in METHODS.items()]
        found.append(replace(contest, name=f"{prefix}none, many heads", scenario="task"))
    return found
