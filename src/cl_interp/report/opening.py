"""The report's first section: what was lost, why, and what a task's mean accuracy hides."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import Tensor

from cl_interp.accounts.pair import is_right
from cl_interp.report import figures, sentences
from cl_interp.report.page import Figure, Section
from cl_interp.report.task_section import reproducibility, tables_of
from cl_interp.store.context import Context

COLLAPSE = 0.2
"""A class has collapsed if it fell by this much more than its task did, and beyond doubt."""
_OTHER_TASKS, _NAMED = 4, 3


def opening(context: Context, accounts: pd.DataFrame) -> Section:
    """From the accounts at one site. The finding is about the task that lost most."""
    unlearned = _unlearned_tasks(context)
    if accounts.empty:
        compared = context.manifest.pairs
        reason = "No site cuts the network" if compared else "No two checkpoints are compared"
        said = f"{reason}, so there is no account of lost accuracy."
        return Section("Finding", " ".join([said, *unlearned]))
    ranked = accounts.sort_values("lost", ascending=False, kind="stable").to_dict("records")
    worst, others = ranked[0], sorted(ranked[1 : 1 + _OTHER_TASKS], key=lambda x: x["task"])
    finding = [_headline(context, worst), *_collapsed_classes(context, ranked), *unlearned]
    blocks = [
        " ".join([*sentences.cautions(worst), reproducibility(tables_of(context, worst))]),
        *(_headline(context, account) for account in others),
    ]
    if rest := len(ranked) - 1 - len(others):
        blocks.append(f"The other {rest} lost less.")
    return Section("Finding", " ".join(finding), [*blocks, _figure(accounts)])


def _headline(context: Context, account: Mapping[str, Any]) -> str:
    return sentences.headline(account, context.layout.class_names(account["task"]))


def _figure(accounts: pd.DataFrame) -> Figure:
    labels, axis = accounts.task.astype(str), "task"
    if accounts.task.duplicated().any():
        labels, axis = labels + " → " + accounts.after.astype(str), "task → later checkpoint"
    return Figure(
        figures.stacked_causes(accounts.set_index(labels), axis),
        f"The accuracy that each task lost, by cause, at the site {accounts.site.iloc[0]}. Shift, "
        "readout and drift are the parts of misalignment. Bars below zero gave accuracy back. "
        "Ranges in the text are 95% intervals over test images.",
    )


def _collapsed_classes(context: Context, accounts: list[dict[str, Any]]) -> list[str]:
    """A sentence on the classes that fell far more than their tasks, if there are any."""
    found = []
    for account in accounts:
        task, labels = account["task"], context.rows(account["task"], "test").labels
        before, after = (context.right(account[end], task).double() for end in ("before", "after"))
        for label in labels.unique().tolist():
            old, new = before[labels == label], after[labels == label]
            excess = float((old - new).mean()) - max(account["lost"], 0)
            error = math.sqrt(float((old - new).var(correction=0)) / len(old) + 1 / len(old) ** 2)
            if excess > max(COLLAPSE, 3 * error):
                name = f"{context.layout.names[label]} (task {task})"
                name = f"class {name}" if name[0].isdigit() else name
                found.append((excess, f"{name} fell from {old.mean():.0%} to {new.mean():.0%}"))
    said = list(dict.fromkeys(words for _, words in sorted(found, reverse=True)))
    if len(said) > _NAMED:
        said[_NAMED:] = [f"{len(said) - _NAMED} more fell far further than their tasks"]
    return [f"A task's mean hides its classes: {sentences.listed(said)}."] if said else []


def _unlearned_tasks(context: Context) -> list[str]:
    """A sentence on the tasks that their own checkpoints do not solve, if there are any."""
    failed = [task for task in context.layout.tasks if _at_chance(context, task)]
    if not failed:
        return []
    if len(failed) > 1:
        return [
            f"Tasks {sentences.listed([str(task) for task in failed])} were never learned: their "
            "own checkpoints do no better than chance."
        ]
    (task,) = failed
    return [
        f"{sentences.task_name(task, context.layout.class_names(task))} was never learned: its "
        f"own checkpoint scores {context.right(task, task).double().mean():.0%}, no better than "
        "chance."
    ]


def _at_chance(context: Context, task: int) -> bool:
    """Whether the task's own checkpoint guesses, among its classes or among all that it has seen.
    Every class counts alike, and too few test images prove nothing."""
    logits, targets = context.logits(task, task, "test"), context.rows(task, "test").targets

    def guesses(choices: Tensor) -> bool:
        right, chance = is_right(logits, targets, choices), 1 / len(choices)
        balanced = sum(float(right[targets == x].mean()) for x in targets.unique())
        noise = min(2 * math.sqrt(chance * (1 - chance) / len(right)), 0.1)
        return chance < 1 and balanced / len(targets.unique()) <= chance + noise

    return guesses(context.layout.columns(task).unique()) or guesses(
        context.layout.choices(task, task)
    )
