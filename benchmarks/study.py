"""Time whole studies, from checkpoints to report, over their bare forward passes.

    python benchmarks/study.py --out out/study [--case "small ViT"] [--data uoft-cs/cifar100]

The forward passes are every checkpoint on every image, from tensors in memory, at the best of
several batch sizes: in float32 on a CPU, and in bfloat16 on a GPU. They are timed on a sample.
"""

import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
import timm
import tomli_w
import torch
import typer
from stopwatch import timed

import cl_interp
from cl_interp.devices import default_device
from cl_interp.training import Schedule, train
from crosscoders.steps import fastest_dtype

TINY = "vit_tiny_patch16_224"


@dataclass(frozen=True)
class Case:
    """A timm ViT on CIFAR-100, with this many training and test images for each task."""

    name: str
    args: dict[str, Any]
    tasks: int
    train: int
    test: int
    pretrained: bool = False
    frozen: int = 0
    """How many of the first blocks stay as they were, with the embedding."""


SMALL = {"img_size": 32, "patch_size": 8, "embed_dim": 128, "depth": 6, "num_heads": 4}
CASES = {
    "small ViT, a tenth": Case(TINY, SMALL, 5, 500, 100),
    "small ViT": Case(TINY, SMALL, 5, 5000, 1000),
    "fifty tiny tasks": Case(TINY, SMALL | {"embed_dim": 32, "depth": 2}, 50, 40, 20),
    "half frozen": Case(TINY, {"img_size": 96}, 4, 1000, 200, pretrained=True, frozen=6),
    "ViT-B": Case("vit_base_patch16_224", {"img_size": 224}, 10, 5000, 1000, pretrained=True),
}


def prepare(case: Case, data: str, folder: Path) -> dict[str, Any]:
    """The case's study. Its checkpoints are trained briefly, unless they are in the folder."""
    size, args = case.args["img_size"], case.args | {"num_classes": 100}
    source = str(Path(data).resolve()) if Path(data).exists() else data
    study: dict[str, Any] = {
        "scenario": "task",
        "tasks": case.tasks,
        "check": False,  # Brief training leaves some tasks near chance.
        "checkpoints": [f"task_{task}.safetensors" for task in range(case.tasks)],
        "model": {"timm": case.name, "args": args},
        "data": {"source": source, "size": size, "mean": [0.5] * 3, "std": [0.5] * 3},
    }
    if not (folder / "trained").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name in study["checkpoints"]:  # A study file needs its checkpoints to exist.
            safetensors.torch.save_file({"empty": torch.zeros(1)}, folder / name)
        few = study | {"data": study["data"] | {"samples_per_task": min(case.train, 2000)}}
        tasks = cl_interp.read_study(written(few, folder)).tasks
        torch.manual_seed(0)
        model = timm.create_model(case.name, case.pretrained, **args)
        later = ("norm.", "head.", *(f"blocks.{n}." for n in range(case.frozen, len(model.blocks))))
        for name, weight in model.named_parameters():
            weight.requires_grad_(not case.frozen or name.startswith(later))
        schedule = Schedule(1 if case.pretrained else 2, 32, 2e-4 if case.pretrained else 1e-3)
        train(model, tasks, scenario="task", schedule=schedule, out=folder / "trained")
        shutil.copytree(folder / "trained", folder, dirs_exist_ok=True)
    study["data"] |= {"samples_per_task": case.train, "test_samples_per_task": case.test}
    return study


def written(study: dict[str, Any], folder: Path) -> Path:
    (folder / "study.toml").write_text(tomli_w.dumps(study))
    return folder / "study.toml"


@torch.no_grad()
def forward_passes(context: cl_interp.Context, case: Case) -> float:
    """Seconds for every checkpoint's plain module on every image."""
    model, device = context.network(0).model, default_device()
    inputs = context.inputs(0, "train", range(min(case.train, 1024))).to(device)

    def per_image(size: int) -> float:
        start, rows = time.perf_counter(), 0
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            while time.perf_counter() - start < 1.5:
                rows += sum(len(model(x).cpu()) for x in inputs.split(size))
        return (time.perf_counter() - start) / rows

    return min(map(per_image, (32, 128, 512))) * case.tasks**2 * (case.train + case.test)


def measure(case: Case, data: str, folder: Path, quick: bool) -> dict[str, float]:
    """Seconds. Each run starts from an empty folder."""
    file, out = written(prepare(case, data, folder), folder), folder / "out"
    study = cl_interp.read_study(file)

    def fresh(work: Any, *args: Any, child: bool = False) -> Any:
        shutil.rmtree(out, ignore_errors=True)
        return timed(work, *args, out, child=child)

    def command(out: Path) -> None:
        subprocess.check_output([sys.executable, "-m", "cl_interp", "run", file, "--out", out])

    recorded = fresh(cl_interp.record, study)
    seconds = {"forward passes": forward_passes(recorded.result, case), "record": recorded.seconds}
    if not quick:
        seconds["run, depth = false"] = fresh(cl_interp.run, replace(study, depth=False)).seconds
        whole = fresh(command, child=True)
        seconds[f"cl-interp run, in {whole.gigabytes:.1f} GB"] = whole.seconds
    seconds["run"] = fresh(cl_interp.run, study).seconds
    seconds["run, when finished"] = timed(cl_interp.run, study, out).seconds
    return seconds


def main(
    out: Path = typer.Option(),  # noqa: B008
    data: str = "uoft-cs/cifar100",
    case: list[str] = [x for x in CASES if x != "ViT-B" or torch.cuda.is_available()],  # noqa: B006, B008
    quick: bool = False,
) -> None:
    """Print each case's times. --quick leaves out the command line, and the run without depth."""
    device = default_device()
    print(f"On {device}, whose fastest type is {fastest_dtype(device)}.")
    for name in case:
        folder = out.resolve() / name.partition(",")[0].replace(" ", "-")
        seconds = pd.Series(measure(CASES[name], data, folder, quick))
        table = pd.DataFrame({"seconds": seconds, "ratio": seconds / seconds["forward passes"]})
        print(f"\n{name}\n{table.round(2)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
