"""`summary.json`: a run's main numbers."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cl_interp.errors import InputError
from cl_interp.features.account import CAUSES
from cl_interp.files import strict_json
from cl_interp.metrics import ACCURACY
from cl_interp.result_files.description import Units
from cl_interp.result_files.standard_metrics import standard_metrics
from cl_interp.result_files.tables import PAIR_COLUMNS, PROMPT_PARTS, MainTables
from cl_interp.store.outcomes import accuracy_matrix
from cl_interp.store.store import Store
from cl_interp.store.text import ScoredText

FORMAT = 2
SUMMARY = "summary.json"
_ALWAYS = ("format", "scenario", "tasks", "accuracy", "accounts")
_ACCOUNT_KEYS = (
    *("task", "site", "before", "after", "lost", "misalignment"),
    *("accuracy_before", "accuracy_after", "task_accuracy_before", "task_accuracy_after"),
    *("competition_refitted", "competition_frozen", "accuracy_batchnorm"),
    *("covered", "fvu", "spliced_before", "spliced_after"),
)


def read_summary(folder: Path) -> dict[str, Any]:
    """The summary of a finished run, of this format or an earlier one."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if summary["format"] <= FORMAT:
            return summary | {name: summary[name] for name in _ALWAYS}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder} holds no finished run. Give the --out folder of `cl-interp run`."
        ) from error
    raise InputError(f"{folder} is from a newer cl-interp. Upgrade to open it.")


def summarise(
    store: Store, tables: MainTables, units: Units, additions: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The accuracy matrix, the accounts, and what each analysis adds."""
    accuracy, metrics = accuracy_matrix(store), standard_metrics(store)
    accounts = [
        {name: row[name] for name in _ACCOUNT_KEYS} | _causes(row) | _prompts(row)
        for row in tables.accounts.to_dict("records")
    ]
    depth = [
        {name: row[name] for name in (*PAIR_COLUMNS, "lost", "misalignment", "images")}
        | _causes(row)
        for row in tables.depth.to_dict("records")
    ]
    summary: dict[str, Any] = {
        "format": FORMAT,
        "scenario": store.layout.scenario,
        "tasks": [store.layout.class_names(task) for task in store.layout.tasks],
        "accuracy": accuracy,
        "average_forgetting": metrics["forgetting"],
        "metrics": metrics,
        "accounts": accounts,
        "depth": depth,
    }
    if (units.name, units.unit) != (ACCURACY.name, ACCURACY.unit):
        summary["metric"] = {"name": units.name, "unit": units.unit}
    if store.layout.vocabulary:
        texts = [ScoredText(store, task) for task in store.layout.tasks]
        summary["loss"] = [
            [-x.mean(i) if x.task <= i else None for x in texts] for i in store.layout.tasks
        ]
        if -1 in store.manifest.checkpoints:
            summary["initial_loss"] = [-x.mean(-1) for x in texts]
    for added in additions:
        summary |= {name: value for name, value in added.items() if name not in summary}
    return json.loads(strict_json(summary))


def flat_account(account: Mapping[str, Any]) -> dict[str, Any]:
    """One of a summary's accounts, with the keys and NaNs of a row of the table `accounts`."""
    flat = {**account, **account["causes"]}
    for name, interval in account["intervals"].items():
        flat[f"{name}_low"], flat[f"{name}_high"] = interval or (None, None)
    return {name: math.nan if value is None else value for name, value in flat.items()}


def initial_summary(own: Mapping[str, Any]) -> dict[str, Any]:
    """The summary of the study of the initial model, in the numbers of the main one's
    checkpoints."""
    renumbered = [x | {"task": -1, "before": -1, "after": x["after"] - 1} for x in own["accounts"]]
    accuracy = [row[0] for row in own["accuracy"]]
    return {"classes": own["tasks"][0], "accuracy": accuracy, "accounts": renumbered}


def _causes(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "causes": {cause: row[cause] for cause in CAUSES},
        "intervals": {name: _interval(row, name) for name in ("lost", "misalignment", *CAUSES)},
    }


def _prompts(row: dict[str, Any]) -> dict[str, Any]:
    if math.isnan(row.get("prompts_switched", math.nan)):
        return {}
    parts = {part: row[f"prompt_{part}"] for part in PROMPT_PARTS}
    intervals = {part: _interval(row, f"prompt_{part}") for part in PROMPT_PARTS}
    return {"prompts": parts | {"switched": row["prompts_switched"], "intervals": intervals}}


def _interval(row: dict[str, Any], name: str) -> list[float] | None:
    return None if math.isnan(row[name]) else [row[f"{name}_low"], row[f"{name}_high"]]
