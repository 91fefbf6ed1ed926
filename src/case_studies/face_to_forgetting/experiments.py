"""A ViT on Split CIFAR-10, and whatever might change why it forgets."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import pandas as pd

from case_studies.data import DIGITS, Data, Images
from case_studies.networks import RESNET18, Builder, from_timm, resnet, vit
from case_studies.pretraining import pretrained
from case_studies.sweep import Experiment, Tables
from cl_interp import Team, run
from cl_interp.features.account import CAUSES
from cl_interp.features.fates import FATES
from cl_interp.training import Method, Schedule, flip, train

BLAMED = 10
_RATIOS = ["strength", "recoverability"]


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
    per_class: int | None = None
    """How many of each class's training images the tasks take."""
    pretraining: Schedule | None = None
    """How to train the network first, on the rest of every class."""
    dictionary: dict[str, int] = field(default_factory=dict)
    """The study's key of that name."""

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The tables `accounts` and `accuracy`, in points; `blamed`, the median change of the ten
        most blamed features; and `fates`, each fate's share of the blame."""
        model = self.network(images.shape, 2 * self.tasks)
        if self.pretraining:
            others = images.task(list(range(2 * self.tasks)), slice(self.per_class, None))
            model = pretrained(model, others, self.pretraining, seed)
        study = train(
            model,
            images.split(self.tasks, 2, slice(self.per_class)),
            scenario=self.scenario,
            method=self.method,
            schedule=self.schedule,
            seed=seed,
            sites=self.sites,
            pairs=[(task, self.tasks - 1) for task in self.old],
            dictionary=self.dictionary,
            analyses=(),
            check=False,
        )
        result = run(study, scratch, team=Team())
        points = ["lost", *CAUSES, "misalignment", "accuracy_after"]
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
    """A network with no features gets undefined values."""
    before, after = (
        features[features.checkpoint == features[end]].set_index(["task", "feature"])
        for end in ("before", "after")
    )
    changes = (after.filter(_RATIOS) / before.filter(_RATIOS)).assign(stability=after.stability)
    worst = after.blame.sort_values(ascending=False).groupby("task").head(BLAMED).index
    blamed = changes.loc[worst].median().reindex([*_RATIOS, "stability"])
    blame = after.blame.clip(lower=0).groupby(after.fate).sum().astype(float)
    shares = 100 * blame.reindex(FATES, fill_value=0) / blame.sum()
    return {"blamed": pd.DataFrame([blamed]), "fates": pd.DataFrame([shares])}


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
        return Account(
            name="ViT",
            data=Data("uoft-cs/cifar10", 1000, 250, size=16),
            network=partial(vit, width=32, depth=4),
            schedule=Schedule(6, 50, 2e-3, augment=flip),
            old=(0,),
            per_class=500,
        )
    network, schedule = partial(vit, width=192, depth=12, grid=8), Schedule(50, augment=flip)
    return Account(name="ViT", data=Data("uoft-cs/cifar10"), network=network, schedule=schedule)


def experiments(scale: str) -> list[Account]:
    """The baseline with one thing changed at a time, and a ResNet."""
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
        "cpu": partial(resnet, widths=(16, 32, 48)),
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
    if scale == "cpu":
        return [*found, replace(base, name="pretrained", pretraining=base.schedule)]
    network = partial(from_timm, name="vit_tiny_patch16_224", size=224)
    return [
        *found,
        replace(base, name="pretrained", network=network, schedule=schedules["rate ÷ 10"]),
    ]
