"""`summary.json`: a run's main numbers."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from cl_interp.errors import InputError
from cl_interp.features.account import CAUSES
from cl_interp.files import strict_json
from cl_interp.result_files.description import Units
from cl_interp.store.outcomes import accuracy_matrix
from cl_interp.store.store import Store

FORMAT = 2
SUMMARY = "summary.json"
_ALWAYS = ("format", "scenario", "tasks", "accuracy", "accounts")
_ACCOUNT_KEYS = (
    *("task", "site", "before", "after", "lost", "misalignment"),
    *("accuracy_before", "accuracy_after", "task_accuracy_before", "task_accuracy_after"),
    *("competition_refitted", "competition_frozen", "accuracy_batchnorm"),
    *("covered", "fvu", "spliced_before", "spliced_after"),
)


def average_forgetting(accuracy: list[list[Any]]) -> float | None:
    """The mean, over old tasks, of the best accuracy before the last task minus the final one."""
    *earlier, final = accuracy
    drops = [max(row[task] for row in earlier[task:]) - final[task] for task in range(len(earlier))]
    return fmean(drops) if drops else None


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
    store: Store, table: pd.DataFrame, units: Units, additions: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """The accuracy matrix, the accounts in `table`, and what each analysis adds."""
    accuracy = accuracy_matrix(store)
    accounts = [
        {name: row[name] for name in _ACCOUNT_KEYS}
        | {
            "causes": {cause: row[cause] for cause in CAUSES},
            "intervals": {name: _interval(row, name) for name in ("lost", "misalignment", *CAUSES)},
        }
        for row in table.to_dict("records")
    ]
    summary: dict[str, Any] = {
        "format": FORMAT,
        "scenario": store.layout.scenario,
        "tasks": [store.layout.class_names(task) for task in store.layout.tasks],
        "accuracy": accuracy,
        "average_forgetting": average_forgetting(accuracy),
        "accounts": accounts,
    }
    if units != Units():
        summary["metric"] = units.model_dump()
    for added in additions:
        summary |= {name: value for name, value in added.items() if name not in summary}
    return json.loads(strict_json(summary))


def _interval(row: dict[str, Any], name: str) -> list[float] | None:
    return None if math.isnan(row[name]) else [row[f"{name}_low"], row[f"{name}_high"]]
