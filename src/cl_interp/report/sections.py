"""The report's own sections, from the finding to how the run was made."""

from functools import cache
from statistics import fmean

import pandas as pd

from cl_interp.accounts.measuring import PAIR_COLUMNS
from cl_interp.dictionaries.pair import pairs
from cl_interp.features.account import CAUSES
from cl_interp.features.stability import STABLE
from cl_interp.report import figures, sentences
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
    sections = [_finding(context, main), _accuracy(context)]
    if accounts.site.nunique() > 1:
        sections.append(_depth(accounts))
    if pairs(context):
        sections += [_tasks(context, main), _quality(context)]
    return [*sections, _provenance(context)]


def _finding(context: Context, main: pd.DataFrame) -> Section:
    if main.empty:
        reason = (
            "No site cuts the network"
            if context.manifest.pairs
            else "No two checkpoints are compared"
        )
        return Section("Finding", f"{reason}, so there is no account of lost accuracy.")
    worst, *others = main.sort_values("lost", ascending=False, kind="stable").to_dict("records")
    rest = [f"The other {len(others) - 4} lost less."] * (len(others) > 4)
    others = sorted(others[:4], key=lambda account: account["task"])
    several = main.task.duplicated().any()
    causes = main.set_index(
        main.task.astype(str) + (" → " + main.after.astype(str) if several else "")
    )
    figure = Figure(
        figures.stacked_causes(causes, "task → later checkpoint" if several else "task"),
        f"The accuracy that each task lost, by cause, at the site {worst['site']}. Bars below zero "
        "gave accuracy back. Ranges in the text span 95% of resampled test sets under two "
        "independent dictionaries.",
    )
    blocks = [" ".join(sentences.cautions(worst)), *map(sentences.headline, others), *rest]
    return Section("Finding", sentences.headline(worst), [*filter(None, blocks), figure])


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
    profile = accounts.groupby("site", sort=False)[["lost", *CAUSES]].mean()
    # At a site, all that is not the readout's or competition has already happened.
    arrived = profile.lost - profile.readout - profile.competition
    steps = arrived.diff().fillna(arrived)
    steps = steps.rename({steps.index[0]: f"{steps.index[0]} or before"})
    steps[f"the layers after {profile.index[-1]}"] = profile.readout.iloc[-1]
    most, total = steps.max(), steps.sum()
    opening = (
        "Most forgetting enters" if 2 * most > total else "Forgetting is spread, and enters most"
    )
    finding = (
        f"{opening} at {steps.idxmax()}: {sentences.points(most)} of the {sentences.points(total)} "
        "points lost among the old classes, averaged over tasks."
    )
    if total < 0.005:
        finding = "Among the old classes nothing is lost, so there is nothing to locate."
    caption = (
        "The account at each site, from shallow to deep. Green is what the later layers are still "
        "to do: forgetting enters where green gives way to the other colours."
    )
    return Section("Depth", finding, [Figure(figures.stacked_causes(profile, "site"), caption)])


def _tasks(context: Context, main: pd.DataFrame) -> Section:
    worst = main.nlargest(_OPEN_TASKS, "lost") if len(main) else main
    opened = set(zip(worst.site, worst.before, worst.after, strict=True))
    thumbnails, everything = cache(context.thumbnails), pairs(context)
    everything.sort(key=lambda pair: (pair.site, *pair.ends) not in opened)
    blocks = [
        task_section(
            pair, thumbnails(pair.task), bool(opened) and (pair.site, *pair.ends) not in opened
        )
        for pair in everything
    ]
    return Section("Task by task", "", blocks)


def _quality(context: Context) -> Section:
    tables = context.findings["features"].tables
    table = tables["dictionaries"].set_index(PAIR_COLUMNS)
    table = table[["design", "features", "l0", "background_variance", "fvu"]]
    finding = (
        f"The dictionaries leave at most {table.fvu.max():.1%} of the variance on test images "
        "unexplained"
    )
    if len(accounts := tables["accounts"].set_index(PAIR_COLUMNS)):
        for end in ("before", "after"):
            change = accounts[f"spliced_{end}"] - accounts[f"accuracy_{end}"]
            table[f"spliced {end} (points)"] = 100 * change
        table["unexplained (points)"] = 100 * accounts.unexplained
        table["spread of rotation (points)"] = 100 * accounts.rotation_spread
        finding += (
            f", and at most {100 * accounts.unexplained.abs().max():.1f} points of any account"
        )
    if len(features := tables["features"]):
        table["stable"] = (
            (features.stability > STABLE).groupby([features[x] for x in PAIR_COLUMNS]).mean()
        )
    names = {
        "background_variance": "background",
        "l0": "active at once",
        "fvu": "unexplained variance",
    }
    shown = table.reset_index().drop(columns="before").rename(columns=names)
    caption = (
        "Each dictionary is checked by fits to two halves of its images. TopK is used where they "
        "agree on it, and otherwise the two signs of independent components. Background is the "
        "share of the explained variance in components too faint to be features. Spliced is the "
        "change in a checkpoint's accuracy when the reconstruction replaces its activations. "
        "Spread is between the fits, and covers a rival TopK fit where components are used."
    )
    formats = dict.fromkeys(shown.columns[5:], "z.1f") | {
        "background": ".0%",
        "unexplained variance": ".1%",
        "stable": ".0%",
    }
    return Section("Dictionary quality", finding + ".", [Table(shown, caption, formats)])


def _provenance(context: Context) -> Section:
    manifest, layout = context.manifest, context.layout
    table = pd.DataFrame(
        {
            "task": task,
            "classes": ", ".join(layout.names[label] for label in layout.classes[task]),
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
