"""From diagnosis to prevention: learn the second task again, with the blamed features held in
place."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from torch import Tensor, nn

from case_studies.claims import OURS, Claim, Measure
from case_studies.data import DIGITS, Data, Images
from case_studies.figures import dots, interval_table
from case_studies.networks import Builder, pretrained_vit, vit, vit_tail, vit_tokens
from case_studies.study import CaseStudy
from case_studies.sweep import Experiment, Results, Tables
from cl_interp import Result, Task, Team, run
from cl_interp.report.page import Figure, Section, Table
from cl_interp.report.theme import series_colours, themed
from cl_interp.training import (
    FeatureDistillation,
    HoldFeatures,
    LwF,
    Method,
    Replay,
    Schedule,
    train,
)

HELD, SLACK = 10, 2.0
"""How many features are held, and the points of the new task that a method may cost."""
PLAIN, BLAMED, RANDOM, AGAIN, REPLAY = "plain", "blamed", "random", "random again", "full replay"
RIVALS = (PLAIN, RANDOM, "most variance", "feature distillation", "LwF")


@dataclass(frozen=True, kw_only=True)
class Prevention(Experiment):
    """Two tasks of random classes, each with a head of its own. A ViT's last blocks are trained."""

    network: Builder
    schedule: Schedule
    classes: int
    """In each task."""
    per_class: int
    """Training images. The rest choose each method's strength."""
    blocks: int
    strengths: tuple[float, ...]

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The table `arms`: for each method and strength, the points `lost` on the old task's test
        images, and the accuracy on the `new` task's; and both on the validation images."""
        order = torch.randperm(len(images.groups))[: 2 * self.classes].view(2, -1).tolist()
        model: Any = self.network(images.shape, 2 * self.classes)
        embed = partial(vit_tokens, model, blocks=self.blocks)
        tasks = [_embedded(images.task(x, slice(self.per_class)), embed) for x in order]
        validation = [
            _tensors(images.task(x, slice(self.per_class, None)).train, embed) for x in order
        ]
        learn = partial(train, tasks=tasks, scenario="task", schedule=self.schedule, seed=seed)
        plain = learn(vit_tail(model, self.blocks), analyses=(), depth=False, check=False)
        first: Any = plain.checkpoints[0]

        @torch.no_grad()
        def scores(checkpoint: Any) -> dict[str, float]:
            def accuracy(model: nn.Module, task: int, inputs: Tensor, labels: Tensor) -> float:
                picked = plain.layout.predict(model.eval()(inputs), task, 1)
                return 100 * float((picked == plain.layout.targets(labels)).double().mean())

            found = {}
            tests: Any = [task.test for task in tasks]
            for prefix, (old, new) in {
                "": [x.tensors for x in tests],
                "validation_": validation,
            }.items():
                found[f"{prefix}lost"] = accuracy(first, 0, *old) - accuracy(checkpoint, 0, *old)
                found[f"{prefix}new"] = accuracy(checkpoint, 1, *new)
            return found

        rows = [{"method": PLAIN, "strength": 0.0} | scores(plain.checkpoints[1])]
        for name, strength, method in self._methods(run(plain, scratch, team=Team(), report=False)):
            again = learn(first, method=method, start=1).checkpoints[1]
            rows.append({"method": name, "strength": strength} | scores(again))
        return {"arms": pd.DataFrame(rows)}

    def _methods(self, result: Result) -> list[tuple[str, float, Method]]:
        features = result.features.query("checkpoint == after").set_index("feature")
        directions, count = result.directions(0)[:, 0], min(HELD, len(features) // 2)
        blamed = features.blame.nlargest(count).index
        others = torch.tensor(features.index.drop(blamed).to_numpy())
        variance = result.dictionary(0).usage[0].cpu() * directions.norm(dim=1)
        held = {
            BLAMED: torch.tensor(blamed.to_numpy()),
            "most variance": variance.topk(count).indices,
        }
        held |= {name: others[torch.randperm(len(others))[:count]] for name in (RANDOM, AGAIN)}
        makers: dict[str, Callable[[float], Method]] = {
            **{name: partial(HoldFeatures, directions[x]) for name, x in held.items()},
            "feature distillation": FeatureDistillation,
            "LwF": LwF,
        }
        swept = [(name, x, make(x)) for name, make in makers.items() for x in self.strengths]
        return [*swept, (REPLAY, 1.0, Replay(self.per_class))]


def _tensors(split: Any, embed: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    return embed(split.tensors[0]), split.tensors[1]


def _embedded(task: Task, embed: Callable[[Tensor], Tensor]) -> Task:
    train, test = (
        torch.utils.data.TensorDataset(*_tensors(x, embed)) for x in (task.train, task.test)
    )
    return replace(task, train=train, test=test)


def experiments(scale: str) -> list[Prevention]:
    """One experiment, which tries every method at every strength."""
    base = Prevention(
        name="ViT",
        data=Data("uoft-cs/cifar100", 200, size=64),
        network=pretrained_vit,
        schedule=Schedule(3, 32, 2e-3),
        classes=10,
        per_class=120,
        blocks=2,
        strengths=(0.3, 3.0, 30.0),
    )
    if scale == "smoke":
        data, network = (
            Data(DIGITS, 100, 30, size=8, channels=1),
            partial(vit, width=24, depth=1, grid=2),
        )
        schedule = Schedule(5, 50, 2e-2)
        return [
            replace(
                base,
                data=data,
                network=network,
                schedule=schedule,
                classes=5,
                per_class=70,
                blocks=1,
                strengths=(1.0,),
            )
        ]
    if scale == "paper":
        data, network = (
            Data("uoft-cs/cifar100", size=224),
            partial(pretrained_vit, name="vit_base_patch16_224"),
        )
        schedule, strengths = Schedule(5, 128, 3e-4), (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
        return [
            replace(
                base,
                data=data,
                network=network,
                schedule=schedule,
                per_class=400,
                blocks=12,
                strengths=strengths,
            )
        ]
    return [base]


def at_equal_accuracy(results: Results, method: str, column: str = "lost") -> pd.Series:
    """For each seed, a column at the method's best strength. On the validation images of all seeds,
    that is the one that forgets least while it learns the new task to within `SLACK` of plain
    training. It may be 0. One seed's images are too few to tell a cost of `SLACK` from chance."""
    arms = results.tables["arms"]
    arms = arms[arms.method.isin([method, PLAIN])]
    means = arms.groupby("strength")[["validation_new", "validation_lost"]].mean()
    allowed = means[means.validation_new >= means.validation_new[0.0] - SLACK]
    return arms[arms.strength == allowed.validation_lost.idxmin()].set_index("seed")[column]


def claims(results: Results) -> list[Claim]:
    """Holding the blamed features, against each rival."""
    saved = Measure(
        "points of the old task saved at equal accuracy on the new, {} over {}",
        lambda ours, rival: at_equal_accuracy(results, rival) - at_equal_accuracy(results, ours),
        [REPLAY, PLAIN],
        [AGAIN, RANDOM],
    )
    names = {
        PLAIN: "plain training",
        RANDOM: "holding random others",
        "most variance": "holding those of most variance",
    }

    def lost(method: str) -> pd.Series:
        return results.by_seed("ViT", "arms", "lost", f"method == '{method}'")

    # Strong enough, any of the methods may stop all forgetting, which says nothing about blame.
    throughout = replace(
        saved,
        description="points saved, as a mean over all strengths, {} over {}",
        of=lambda x, y: lost(y) - lost(x),
    )
    return [
        *(
            saved.claim(
                f"Holding the blamed features beats {names.get(x, x)}",
                BLAMED,
                x,
                above=0,
                paper=OURS,
            )
            for x in RIVALS
        ),
        throughout.claim(
            "At equal strength, it beats holding random others", BLAMED, RANDOM, above=0, paper=OURS
        ),
    ]


def sections(results: Results) -> list[Section]:
    """What each method forgets, at its best strength and at all."""
    columns = {"lost (points)": "lost", "new task (%)": "new"}
    rows = {
        method: {title: at_equal_accuracy(results, method, x) for title, x in columns.items()}
        for method in (*RIVALS, BLAMED, REPLAY)
    }
    lost = {method: row["lost (points)"] for method, row in rows.items()}
    table = interval_table(rows, "method").assign(
        strength=[f"{at_equal_accuracy(results, x, 'strength').iloc[0]:g}" for x in rows]
    )
    return [
        Section(
            "Forgetting at equal accuracy on the new task",
            f"Plain training loses {lost[PLAIN].mean():.1f} points of the old task, and training "
            f"with the {HELD} most blamed features held loses {lost[BLAMED].mean():.1f}.",
            [
                Figure(
                    dots(lost, "lost on the old task (points)"),
                    "Only full replay sees an old image.",
                    True,
                ),
                Figure(
                    _frontiers(results),
                    "Each line joins one method's strengths. Lower right is better.",
                    True,
                ),
                Table(table, "Means with 95% intervals, on the test images."),
            ],
        )
    ]


def _frontiers(results: Results) -> go.Figure:
    arms = results.tables["arms"].query("method != @AGAIN")
    means = (
        arms.groupby(["method", "strength"], sort=False)[["new", "lost"]]
        .mean()
        .groupby("method", sort=False)
    )
    figure = themed(
        x="accuracy on the new task (%)", y="lost on the old task (points)", showlegend=True
    )
    for (name, rows), colour in zip(means, series_colours(len(means)), strict=True):
        figure.add_scatter(
            x=list(rows.new), y=list(rows.lost), name=name, mode="lines+markers", line_color=colour
        )
    return figure


STUDY = CaseStudy(
    "Does holding the blamed features prevent forgetting?", experiments, claims, sections
)
