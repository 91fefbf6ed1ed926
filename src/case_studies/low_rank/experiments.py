"""The forecast in three regimes, the spectral regulariser against its rivals, and the controls."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from case_studies.claims import CONTROL
from case_studies.data import DIGITS, Data, Images
from case_studies.low_rank.forecasts import FROZEN, REGIMES, Coupling, Forecast
from case_studies.low_rank.planted import CHANGES, PlantedHead
from case_studies.networks import RESNET18, Builder, mlp, pretrained_vit, resnet, vit
from case_studies.sweep import Experiment, Tables
from cl_interp import Team, record
from cl_interp.training import (
    EWC,
    DarkReplay,
    LwF,
    Method,
    Replay,
    Schedule,
    Spectral,
    train,
)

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
class Contest(Experiment):
    """One method on five tasks of two classes, from scratch."""

    network: Builder
    schedule: Schedule
    method: Method
    scenario: str = "class"
    tasks: int = 5
    draw: int = 0
    """Another number gives other initial weights and batches."""

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The table `accuracy`: each task's when it was learned, and at the end."""
        torch.manual_seed(seed := 1000 * self.draw + seed)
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
    # The forecast is of the minimum, which plain descent with momentum finds and Adam does not.
    descent = partial(torch.optim.SGD, momentum=0.9)
    converged = Schedule(200, 1000, 0.1, weight_decay=0.0, optimizer=descent, criterion="squared")
    few, many = (
        Data("uoft-cs/cifar10", 40, 40, size=64),
        Data("uoft-cs/cifar10", 1000, 200, size=16),
    )
    shared: dict[str, Any] = {"data": few, "network": pretrained_vit, "schedule": converged}
    contests = {
        "": Contest(name="", data=many, network=mlp, schedule=Schedule(5, 64), method=Method())
    }
    if scale == "smoke":
        data, network = (
            Data(DIGITS, 20, 10, size=8, channels=1),
            partial(vit, width=12, depth=1, grid=2),
        )
        shared = {
            "data": data,
            "network": network,
            "schedule": replace(converged, epochs=20),
            "tasks": 2,
        }
        schedule = Schedule(5, 20, 1e-2)
        contests = {
            "": replace(
                contests[""], data=data, network=partial(mlp, width=16), schedule=schedule, tasks=3
            )
        }
    if scale == "paper":
        cifar, mnist = Data("uoft-cs/cifar10"), Data("ylecun/mnist", size=28, channels=1)
        shared = {
            "data": Data("uoft-cs/cifar10", 100, 100, size=224),
            "network": partial(pretrained_vit, name="vit_base_patch16_224"),
            "schedule": replace(converged, epochs=1000, learning_rate=0.01),
            "blocks": 12,
        }
        deep = partial(resnet, **RESNET18)
        contests = {
            "": replace(contests[""], data=cifar, network=deep, schedule=Schedule(50)),
            "MNIST: ": replace(contests[""], data=mnist),
        }
    tuned, *others = (Forecast(name=x, regime=x, **shared) for x in reversed(REGIMES))
    # With all its weights free, a block can diverge at the rate that suits a head.
    rate, epochs = tuned.schedule.learning_rate / 2, tuned.schedule.epochs * 3 // 2
    slower = replace(tuned.schedule, learning_rate=rate, epochs=epochs)
    found: list[Experiment] = [replace(tuned, schedule=slower), *others]
    found.append(
        Coupling(name="coupling", regime=FROZEN, followers=3 if scale == "smoke" else 8, **shared)
    )
    found += [PlantedHead(name=CONTROL + x, data=shared["data"], change=x) for x in CHANGES]
    for prefix, contest in contests.items():
        found += [replace(contest, name=prefix + name, method=x) for name, x in METHODS.items()]
        found.append(replace(contest, name=f"{prefix}none, many heads", scenario="task"))
    return [
        *found,
        replace(contests[""], name=CONTROL + "none again", draw=1),
        replace(contests[""], name=CONTROL + "all images kept", method=Replay(10**6)),
    ]
