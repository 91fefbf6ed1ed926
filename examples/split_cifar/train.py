"""Train a network on CIFAR, task by task, and leave checkpoints and a study file.

python examples/split_cifar/train.py vit --out out/vit
cl-interp run out/vit/study.toml --out out/vit
"""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import nets
import numpy as np
import tomli_w
import torch
import typer
from torch.utils.data import Subset, TensorDataset

from cl_interp import Task
from cl_interp.training import Replay, Schedule, flip, train

MEAN, STD = [0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.261]


class Run(NamedTuple):
    """A factory in nets.py with its arguments, and how it is trained."""

    factory: str
    args: dict[str, Any]
    scenario: str
    tasks: int
    rate: float
    epochs: int = 5


RUNS = {
    "vit": Run("vit", {"classes": 10}, "task", 5, 1e-3),
    "resnet": Run("ResNet", {"classes": 10}, "class", 5, 3e-3),
    "convnext": Run("convnext", {"classes": 10}, "task", 5, 2e-3),
    "pretrained": Run("resnet18", {"classes": 10, "size": 128}, "task", 5, 1e-3),
    "resnet-100": Run("ResNet", {"classes": 100, "width": 128}, "class", 5, 3e-3),
}


def tensors(split: datasets.Dataset, label: str) -> TensorDataset:
    """Normalised images and their labels."""
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in split["img"]])) / 255
    images = ((pixels - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2).contiguous()
    return TensorDataset(images, torch.tensor(list(split[label])))


def main(name: str, out: Path = typer.Option(), data: str | None = None) -> None:  # noqa: B008
    """NAME is a key of RUNS. DATA is a hub name or a folder."""
    factory, args, scenario, count, rate, epochs = RUNS[name]
    hub, label = ("cifar10", "label") if args["classes"] == 10 else ("cifar100", "fine_label")
    source = data or f"uoft-cs/{hub}"
    splits = [tensors(datasets.load_dataset(source, split=x), label) for x in ("train", "test")]
    classes = torch.arange(args["classes"]).view(count, -1)
    tasks = [
        Task(
            *(Subset(x, torch.isin(x.tensors[1], own).nonzero()[:, 0].tolist()) for x in splits),
            own.tolist(),
        )
        for own in classes
    ]
    torch.manual_seed(0)
    start = {"pretrained": True} if factory == "resnet18" else {}
    model = getattr(nets, factory)(**args, **start)
    trained = train(
        model,
        tasks,
        scenario=scenario,
        method=Replay(40) if scenario == "class" else None,
        schedule=Schedule(epochs, learning_rate=rate, augment=flip),
        out=out / "checkpoints",
    )
    where = str(Path(source).resolve()) if Path(source).exists() else source
    study = {
        "scenario": scenario,
        "tasks": classes.tolist(),
        "checkpoints": "checkpoints/task_*.safetensors",
        "model": {"factory": f"nets.py:{factory}", "args": args},
        "data": {"source": where, "label": label, "mean": MEAN, "std": STD},
    }
    if trained.replay:
        study["replay"] = {"indices": "replay.json"}
        (out / "replay.json").write_text(json.dumps(trained.replay))
    shutil.copy(nets.__file__, out)
    (out / "study.toml").write_text(tomli_w.dumps(study))


if __name__ == "__main__":
    typer.run(main)
