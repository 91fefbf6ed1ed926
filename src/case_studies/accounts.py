"""Experiments that end in an account, and accounts as the case studies keep them: in points."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import pandas as pd

from case_studies.data import DIGITS, Data, Images
from case_studies.networks import Builder, vit
from case_studies.planted import Gaussians
from case_studies.sweep import Experiment, Results, Tables
from cl_interp import Study, Team, run
from cl_interp.features.account import CAUSES
from cl_interp.training import Method, Schedule, flip, train

POINTS = ["lost", "misalignment", *CAUSES]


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

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The tables `accounts` and `accuracy`, in points."""
        study = train(
            self.network(images.shape, 2 * self.tasks),
            images.split(self.tasks, 2),
            scenario=self.scenario,
            method=self.method,
            schedule=self.schedule,
            seed=seed,
            pairs=[(task, self.tasks - 1) for task in self.old],
        )
        return _measured(study, scratch)


@dataclass(frozen=True, kw_only=True)
class PlantedAccount(Experiment):
    """The same tables, for checkpoints with one known fault."""

    world: Gaussians

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """As `Account.run`."""
        return _measured(self.world.study(seed, pairs=[(0, 2)]), scratch)


def _measured(study: Study, scratch: Path) -> Tables:
    featureless = {"method": _no_features}  # Accounts need none.
    bare = replace(study, dictionary=featureless, depth=False, analyses=(), check=False)
    result = run(bare, scratch, team=Team(), report=False)
    accounts, accuracy = (
        account_table(result.tables["accounts"]),
        accuracy_table(result.summary["accuracy"]),
    )
    return {"accounts": accounts, "accuracy": accuracy}


def _no_features(*_: object) -> None:
    return None


def baseline(scale: str) -> Account:
    """A ViT that learns Split CIFAR-10 from scratch, with no method."""
    if scale == "smoke":
        data, network = (
            Data(DIGITS, 40, 20, size=8, channels=1),
            partial(vit, width=12, depth=2, grid=2),
        )
        return Account(
            name="ViT",
            data=data,
            network=network,
            schedule=Schedule(4, 20, 1e-2),
            tasks=2,
            old=(0,),
        )
    if scale == "cpu":
        data, network = Data("uoft-cs/cifar10", 500, 250, size=16), partial(vit, width=32, depth=4)
        schedule = Schedule(6, 50, 2e-3, augment=flip)
        return Account(name="ViT", data=data, network=network, schedule=schedule, tasks=3, old=(0,))
    network, schedule = partial(vit, width=192, depth=12, grid=8), Schedule(50, augment=flip)
    return Account(name="ViT", data=Data("uoft-cs/cifar10"), network=network, schedule=schedule)


def accuracy_table(matrix: list[list[float]]) -> pd.DataFrame:
    """The mean accuracy of a task when it was `learned`, and the `final` one."""
    learned = fmean(row[task] for task, row in enumerate(matrix))
    return 100 * pd.DataFrame({"learned": [learned], "final": [fmean(matrix[-1])]})


def account_table(accounts: pd.DataFrame) -> pd.DataFrame:
    """A result's table of accounts, cut down to the site, the task and the causes."""
    return (100 * accounts.set_index(["site", "task"])[POINTS]).reset_index()


def account(results: Results, experiment: str, expression: str) -> pd.Series:
    """An expression of the causes, as a mean over old tasks, for each seed."""
    return results.by_seed(experiment, "accounts", expression)


def mean_causes(results: Results, experiments: Sequence[str]) -> pd.DataFrame:
    """The mean account of each experiment, as `stacked_causes` takes it."""
    means = {x: {c: account(results, x, c).mean(skipna=False) for c in POINTS} for x in experiments}
    return pd.DataFrame(means).T / 100
