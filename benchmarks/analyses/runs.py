"""Train the class-incremental runs that the other benchmarks read, and write their study files."""

import argparse
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import tomli_w
import torch
from datasets import load_dataset
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from cl_interp import Task
from cl_interp.training import Replay, Schedule, train

NETS = Path(__file__).parents[2] / "examples/split_cifar/nets.py"
MEAN, STD = [0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.261]
RUNS = {
    "cifar10": ("label", {"classes": 10, "width": 64}),
    "cifar100": ("fine_label", {"classes": 100, "width": 128}),
}


def flip(x: Tensor) -> Tensor:
    return torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)


def subsets(source: str, split: str, label: str, classes: Tensor) -> list[Subset]:
    table = load_dataset(source, split=split)[:]
    x = torch.from_numpy(np.stack(table["img"])).permute(0, 3, 1, 2).contiguous()
    x = (x / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    whole = TensorDataset(x, y := torch.tensor(table[label]))
    return [Subset(whole, torch.isin(y, task).nonzero()[:, 0].tolist()) for task in classes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RUNS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", help="by default uoft-cs/NAME on the hub")
    args = parser.parse_args()
    label, sizes = RUNS[args.name]
    source = str(Path(args.data).resolve()) if args.data else f"uoft-cs/{args.name}"
    classes = torch.arange(sizes["classes"]).view(5, -1)
    splits = (subsets(source, split, label, classes) for split in ("train", "test"))
    tasks = [Task(*parts) for parts in zip(*splits, classes.tolist(), strict=True)]

    build = runpy.run_path(str(NETS))["ResNet"]
    torch.manual_seed(0)
    study = train(
        build(**sizes).to(memory_format=torch.channels_last),
        tasks,
        scenario="class",
        method=Replay(40),
        schedule=Schedule(epochs=5, learning_rate=3e-3, augment=flip),
        out=args.out / "checkpoints",
    )
    shutil.copy(NETS, args.out)
    (args.out / "buffer.json").write_text(json.dumps(study.replay))
    described = {
        "scenario": "class",
        "tasks": classes.tolist(),
        "checkpoints": "checkpoints/task_*.safetensors",
        "model": {"factory": "nets.py:ResNet", "args": sizes},
        "data": {"source": source, "label": label, "mean": MEAN, "std": STD},
        "replay": {"indices": "buffer.json"},
    }
    (args.out / "study.toml").write_text(tomli_w.dumps(described))


if __name__ == "__main__":
    main()
