"""Train a network on five tasks of CIFAR, and leave checkpoints and a study file.

python examples/split_cifar/train.py vit --out out/vit
cl-interp run out/vit/study.toml --out out/vit
"""

import json
import shutil
from pathlib import Path
from typing import Any

import datasets
import nets
import numpy as np
import tomli_w
import torch
import typer
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from cl_interp import Task
from cl_interp.training import Replay, Schedule, train

MEAN, STD = [0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.261]
RUNS: dict[str, tuple[str, dict[str, Any], str, float]] = {
    # The factory in nets.py, its arguments, the scenario, and the learning rate.
    "vit": ("vit", {"classes": 10}, "task", 1e-3),
    "resnet": ("ResNet", {"classes": 10}, "class", 3e-3),
    "resnet-100": ("ResNet", {"classes": 100, "width": 128}, "class", 3e-3),
    "pretrained": ("resnet18", {"classes": 10}, "task", 1e-3),
}


def flip(images: Tensor) -> Tensor:
    """Mirror half of the images."""
    mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(mirrored, images.flip(3), images)


def tensors(split: datasets.Dataset, label: str) -> TensorDataset:
    """Normalised images and their labels."""
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in split["img"]])) / 255
    images = ((pixels - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2).contiguous()
    return TensorDataset(images, torch.tensor(list(split[label])))


def main(name: str, out: Path = typer.Option(), data: str | None = None) -> None:  # noqa: B008
    """NAME is vit, resnet, resnet-100 or pretrained. DATA is a hub name or a folder."""
    factory, args, scenario, rate = RUNS[name]
    count = args["classes"]
    source, label = data or f"uoft-cs/cifar{count}", "label" if count == 10 else "fine_label"
    splits = [tensors(datasets.load_dataset(source, split=x), label) for x in ("train", "test")]
    classes = torch.arange(count).view(5, -1)
    tasks = [
        Task(
            *(Subset(x, torch.isin(x.tensors[1], own).nonzero()[:, 0].tolist()) for x in splits),
            own.tolist(),
        )
        for own in classes
    ]
    torch.manual_seed(0)
    model = getattr(nets, factory)(**args, **({"pretrained": True} if name == "pretrained" else {}))
    trained = train(
        model,
        tasks,
        scenario=scenario,
        method=Replay(40) if scenario == "class" else None,
        schedule=Schedule(learning_rate=rate, augment=flip),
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
