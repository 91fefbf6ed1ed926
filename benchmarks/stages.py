"""Time every stage and analysis, from Python and from the command line, with peak memory.

    python benchmarks/stages.py --out out/stages [--case small] [--data uoft-cs/cifar100]

The networks are trained once and kept in `--out`. Each timed run starts from an empty folder.
"""

import multiprocessing
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import psutil
import tomli_w
import torch
import typer
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import cl_interp
from cl_interp.accounts.measuring import measure
from cl_interp.analyses.registry import resolve
from cl_interp.analyses.running import run_analyses
from cl_interp.devices import default_device
from cl_interp.dictionaries.fitting import crosscode
from cl_interp.plugins import load_object
from cl_interp.training import Schedule, train

EXAMPLE = Path(__file__).parents[1] / "examples/split_cifar/nets.py"
MEAN, STD = [0.5] * 3, [0.25] * 3


@dataclass(frozen=True)
class Case:
    """A network on CIFAR-100, with this many training and test images for each task."""

    factory: str
    tasks: int
    train: int
    test: int


CASES = {
    "small": Case(f"{EXAMPLE}:vit", 5, 500, 100),
    "small x10": Case(f"{EXAMPLE}:vit", 5, 5000, 1000),
    "wide": Case(f"{__file__}:wide", 20, 250, 50),
    "wide x10": Case(f"{__file__}:wide", 20, 2500, 500),
}


def wide(classes: int) -> nn.Module:
    """A cheap network whose features have width 768."""
    stem = nn.Conv2d(3, 16, 8, stride=8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*stem, nn.Linear(256, 768), nn.GELU(), nn.Linear(768, classes))


def prepare(case: Case, data: str, out: Path) -> Path:
    """Write the case's study file, and train its checkpoints unless they are there."""
    folder = out.resolve() / case.factory.rpartition(":")[2]
    source = str(Path(data).resolve()) if Path(data).exists() else data
    caps = {"samples_per_task": case.train, "test_samples_per_task": case.test}

    def write(name: str, caps: dict[str, int]) -> Path:
        study = {
            "scenario": "task",
            "tasks": case.tasks,
            "checkpoints": [f"task_{task}.safetensors" for task in range(case.tasks)],
            "model": {"factory": case.factory, "args": {"classes": 100}},
            "data": {"source": source, "mean": MEAN, "std": STD, **caps},
        }
        (folder / name).write_text(tomli_w.dumps(study))
        return folder / name

    if not folder.exists():
        folder.mkdir(parents=True)
        for task in range(case.tasks):  # a study file needs its checkpoints to exist
            (folder / f"task_{task}.safetensors").touch()
        tasks = cl_interp.read_study(write("training.toml", {"samples_per_task": 2500})).tasks
        torch.manual_seed(0)
        model, schedule = load_object(case.factory, folder)(100), Schedule(epochs=3, batch_size=64)
        train(model, tasks, scenario="task", schedule=schedule, out=folder / "trained")
        for path in (folder / "trained").iterdir():
            path.replace(folder / path.name)
    return write(f"{case.train}.toml", caps)


def watched(work: Callable[[], Any], child: bool = False) -> tuple[Any, dict[str, float]]:
    """The result of some work, its seconds, and the peak memory of this process or its child."""
    done, process = threading.Event(), psutil.Process()
    peak = 0 if child else process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.1):
            with suppress(psutil.Error):
                watching = process.children() if child else [process]
                peak = max([peak, *(p.memory_info().rss for p in watching)])

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        return work(), {"seconds": time.perf_counter() - start, "GB": peak / 1e9}
    finally:
        done.set()


@torch.no_grad()
def baselines(context: cl_interp.Context, study: cl_interp.Study, data: str) -> dict[str, dict]:
    """What recording is measured against, each timed on one checkpoint and multiplied up."""
    device, model, count = default_device(), context.network(0).model, len(study.tasks)
    inputs = torch.cat([context.inputs(0, split) for split in ("train", "test")]).to(device)
    images = sum(len(task.train) + len(task.test) for task in study.tasks)

    def per_image(batches: Any) -> float:
        start, rows = time.perf_counter(), 0
        while time.perf_counter() - start < 2:
            rows += sum(len(model(x.to(device)).cpu()) for x in batches)
        return (time.perf_counter() - start) / rows

    steps = v2.Compose(
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    )

    def collate(rows: list[dict]) -> Tensor:
        return torch.stack([steps(row["img"]) for row in rows])

    loader = DataLoader(datasets.load_dataset(data, split="test[:2048]"), 256, collate_fn=collate)
    bare = min(per_image(inputs.split(size)) for size in (128, 256, 1024))
    return {
        "baseline: forward passes alone": {"seconds": bare * images * count},
        "baseline: a DataLoader loop": {"seconds": per_image(loader) * images * count},
    }


def from_python(file: Path, out: Path, data: str, slow: bool) -> dict[str, dict]:
    """The stages of `cl_interp.run`, one at a time."""
    rows, team = {}, cl_interp.Team()
    study, rows["read the study"] = watched(lambda: cl_interp.read_study(file))
    study.checkpoint(0).load(lambda _: 0.0)  # imports the model's libraries, as a baseline has
    context, rows["record"] = watched(lambda: cl_interp.record(study, out))
    rows |= baselines(context, study, data)
    _, rows["crosscode"] = watched(lambda: crosscode(context, team))
    context.findings["features"], rows["accounts"] = watched(lambda: measure(context, team))
    for analysis in resolve(["collapse", "probes", *(["ftle", "ntk"] if slow else [])]):
        _, rows[analysis.name] = watched(lambda a=analysis: run_analyses(context, [a]))
    result = cl_interp.Result(context, resolve(study.analyses))
    html, rows["report"] = watched(result.html)
    rows["report"]["MB"] = len(html.encode()) / 1e6
    return rows


def from_command_line(file: Path, out: Path) -> dict[str, dict]:
    """Each stage's command in turn, start-up included, and then a finished run."""

    def command(*words: object) -> dict[str, float]:
        line = [sys.executable, "-m", "cl_interp", *map(str, words)]
        return watched(
            lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL), child=True
        )[1]

    stages = ("record", "crosscode", "analyze", "report", "run")
    return {f"cl-interp {stage}": command(stage, file, "--out", out) for stage in stages}


def main(
    out: Path = typer.Option(),  # noqa: B008
    data: str = "uoft-cs/cifar100",
    case: list[str] = list(CASES),  # noqa: B006
    slow: bool = typer.Option(True, help="Also time FTLE and the NTK."),
    python: bool = True,
    command_line: bool = True,
) -> None:
    """Print a table for each case."""
    for name in case:
        file, rows = prepare(CASES[name], data, out), {}
        runs = out / "runs" / name
        shutil.rmtree(runs, ignore_errors=True)
        if python:  # in a fresh process, so that its peak memory is its own
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rows |= pool.submit(from_python, file, runs / "python", data, slow).result()
        if command_line:
            rows |= from_command_line(file, runs / "command")
        print(f"\n{name}\n{pd.DataFrame(rows).T.round(2).to_string(na_rep='')}", flush=True)


if __name__ == "__main__":
    typer.run(main)
