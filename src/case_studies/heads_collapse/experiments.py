"""Replay with buffers of every size, in the three scenarios."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from case_studies.claims import CONTROL
from case_studies.data import DIGITS, Data, Images
from case_studies.networks import RESNET18, Builder, from_timm, resnet
from case_studies.planted import Gaussians
from case_studies.pretraining import pretrained
from case_studies.sweep import Experiment, Tables
from cl_interp import Context, Team, record
from cl_interp.analyses import collapse, probes
from cl_interp.training import Learner, Replay, Schedule, flip, train

BUFFERS = (0, 1, 5, 10, 100)
SCENARIOS = ("class", "domain", "task")
WATCHED = "class, 5%"
"""The experiment in which collapse is followed from epoch to epoch."""
PLANTED = {
    "intact": Gaussians(),
    "intact again": Gaussians(draw=1),
    "biased head": Gaussians(biased=True),
    "erased": Gaussians(kept=0.5, biased=True),
    "anchored": Gaussians(anchored=True),
    "shared axes": Gaussians(shared=True),
    "collapsed": Gaussians(collapsed=True),
    "skewed noise": Gaussians(skewed=True),
}


@dataclass(frozen=True, kw_only=True)
class Replayed(Experiment):
    """Replay `buffer` per cent of each old class, then probe and measure collapse."""

    network: Builder
    schedule: Schedule
    tasks: int
    classes: int
    """In each task."""
    scenario: str = "class"
    buffer: int = 0
    pretraining: Schedule | None = None
    """How to train the network first, on the classes that no task has."""

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The tables of the `probes` and `collapse` analyses, cut down to what the claims read."""
        tasks = images.split(self.tasks, self.classes)
        kept = math.ceil(len(tasks[0].train) / self.classes * self.buffer / 100)
        method = WatchedReplay(kept) if self.name == WATCHED else Replay(kept)
        outputs = self.classes * (1 if self.scenario == "domain" else self.tasks)
        others = sorted(
            set(range(len(images.groups))) - {x for t in tasks for x in t.classes or ()}
        )
        model = self.network(
            images.shape, max(outputs, len(others)) if self.pretraining else outputs
        )
        if self.pretraining:
            model = pretrained(model, images.task(others), self.pretraining, seed)
        study = train(
            model,
            tasks,
            scenario=self.scenario,
            method=method,
            schedule=self.schedule,
            seed=seed,
            pairs=(),
            check=False,
        )
        tables = _measured(record(study, scratch, team=Team()))
        if isinstance(method, WatchedReplay):
            tables["epochs"] = pd.DataFrame(method.history)
        return tables


@dataclass(frozen=True, kw_only=True)
class Planted(Experiment):
    """The same tables, for checkpoints whose geometry is set by hand."""

    world: Gaussians

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """As `Replayed.run`, with each task learned in one epoch."""
        context = record(self.world.study(seed, pairs=()), scratch, team=Team())

        def nc1(task: int, checkpoint: int) -> float:
            return _nc1(
                context.activations(checkpoint, task, "train"), context.rows(task, "train").targets
            )

        epochs = [(t, n, nc1(t, t - 1 + n)) for t in context.layout.tasks[1:] for n in (0, 1)]
        return _measured(context) | {
            "epochs": pd.DataFrame(epochs, columns=["task", "epoch", "nc1"])
        }


def _measured(context: Context) -> Tables:
    analyses = probes.analysis(standardise=False), collapse.ANALYSIS  # as in the paper
    probed, geometry = (analysis.compute(context).tables for analysis in analyses)
    scores = probed["accuracy"].query("checkpoint == checkpoint.max()").set_index("task")
    scores = 100 * scores[["network", "probe", "shallow", "deep", "deep_controlled"]]
    classes = geometry["classes"].groupby(["checkpoint", "task", "status"])
    tables = {
        "forgetting": scores.iloc[:-1].reset_index(),
        "final": scores[["network", "probe"]].mean().to_frame().T,
        "means": classes[["norm", "outside", "share", "mixture"]].mean().reset_index(),
        "measures": geometry["measures"].query("task.isna() or task == checkpoint or task == 0"),
        "ranks": geometry["ranks"].query("checkpoint == checkpoint.max()"),
        "spectrum": geometry["spectrum"].query("checkpoint == checkpoint.max()"),
    }
    return tables | {name: probed[name] for name in ("buffer", "lda", "repair") if name in probed}


def _nc1(features: torch.Tensor, targets: torch.Tensor) -> float:
    return collapse.neural_collapse(collapse.class_moments(features, targets)).nc1


class WatchedReplay(Replay):
    """Replay that notes the current task's NC1 as each epoch begins, and at the end."""

    def begin(self, learner: Learner) -> None:
        super().begin(learner)
        self._history: list[dict] = self._history if learner.task else []
        self._note(learner, 0)

    def stepped(self, learner: Learner) -> None:
        if learner.epoch > self._history[-1]["epoch"]:
            self._note(learner, learner.epoch)

    def end(self, learner: Learner) -> None:
        self._note(learner, learner.epoch + 1)
        super().end(learner)

    @property
    def history(self) -> list[dict]:
        """The notes so far."""
        return self._history

    @torch.no_grad()
    def _note(self, learner: Learner, epoch: int) -> None:
        training = learner.model.training
        learner.model.eval()
        features = torch.cat([learner.features(x) for x in learner.inputs.split(1024)])
        learner.model.train(training)
        nc1 = _nc1(features, learner.targets)
        self._history.append({"task": learner.task, "epoch": epoch, "nc1": nc1})


def experiments(scale: str) -> list[Experiment]:
    """Each scenario at each buffer size; then weight decay, the controls, and pretraining."""
    base = Replayed(
        name="",
        data=Data("uoft-cs/cifar100", 100, size=16),
        network=partial(resnet, widths=(16, 32, 48)),
        schedule=Schedule(15, 50, learning_rate=5e-3, weight_decay=0.05, augment=flip),
        tasks=5,
        classes=5,
    )
    if scale == "smoke":
        data, schedule = Data(DIGITS, 40, 20, size=8, channels=1), Schedule(2, 40, 3e-2)
        network = partial(resnet, widths=(4, 12))
        base = replace(base, data=data, network=network, schedule=schedule, tasks=3, classes=2)
    if scale == "paper":
        schedule = replace(base.schedule, epochs=200, batch_size=128, learning_rate=1e-3)
        data, network = Data("uoft-cs/cifar100"), partial(resnet, **RESNET18)
        base = replace(base, data=data, network=network, schedule=schedule, tasks=10, classes=10)

    found: list[Experiment] = [*_buffers(base, "")]
    for name, decay, buffer in (
        ("no decay", 0.0, 0),
        ("strong decay", 2.0, 0),
        ("strong decay, 10%", 2.0, 10),
    ):
        schedule = replace(base.schedule, weight_decay=decay)
        found.append(replace(base, name=name, schedule=schedule, buffer=buffer))
    found += [Planted(name=CONTROL + x, data=base.data, world=w) for x, w in PLANTED.items()]
    if scale != "paper":
        return [*found, replace(base, name="pretrained, 5%", buffer=5, pretraining=base.schedule)]
    imagenet = partial(from_timm, name="resnet18.a1_in1k")
    tuned = replace(base, schedule=replace(base.schedule, epochs=40))
    tiny = Data("zh-plus/tiny-imagenet", size=64)
    birds = Data("bentrevett/caltech-ucsd-birds-200-2011", size=224)
    return [
        *found,
        replace(tuned, name="pretrained, 5%", buffer=5, network=partial(imagenet, size=224)),
        *_buffers(replace(base, data=tiny, classes=20), "Tiny-ImageNet: "),
        *_buffers(replace(tuned, data=birds, classes=20, network=imagenet), "CUB-200: "),
    ]


def _buffers(base: Replayed, prefix: str) -> list[Replayed]:
    return [
        replace(base, name=f"{prefix}{scenario}, {n}%", scenario=scenario, buffer=n)
        for scenario in SCENARIOS
        for n in BUFFERS
    ]
