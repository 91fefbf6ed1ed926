"""`summary.json`: a run's main numbers."""

import json
import math
from statistics import fmean
from typing import Any

from cl_interp.features.account import CAUSES
from cl_interp.report.page import strict_json
from cl_interp.store.context import Context

FORMAT = 2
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


def summarise(context: Context) -> dict[str, Any]:
    """The accuracy matrix, the accounts, and what each analysis adds."""
    accuracy, tables = context.accuracy(), context.findings["features"].tables
    accounts = [
        {name: row[name] for name in _ACCOUNT_KEYS}
        | {
            "causes": {cause: row[cause] for cause in CAUSES},
            "intervals": {name: _interval(row, name) for name in ("lost", "misalignment", *CAUSES)},
        }
        for row in tables["accounts"].to_dict("records")
    ]
    summary = {
        "format": FORMAT,
        "scenario": context.layout.scenario,
        "tasks": [context.layout.class_names(task) for task in context.layout.tasks],
        "accuracy": accuracy,
        "average_forgetting": average_forgetting(accuracy),
        "accounts": accounts,
    }
    for findings in context.findings.values():
        summary |= {name: value for name, value in findings.summary.items() if name not in summary}
    return json.loads(strict_json(summary))


def _interval(row: dict[str, Any], name: str) -> list[float] | None:
    return None if math.isnan(row[name]) else [row[f"{name}_low"], row[f"{name}_high"]]
