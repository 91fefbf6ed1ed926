"""Time every stage and analysis, from Python and the command line, beside its usual recipe.

    python benchmarks/stages.py --out out/stages [--case small] [--data uoft-cs/cifar100]

The networks are trained once and kept in `--out`. Each timed run starts from an empty folder.
"""

import multiprocessing
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import baselines
import pandas as pd
import tomli_w
import torch
import typer
from baselines import MEAN, STD
from stopwatch import Timed, timed
from torch import nn

import cl_interp
from cl_interp.accounts.depth import depth_accounts
from cl_interp.accounts.pair import pairs_at
from cl_interp.accounts.stage import measure_accounts
from cl_interp.analyses.registry import IMAGES, built_in
from cl_interp.analyses.stage import run_analysis
from cl_interp.attribution.stage import measure_features
from cl_interp.dictionaries.stage import fit_dictionaries
from cl_interp.plugins import load_object
from cl_interp.result_files.tables import main_tables
from cl_interp.store.site import studied_sites
from cl_interp.training import Schedule, train

EXAMPLE = Path(__file__).parents[1] / "examples/split_cifar/nets.py"
ANALYSES = ["collapse", "probes", "ftle", "ntk"]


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


def from_python(file: Path, out: Path, data: str, analyses: list[str]) -> pd.DataFrame:
    """The stages of `cl_interp.run`, one at a time, and then the baselines."""
    study, team = cl_interp.read_study(file), cl_interp.Team()
    study.checkpoint(0).load(lambda _: 0.0)  # imports the model's libraries, as a baseline has
    rows = {"record": timed(cl_interp.record, study, out)}
    context = rows["record"].result
    sites = studied_sites(context, context.loaded)
    rows["accounts"] = accounts = timed(measure_accounts, pairs_at(sites), team)
    rows["depth"] = timed(depth_accounts, context, context.loaded, study.chosen_metric, team)
    rows["crosscode"] = fitted = timed(fit_dictionaries, sites, study.dictionary_settings, team)
    rows["features"] = features = timed(measure_features, pairs_at(sites), fitted.result, team)
    tables = main_tables(accounts.result, features.result, pd.DataFrame(), rows["depth"].result)
    findings = {"features": cl_interp.Findings(vars(tables))}
    for name in (*analyses, IMAGES):
        rows[name] = timed(run_analysis, built_in(name), replace(context, findings=findings))
        findings[name] = rows[name].result
    cl_interp.run(replace(study, analyses=analyses), out)
    rows["report"] = timed(cl_interp.Result.load(out).html)
    usual = (
        baselines.forward_passes(context, data)
        | baselines.dictionaries(context)
        | baselines.heads(context)
    )
    if "ftle" in analyses:
        usual |= baselines.derivatives(context, len(findings["ftle"].tables["images"]))
    return pd.concat([_table(rows), pd.DataFrame({"seconds": usual})])


def from_command_line(file: Path, out: Path) -> pd.DataFrame:
    """Each stage's command in turn, start-up included, with one more analysis at a time; and then
    a finished run."""
    study, edited = tomllib.loads(file.read_text()), file.with_name("timed.toml")

    def command(stage: str, analyses: list[str]) -> Timed:
        edited.write_text(tomli_w.dumps(study | {"analyses": analyses}))
        line = [sys.executable, "-m", "cl_interp", stage, str(edited), "--out", str(out)]
        return timed(subprocess.check_output, line, child=True)

    rows = {f"cl-interp {x}": command(x, []) for x in ("record", "crosscode", "analyze")}
    for count, name in enumerate(ANALYSES, 1):
        rows[f"cl-interp analyze, adding {name}"] = command("analyze", ANALYSES[:count])
    return _table(rows | {f"cl-interp {x}": command(x, ANALYSES) for x in ("report", "run")})


def _table(rows: dict[str, Timed]) -> pd.DataFrame:
    return pd.DataFrame([x[1:] for x in rows.values()], list(rows), ["seconds", "GB"])


def main(
    out: Path = typer.Option(),  # noqa: B008
    data: str = "uoft-cs/cifar100",
    case: list[str] = list(CASES),  # noqa: B006
    python: bool = True,
    derivatives: bool = True,
    command_line: bool = True,
) -> None:
    """Print a table for each case. --no-derivatives leaves FTLE and the NTK out of Python's."""
    for name in case:
        file, tables = prepare(CASES[name], data, out), []
        runs = out / "runs" / name
        shutil.rmtree(runs, ignore_errors=True)
        if python:  # in a fresh process, so that its peak memory is its own
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                analyses = ANALYSES if derivatives else ANALYSES[:2]
                job = pool.submit(from_python, file, runs / "python", data, analyses)
                tables.append(job.result())
        if command_line:
            tables.append(from_command_line(file, runs / "command"))
        print(f"\n{name}\n{pd.concat(tables).round(2).to_string(na_rep='')}", flush=True)


if __name__ == "__main__":
    typer.run(main)
