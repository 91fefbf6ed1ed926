"""`summary.json`: a run's main numbers."""

import json
from statistics import fmean
from typing import Any

from cl_interp.features.account import CAUSES
from cl_interp.report.page import strict_json
from cl_interp.store.context import Context

FORMAT = 1


def average_forgetting(accuracy: list[list[Any]]) -> float | None:
    """The mean, over old tasks, of the best accuracy before the last task minus the final one."""
    *earlier, final = accuracy
    drops = [max(row[task] for row in earlier[task:]) - final[task] for task in range(len(earlier))]
    return fmean(drops) if drops else None


def summarise(context: Context) -> dict[str, Any]:
    """The accuracy matrix, the accounts, and what each analysis adds."""
    accuracy, tables = context.accuracy(), context.findings["features"].tables
    plain = ("task", "site", "before", "after", "lost", "fvu")
    scores = ("accuracy_before", "accuracy_after", "accuracy_aligned", "accuracy_batchnorm")
    spliced = ("spliced_before", "spliced_after")
    accounts = [
        {name: row[name] for name in (*plain, *scores, *spliced)}
        | {
            "causes": {cause: row[cause] for cause in CAUSES},
            "intervals": {x: [row[f"{x}_low"], row[f"{x}_high"]] for x in ("lost", *CAUSES)},
            "spread": {cause: row[f"{cause}_spread"] for cause in CAUSES},
        }
        for row in tables["accounts"].to_dict("records")
    ]
    summary = {
        "format": FORMAT,
        "scenario": context.layout.scenario,
        "tasks": [[context.layout.names[x] for x in labels] for labels in context.layout.classes],
        "accuracy": accuracy,
        "average_forgetting": average_forgetting(accuracy),
        "accounts": accounts,
    }
    for findings in context.findings.values():
        summary |= {name: value for name, value in findings.summary.items() if name not in summary}
    return json.loads(strict_json(summary))
