"""Forecasts of drift against real training, on a pretrained ViT's last block and head."""

import copy
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn
from torch.utils.data import TensorDataset

from case_studies.data import Images
from case_studies.networks import Adapted, Builder, vit_tail, vit_tokens
from case_studies.sweep import Experiment, Tables
from cl_interp import Context, Study, Team, record
from cl_interp.analyses import ntk
from cl_interp.analyses.collapse import effective_rank
from cl_interp.training import Ridge, Schedule, train

REGIMES = FROZEN, ADAPTERS, TUNED = "frozen backbone", "adapters", "fine-tuning"
FEATURE_SCALE = 0.1
"""The last norm's output is shrunk by this. At its own scale the head's kernel is so large that the
layers before it hardly move, and any regime is a frozen backbone."""


@dataclass(frozen=True, kw_only=True)
class Forecast(Experiment):
    """Train as the forecast assumes, with squared loss and a ridge, and compare the two."""

    network: Builder
    """Builds a timm ViT."""
    schedule: Schedule
    regime: str
    blocks: int = 1
    """How many of the last blocks get adapters, or are fine-tuned."""
    tasks: int = 2
    ridge: float = 1.0

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The `ntk` analysis's `forecasts`, `modes` and `subspaces`, with the features' rank."""
        model, embedded = self.prepared(images)
        order = torch.randperm(len(images.groups))[: 2 * self.tasks].view(-1, 2).tolist()
        return self.measured(model, embedded, order, seed, scratch)

    def measured(
        self, model: nn.Module, images: Images, classes: list, seed: int, scratch: Path
    ) -> Tables:
        """Those tables, after training on the tasks of these classes."""
        tasks = [images.task(x) for x in classes]
        method = Ridge(self.ridge)
        study = train(
            model,
            tasks,
            scenario="class",
            method=method,
            schedule=self.schedule,
            seed=seed,
            pairs=(),
            check=False,
        )
        return forecast_tables(
            study, "head" if self.regime == FROZEN else "network", self.ridge, scratch
        )

    def prepared(self, images: Images) -> tuple[nn.Module, Images]:
        """The layers that the regime trains, under a head of zeros; and the images as they take
        them."""
        whole: Any = self.network(images.shape, len(images.groups))
        blocks = 0 if self.regime == FROZEN else self.blocks
        embed, model = partial(vit_tokens, whole, blocks=blocks), vit_tail(whole, blocks)
        splits = [(embed(x), y) for x, y in (images.train.tensors, images.test.tensors)]
        model = copy.deepcopy(model).requires_grad_(self.regime == TUNED)
        for weight in model[1].parameters():
            weight.data *= FEATURE_SCALE
        for path, layer in list(model.blocks.named_modules(prefix="blocks")):  # type: ignore[union-attr]
            if self.regime == ADAPTERS and isinstance(layer, nn.Linear):
                model.set_submodule(path, Adapted(layer, rank=4))
        for weight in model[-1].requires_grad_().parameters():
            nn.init.zeros_(weight)
        if self.regime == FROZEN:
            splits, model = [(model[:-1](x), y) for x, y in splits], model[-1:]
        train, test = (TensorDataset(*x) for x in splits)
        return model, Images(train, test, images.groups)


@dataclass(frozen=True, kw_only=True)
class Coupling(Forecast):
    """One old task, followed in turn by each of several new ones."""

    followers: int = 8

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The table `followers`, with the `coupling` and the `drift` for each new task."""
        model, embedded = self.prepared(images)
        first, second, *others = torch.randperm(len(images.groups)).tolist()
        pairs = list(combinations(others, 2))
        rows = [
            self.measured(
                model, embedded, [[first, second], list(pairs[n])], seed, scratch / str(n)
            )["forecasts"]
            for n in torch.randperm(len(pairs))[: self.followers].tolist()
        ]
        return {"followers": pd.concat(rows)[["coupling", "drift"]]}


def forecast_tables(study: Study, kernel: str, ridge: float, scratch: Path) -> Tables:
    """The `ntk` analysis of a study that was trained with squared loss and this ridge."""
    context: Context = record(study, scratch, team=Team())
    modes = context.manifest.sites["features"].width if kernel == "head" else 20
    images = len(context.rows(0, "train"))
    analysis = ntk.analysis(
        kernels=[kernel], images=images, modes=modes, ridge=ridge, loss="squared"
    )
    tables = analysis.compute(context).tables
    features = nn.functional.pad(context.activations(0, 0, "test"), (0, 1), value=1)
    tables["subspaces"]["gram_rank"] = effective_rank(torch.linalg.svdvals(features) ** 2)
    tables["modes"] = tables["modes"].query("mode <= 20")
    moved = tables["assumptions"].set_index("checkpoint").features_moved
    tables["forecasts"]["features_moved"] = tables["forecasts"].checkpoint.map(moved)
    return {name: tables[name] for name in ("forecasts", "modes", "subspaces")}
