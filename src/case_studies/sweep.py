"""Running each experiment on each seed, and keeping every job's small result in a file."""

import copy
import json
import math
import re
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from filelock import FileLock, Timeout

from case_studies.data import Data, Images, load
from cl_interp import InputError
from cl_interp.analyses.registry import BUILT_IN
from cl_interp.devices import default_device
from cl_interp.keys import code_key, key_of, settings_key
from cl_interp.store.folder import Folder

Tables = dict[str, pd.DataFrame]
_ANALYSES = [f"analyses.{name}" for name in BUILT_IN]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One condition of a study. With a seed it is a job. A subclass adds its settings as fields."""

    name: str
    data: Data

    def run(self, images: Images, seed: int, scratch: Path) -> Tables:
        """Train, measure, and return small tidy tables. torch's generator is already seeded."""
        raise NotImplementedError


@dataclass(frozen=True)
class Results:
    """The finished jobs' tables, joined. Each has the columns `experiment` and `seed`."""

    experiments: Sequence[Experiment]
    tables: Tables
    jobs: pd.DataFrame
    """Each finished job's data, device and seconds."""
    missing: list[tuple[str, int]]
    """The experiment and seed of each job that has not finished."""

    def by_seed(self, experiment: str, table: str, column: str, where: str | None = None) -> Any:
        """For each seed, the mean of a column or an expression, over the rows that match `where`.
        It is a pandas Series, so that a difference of two pairs them by seed."""
        if experiment not in set(self.jobs.experiment):
            return pd.Series(dtype=float)
        rows = self.tables[table][self.tables[table].experiment == experiment]
        rows = rows.query(where) if where else rows
        return rows.eval(column).astype(float).groupby(rows.seed).mean()


def run_jobs(experiments: Sequence[Experiment], seeds: int, out: Path, source: str | None) -> None:
    """Do the jobs that have no current result. Each process takes the next that no other holds.

    `source` replaces that of the first experiment's data, wherever it is used. A job that fails is
    printed, and the others go on.
    """
    folder, first = Folder(out), experiments[0].data.source
    toolkit = [code_key(f"cl_interp.{part}") for part in ("pipeline", "training", *_ANALYSES)]
    (locks := folder.path / ".cl-interp" / "jobs").mkdir(parents=True, exist_ok=True)
    # Locks are kept to the end, so that no other process repeats a job that has failed.
    with ExitStack() as held:
        for experiment, seed, name in _jobs(experiments, seeds):
            try:
                held.enter_context(FileLock(locks / Path(name).stem, blocking=False))
            except Timeout:
                continue
            data = experiment.data
            data = replace(data, source=source) if source and data.source == first else data
            images = load(data)
            key = key_of(experiment, toolkit, images.key)
            if _read(folder.path / name).get("key") == key:
                continue
            folder.require_free([name])
            # A result that is out of date must not stand in for a job that then fails.
            if (folder.path / name).exists():
                folder.write(name, "{}")
            try:
                result = _run(experiment, images, seed) | {"data": data.source, "key": key}
            except Exception:
                print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
                continue
            folder.write(name, json.dumps(result))
            print(f"{name}: {result['seconds']:.0f} s", file=sys.stderr, flush=True)


def collect(experiments: Sequence[Experiment], seeds: int, out: Path) -> Results:
    """Read the results of the jobs that finished with these settings. It needs no data."""
    parts: dict[str, list[dict]] = defaultdict(list)
    jobs, missing = [], []
    for experiment, seed, name in _jobs(experiments, seeds):
        result = _read(out / name)
        if result.get("settings") != settings_key(experiment):
            missing.append((experiment.name, seed))
            continue
        job = {"experiment": experiment.name, "seed": seed}
        jobs.append(job | {column: result[column] for column in ("data", "device", "seconds")})
        for table, rows in result["tables"].items():
            parts[table] += [
                job | {k: math.nan if x is None else x for k, x in r.items()} for r in rows
            ]
    if not jobs:
        raise InputError(f"No job of this study and scale has finished in {out}.")
    tables = {name: pd.DataFrame(rows) for name, rows in parts.items()}
    return Results(experiments, tables, pd.DataFrame(jobs), missing)


def _jobs(experiments: Sequence[Experiment], seeds: int) -> list[tuple[Experiment, int, str]]:
    """Seed by seed, so that a sweep that is cut short has whole seeds."""
    if len({x.name for x in experiments}) < len(experiments):
        raise InputError("Two experiments have the same name. Rename one.")
    stems = [
        f"{re.sub(r'[^a-z0-9]+', '-', x.name.lower())}-{settings_key(x)[:8]}" for x in experiments
    ]
    return [
        (experiment, seed, f"jobs/{stem}-{seed}.json")
        for seed in range(seeds)
        for experiment, stem in zip(experiments, stems, strict=True)
    ]


def _run(experiment: Experiment, images: Images, seed: int) -> dict[str, Any]:
    start, device = time.perf_counter(), default_device()
    torch.manual_seed(seed)
    with TemporaryDirectory(prefix="case-study-") as scratch:
        tables = copy.deepcopy(experiment).run(images, seed, Path(scratch))
    threads = f"CPU, {torch.get_num_threads()} thread(s)"
    return {
        "settings": settings_key(experiment),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else threads,
        "seconds": time.perf_counter() - start,
        "tables": {name: json.loads(x.to_json(orient="records")) for name, x in tables.items()},
    }


def _read(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(path.read_text("utf-8")))
    return {}
