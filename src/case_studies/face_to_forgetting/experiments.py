"""A ViT on Split CIFAR-10, and whatever might change why it forgets."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import pandas as pd

from case_studies.data import DIGITS, Data, Images, flip
from case_studies.networks import RESNET18, Builder, from_timm, resnet, vit
from case_studies.sweep import Experiment, Tables
from cl_interp import run
from cl_interp.devices import Team
from cl_interp.features.account import CAUSES
from cl_interp.training import Method, Schedule, train

BLAMED = 10


@dataclass(frozen=True, kw_only=True)
class Account(Experiment):
    """Train on tasks of two classes, and account for what the last checkpoint has forgotten."""

    network: Builder
    schedule: Schedule
    method: Method = field(default_factory=Method)
    scenario: str = "task"
    tasks: int = 5
    old: tuple[int, ...] = (0, 1, 2, 3)
    """The tasks that get an account."""
    sites: tuple[str, ...] = ("features",)

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The tables `accounts` and `accuracy`, in points; `blamed`, the median change of the ten
        most blamed features; and `fates`, each fate's share of the blame."""
        study = train(
            self.network(images.shape, 2 * self.tasks),
            images.split(self.tasks, 2),
            scenario=self.scenario,
            method=self.method,
            schedule=self.schedule,
            seed=seed,
            sites=self.sites,
            pairs=[(task, self.tasks - 1) for task in self.old],
            analyses=(),
            check=False,
        )
        result = run(study, scratch, team=Team())
        points = ["lost", *CAUSES, "rotation_spread", "accuracy_after", "accuracy_aligned"]
        accounts = 100 * result.tables["accounts"].set_index(["site", "task"])[points]
        matrix = result.summary["accuracy"]
        accuracy = {
            "learned": 100 * fmean(row[task] for task, row in enumerate(matrix)),
            "final": 100 * fmean(matrix[-1]),
        }
        return {
            "accounts": accounts.reset_index(),
            "accuracy": pd.DataFrame([accuracy]),
            **_harm(result.features[result.features.site == "features"]),
        }


def _harm(features: pd.DataFrame) -> Tables:
    before, after = (
        features[features.checkpoint == features[end]].set_index(["task", "feature"])
        for end in ("before", "after")
    )
    changes = pd.DataFrame(
        {
            "strength": after.strength / before.strength,
            "capacity": after.capacity / before.capacity,
            "drift_angle": after.drift_angle,
            "readout_angle": after.readout_angle - before.readout_angle,
            "stability": after.stability,
        }
    )
    worst = after.blame.sort_values(ascending=False).groupby("task").head(BLAMED).index
    blame = after.blame.clip(lower=0).groupby(after.fate).sum()
    return {
        "blamed": changes.loc[worst].groupby("task").median().reset_index(),
        "fates": (100 * blame / blame.sum()).rename("share").reset_index(),
    }


def baseline(scale: str) -> Account:
    """The ViT that every other experiment departs from."""
    if scale == "smoke":
        return Account(
            name="ViT",
            data=Data(DIGITS, 40, 20, size=8, channels=1),
            network=partial(vit, width=12, depth=2, grid=2),
            schedule=Schedule(epochs=4, batch_size=20, learning_rate=1e-2),
            tasks=2,
            old=(0,),
        )
    if scale == "cpu":
        data, schedule = Data("uoft-cs/cifar10", 2000, 500), Schedule(10, 250, augment=flip)
        return Account(
            name="ViT", data=data, network=partial(vit, depth=4), schedule=schedule, old=(0, 2)
        )
    network, schedule = partial(vit, width=192, depth=12, grid=8), Schedule(50, augment=flip)
    return Account(name="ViT", data=Data("uoft-cs/cifar10"), network=network, schedule=schedule)


def experiments(scale: str) -> list[Account]:
    """The baseline with one thing changed at a time, and a network with and without pretraining."""
    base = baseline(scale)
    epochs, rate = base.schedule.epochs, base.schedule.learning_rate
    schedules = {
        "4× longer": replace(base.schedule, epochs=4 * epochs),
        "weight decay 5": replace(base.schedule, weight_decay=5.0),
        "rate ÷ 10": replace(base.schedule, learning_rate=rate / 10),
        "rate × 3": replace(base.schedule, learning_rate=rate * 3),
    }
    convolutional = {
        "smoke": partial(resnet, widths=(4, 8)),
        "cpu": partial(resnet),
        "paper": partial(resnet, **RESNET18),
    }[scale]
    depths = {"smoke": (1,), "cpu": (8, 2, 1), "paper": (24, 6, 3)}[scale]
    found = [
        replace(base, name="ViT by layer", sites=("depth", "features"), old=(0,)),
        *(replace(base, name=name, schedule=x) for name, x in schedules.items()),
        *(replace(base, name=f"depth {n}", network=partial(base.network, depth=n)) for n in depths),  # type: ignore[call-arg]
        base,
        replace(base, name="ResNet", network=convolutional, schedule=schedules["rate × 3"]),
    ]
    if scale == "smoke":
        return [x for x in found if x.name not in ("4× longer", "rate ÷ 10", "rate × 3")]
    name, size = ("resnet18.a1_in1k", 64) if scale == "cpu" else ("vit_base_patch16_224", 224)
    tuning = Schedule(epochs // 5, 64, 1e-3 if scale == "cpu" else 1e-4, augment=flip)
    for label, pretrained in (("pretrained", True), ("not pretrained", False)):
        network = partial(from_timm, name=name, pretrained=pretrained, size=size)
        found.insert(0, replace(base, name=label, network=network, schedule=tuning))
    return found
