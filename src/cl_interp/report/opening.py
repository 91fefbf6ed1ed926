"""The finding task by task: what each lost, why, and what a task's mean accuracy hides."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from cl_interp.report import figures, names, sentences
from cl_interp.report.accuracy import batch_caveat
from cl_interp.report.page import Figure, Section
from cl_interp.report.task_section import pair_of, reproducibility
from cl_interp.result_files.saved import SavedResult

COLLAPSE = 0.2
"""A class has collapsed if it fell by this much more than its task did, and beyond doubt."""
_OTHER_TASKS, _NAMED = 4, 3


def opening(result: SavedResult, accounts: pd.DataFrame) -> Section:
    """From the accounts at one site. The finding is about the task that lost most."""
    unlearned, units = unlearned_tasks(result), result.run.units
    if accounts.empty:
        compared = result.run.manifest.pairs
        reason = "No site cuts the network" if compared else "No two checkpoints are compared"
        said = f"{reason}, so there is no account of lost {units.name}."
        return Section("Finding", " ".join([said, *unlearned]))

    def headline(account: Mapping[str, Any]) -> str:
        return sentences.headline(
            account, names.subject(result.run.manifest, account["task"]), units
        )

    ranked = accounts.sort_values("lost", ascending=False, kind="stable").to_dict("records")
    worst, others = ranked[0], sorted(ranked[1 : 1 + _OTHER_TASKS], key=lambda x: x["task"])
    finding = [
        *identical_checkpoints(result, ranked),
        headline(worst),
        *collapsed_classes(result, ranked),
        *unlearned,
        *batch_caveat(result),
    ]
    features = reproducibility(result.main_tables.of_pair(pair_of(worst)))
    blocks = [" ".join([*sentences.cautions(worst, units), features]), *map(headline, others)]
    if rest := len(ranked) - 1 - len(others):
        blocks.append(f"The other {rest} lost less.")
    return Section("Finding", " ".join(finding), [*blocks, _figure(result, accounts)])


def _figure(result: SavedResult, accounts: pd.DataFrame) -> Figure:
    labels, axis, units = accounts.task.astype(str), "task", result.run.units
    if accounts.task.duplicated().any():
        labels, axis = labels + " → " + accounts.after.astype(str), "task → later checkpoint"
    return Figure(
        figures.stacked_causes(accounts.set_index(labels), axis, units=units),
        f"The {units.name} that each task lost, by cause, at the site {accounts.site.iloc[0]}. "
        "Shift, readout and drift are the parts of misalignment. Bars below zero gave "
        f"{units.name} back. Ranges in the text are 95% intervals over test {units.example}s.",
        name="causes",
    )


def collapsed_classes(result: SavedResult, accounts: list[dict[str, Any]]) -> list[str]:
    """A sentence on the classes whose accuracy fell far more than their tasks', if there are
    any."""
    found = []
    for account in accounts if result.run.manifest.names else ():
        images = result.main_tables.of_pair(pair_of(account)).images
        fall = images.right_before.astype(float) - images.right_after
        for label, own in images.groupby("label"):
            excess, count = fall[own.index].mean() - max(fall.mean(), 0), len(own)
            error = math.sqrt(fall[own.index].var(ddof=0) / count + 1 / count**2)
            if excess > max(COLLAPSE, 3 * error):
                name = f"{result.run.manifest.names[label]} (task {account['task']})"
                name = f"class {name}" if name[0].isdigit() else name
                old, new = own.right_before.mean(), own.right_after.mean()
                found.append((excess, f"{name} fell from {old:.0%} to {new:.0%}"))
    said = list(dict.fromkeys(words for _, words in sorted(found, reverse=True)))
    if len(said) > _NAMED:
        said[_NAMED:] = [f"{len(said) - _NAMED} more fell far further than their tasks"]
    return [f"A task's mean hides its classes: {sentences.listed(said)}."] if said else []


def identical_checkpoints(result: SavedResult, accounts: list[dict[str, Any]]) -> list[str]:
    """A sentence on the first compared checkpoints that are one model, if there are any."""
    checkpoints = result.run.manifest.checkpoints
    same = [x for x in accounts if checkpoints[x["before"]].key == checkpoints[x["after"]].key]
    return [
        f"Checkpoints {x['before']} and {x['after']} are identical, so nothing could be forgotten "
        "between them. If the model was trained in between, save a copy of it after each task."
        for x in same[:1]
    ]


def unlearned_tasks(result: SavedResult) -> list[str]:
    """A sentence on the tasks that their own checkpoints do not solve, if there are any."""
    failed = [
        task for task in result.run.manifest.distinct_tasks if not result.run.tasks[task].learned
    ]
    if not failed:
        return []
    if len(failed) > 1:
        return [
            f"Tasks {sentences.listed([str(task) for task in failed])} were never learned: their "
            "own checkpoints do no better than chance."
        ]
    (task,) = failed
    return [
        f"{sentences.task_name(task, result.summary['tasks'][task])} was never learned: its own "
        f"checkpoint scores {result.summary['accuracy'][task][task]:.0%}, no better than chance."
    ]
