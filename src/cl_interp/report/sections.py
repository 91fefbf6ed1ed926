"""The report's own sections, from the finding to how the run was made."""

from functools import cache
from statistics import fmean
from typing import Any

import pandas as pd

from cl_interp.accounts.measuring import PAIR_COLUMNS
from cl_interp.features.account import CAUSES
from cl_interp.features.stability import STABLE
from cl_interp.report import figures, sentences
from cl_interp.report.opening import opening
from cl_interp.report.page import Block, Figure, Section, Table
from cl_interp.report.summary import average_forgetting
from cl_interp.report.task_section import task_section
from cl_interp.store.context import Context

_OPEN_TASKS = 4
_SCENARIOS = {
    "task": "Task-incremental: a checkpoint chooses among the classes of the image's own task.",
    "class": "Class-incremental: a checkpoint chooses among all classes that it has seen.",
    "domain": "Domain-incremental: all tasks share their outputs.",
}


def feature_sections(context: Context) -> list[Section]:
    """The last of these closes the report; the analyses come before it."""
    accounts = context.findings["features"].tables["accounts"]
    deepest = accounts.site.tolist()[-1:]
    main = accounts[accounts.site.isin(deepest)]
    sections = [opening(context, main), _accuracy(context)]
    if accounts.site.nunique() > 1:
        sections.append(_depth(accounts))
    if context.manifest.pairs:
        sections += [_tasks(context, main), _quality(context)]
    return [*sections, _provenance(context)]


def _accuracy(context: Context) -> Section:
    accuracy = context.accuracy()
    finding = (
        f"The last checkpoint averages {fmean(x or 0 for x in accuracy[-1]):.0%} over all tasks."
    )
    if (forgetting := average_forgetting(accuracy)) is not None:
        finding += (
            f" Average forgetting is {100 * forgetting:.1f} points: the mean, over old tasks, of a "
            "task's best accuracy at any earlier checkpoint minus its accuracy at the last."
        )
    caption = f"Read down a column to follow one task. {_SCENARIOS[context.layout.scenario]}"
    return Section("Accuracy", finding, [Figure(figures.accuracy_matrix(accuracy), caption)])


def _depth(accounts: pd.DataFrame) -> Section:
    by_site = accounts.groupby("site", sort=False)[["lost", "misalignment", *CAUSES]]
    profile = by_site.agg(lambda column: column.mean(skipna=False))
    # At a site, all that is not the readout's or competition has already happened.
    arrived = profile.lost - profile.readout - profile.competition
    steps = arrived.diff().fillna(arrived)
    steps = steps.rename({steps.index[0]: f"{steps.index[0]} or before"})
    steps[f"the layers after {profile.index[-1]}"] = profile.readout.iloc[-1]
    most, total = steps.max(), steps.sum()
    if profile.readout.isna().any():
        finding = "Some checkpoints' units are unrelated, so the loss cannot be traced by depth."
    elif total < 0.005:
        finding = "Among the old classes nothing is lost, so there is nothing to locate."
    else:
        how = (
            "Most forgetting enters"
            if 2 * most > total
            else "Forgetting is spread, and enters most"
        )
        finding = (
            f"{how} at {steps.idxmax()}: {sentences.points(most)} of the {sentences.points(total)} "
            "points lost among a task's own classes, averaged over tasks."
        )
    caption = (
        "The account at each site, from shallow to deep. Green is what the later layers are still "
        "to do: forgetting enters where green gives way to the other colours."
    )
    return Section("Depth", finding, [Figure(figures.stacked_causes(profile, "site"), caption)])


def _tasks(context: Context, main: pd.DataFrame) -> Section:
    worst = main.nlargest(_OPEN_TASKS, "lost") if len(main) else main
    opened = set(zip(worst.site, worst.before, worst.after, strict=True))
    thumbnails = cache(context.thumbnails)
    everything = (
        context.findings["features"].tables["dictionaries"][PAIR_COLUMNS].to_dict("records")
    )

    def folded(pair: dict[str, Any]) -> bool:
        return bool(opened) and (pair["site"], pair["before"], pair["after"]) not in opened

    blocks = [
        task_section(context, pair, thumbnails(pair["task"]), folded(pair))
        for pair in sorted(everything, key=folded)
    ]
    return Section("Task by task", "", blocks)


def _quality(context: Context) -> Section:
    tables = context.findings["features"].tables
    table = tables["dictionaries"].set_index(PAIR_COLUMNS)[["features", "stable", "l0", "fvu"]]
    finding = "No site has features."
    if table.features.any() and table.fvu.notna().any():
        low, high = (f"{x:.0%}" for x in table.fvu.agg(["min", "max"]))
        finding = (
            f"The features leave {low if low == high else f'{low} to {high}'} of a task's variance "
            "unexplained. The accounts do not depend on that."
        )
    if len(accounts := tables["accounts"].set_index(PAIR_COLUMNS)):
        within = accounts.task_accuracy_before - accounts.task_accuracy_after
        table["lost within the task (points)"] = 100 * within
        table["covered (points)"] = 100 * accounts.covered
        for end in ("before", "after"):
            change = accounts[f"spliced_{end}"] - accounts[f"accuracy_{end}"]
            table[f"spliced {end} (points)"] = 100 * change
    names = {"l0": "active at once", "fvu": "unexplained variance"}
    shown = table.reset_index().drop(columns="before").rename(columns=names)
    caption = (
        "Each site has one dictionary, here measured on each old task's test images. A stable "
        f"feature recurs, at a correlation over {STABLE}, in dictionaries of two disjoint halves "
        "of the training images. Covered is what the earlier checkpoint loses when its features "
        "alone change. Spliced is the change in a checkpoint's accuracy when the reconstruction "
        "replaces its activations."
    )
    formats = dict.fromkeys(shown.columns[5:], "z.1f")
    formats |= {"unexplained variance": ".0%", "stable": ".0f"}
    return Section("Dictionary quality", finding, [Table(shown, caption, formats)])


def _provenance(context: Context) -> Section:
    manifest, layout = context.manifest, context.layout
    table = pd.DataFrame(
        {
            "task": task,
            "classes": ", ".join(layout.class_names(task)),
            "training images": len(context.rows(task, "train")),
            "test images": len(context.rows(task, "test")),
            "checkpoint": manifest.checkpoints[task].name,
            "loading": " ".join(manifest.checkpoints[task].notes),
        }
        for task in layout.tasks
    )
    blocks: list[Block | str] = [
        f"Preprocessing: {manifest.preprocessing}",
        "Accuracies are those of each checkpoint's saved head. A method that predicts in another "
        "way, as iCaRL and BiC do, may have logged other figures.",
        Table(table if table.loading.any() else table.drop(columns="loading")),
    ]
    return Section("How this was made", "", blocks)
