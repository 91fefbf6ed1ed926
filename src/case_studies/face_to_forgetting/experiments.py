"""A pretrained ViT, fully fine-tuned on Split CIFAR-10, with another order of classes for each
seed."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import crosscoders
from case_studies.accounts import Account, account_table, accuracy_table, baseline
from case_studies.data import Data, Images
from case_studies.face_to_forgetting import measures, plantings
from case_studies.networks import pretrained_vit, vit_tail
from case_studies.planted import SITE, given_study
from case_studies.sweep import Tables
from cl_interp import Axes, Context, Study, Team, run
from cl_interp.training import Schedule, flip, train

REAL = "fine-tuned"
"""The value of the column `run` for the real checkpoints. The others name what was planted."""
LAYER_ROWS = 6000


@dataclass(frozen=True, kw_only=True)
class FineTuned(Account):
    """Tasks of two classes, each with a head of its own. The network is a timm ViT whose head reads
    the mean of the patches, so that every patch counts. All tables are of the first task."""

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """The tables of `measures.feature_tables` at the last block, before its norm, for the real
        run and for each planted change; the account by `depth`; `layers`; and `accuracy`."""
        order = torch.randperm(len(images.groups))[: 2 * self.tasks].view(-1, 2).tolist()
        model: Any = self.network(images.shape, 2 * self.tasks)
        blocks = [f"blocks.{number}" for number in range(len(model.blocks))]
        study = train(
            model,
            [images.task(classes) for classes in order],
            scenario=self.scenario,
            method=self.method,
            schedule=self.schedule,
            seed=seed,
            sites=blocks[-1:],
            pairs=[(0, self.tasks - 1)],
            analyses=(),
            check=False,
        )
        result = run(study, scratch / "real", team=Team(), report=False)
        context = result.context
        found = {REAL: measures.feature_tables(result, blocks[-1])}
        for name, control in _controls(context, blocks[-1], seed).items():
            planted = run(control, scratch / name, team=Team(), report=False)
            found[name] = measures.feature_tables(planted, SITE)
        return {
            **{
                table: pd.concat(x[table].assign(run=name) for name, x in found.items())
                for table in found[REAL]
            },
            "depth": account_table(pd.concat([result.tables["depth"], result.tables["accounts"]])),
            "layers": _layers(context, blocks, seed),
            "accuracy": accuracy_table(result.summary["accuracy"]),
        }


@torch.no_grad()
def _tokens(context: Context, checkpoint: int, inputs: Tensor, site: str) -> Tensor:
    model = context.network(checkpoint)
    return torch.cat([model.upto(site)(x).cpu() for x in inputs.split(model.batch_size)])


def _controls(context: Context, site: str, seed: int) -> dict[str, Study]:
    """For each planting, the first checkpoint and a changed copy of it, on the first task."""
    train, test = (_tokens(context, 0, context.inputs(0, x), site) for x in ("train", "test"))
    labels = [context.rows(0, x).targets for x in ("train", "test")]
    config = crosscoders.Config(latents=128, k=8, steps=200, init="rows", seed=seed)
    coder = crosscoders.train(train.flatten(0, 1)[:, None], config)
    tail = copy.deepcopy(vit_tail(context.network(0).model, blocks=0)).cpu()

    def study(name: str) -> Study:
        both = [
            torch.stack([x, plantings.planted(name, x, coder, train, labels[0], seed)], 1)
            for x in (train, test)
        ]
        first, second = zip(both, labels, strict=True)
        settings = {
            "scenario": "domain",
            "sites": [SITE],
            "axes": {SITE: Axes(class_token=True)},
            "seed": seed,
        }
        return given_study(first, second, [[0, 1]] * 2, [tail] * 2, **settings)

    return {name: study(name) for name in plantings.PLANTINGS}


def _layers(context: Context, blocks: list[str], seed: int) -> pd.DataFrame:
    """Capacity a quarter of the way up, and the last block's features halfway up, on patches."""
    inputs, random = context.inputs(0, "train"), torch.Generator().manual_seed(seed)
    inputs = inputs[torch.randperm(len(inputs), generator=random)]
    inputs = inputs[: LAYER_ROWS // (context.manifest.sites[blocks[-1]].positions - 1)]

    def patches(checkpoint: int, share: float) -> Tensor:
        tokens = _tokens(
            context, checkpoint, inputs, blocks[max(round(share * len(blocks)) - 1, 0)]
        )[:, 1:]
        return (tokens - tokens.mean(0)).flatten(0, 1)

    last, blurred = context.layout.tasks[-1], partial(plantings.blurred, random=random)
    early, middle, late = (patches(0, share) for share in (0.25, 0.5, 1.0))
    mixed = middle + late * middle.std() / late.std()
    gain, back = (
        partial(measures.capacity_gain, seed=seed),
        partial(measures.reappearance, late, seed=seed),
    )
    rows = [
        (REAL, gain(early, patches(last, 0.25)), back(middle, patches(last, 0.5))),
        ("planted", gain(early, plantings.whitened(early)), back(middle, mixed)),
        (
            "rigid turn",
            gain(blurred(early), blurred(early)),
            back(blurred(middle), blurred(middle)),
        ),
    ]
    return pd.DataFrame(rows, columns=["run", "capacity_gain", "reappearance"])


def experiments(scale: str) -> list[FineTuned]:
    """One ViT: pretrained, but for the offline scale."""
    base = FineTuned(
        name="ViT",
        data=Data("uoft-cs/cifar10", 300, 150, size=64),
        network=partial(pretrained_vit, pool="avg"),
        schedule=Schedule(3, 32, 3e-4, augment=flip),
    )
    if scale == "smoke":
        small: dict[str, Any] = vars(baseline(scale))
        return [replace(FineTuned(**small), network=partial(small["network"], pool="avg"))]
    if scale == "paper":
        network = partial(pretrained_vit, name="vit_base_patch16_224", pool="avg")
        schedule = Schedule(5, 128, 1e-4, augment=flip)
        return [
            replace(
                base,
                data=Data("uoft-cs/cifar10", 2000, size=224),
                network=network,
                schedule=schedule,
            )
        ]
    return [base]
