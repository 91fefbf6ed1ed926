"""The report's own sections, from the finding to how the run was made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from cl_interp.accounts.pair import PairId
from cl_interp.data.examples import TOKEN
from cl_interp.features.account import CAUSES
from cl_interp.features.stability import STABLE
from cl_interp.report import figures, sentences
from cl_interp.report.accuracy import accuracy_section
from cl_interp.report.opening import opening
from cl_interp.report.overview import main_accounts
from cl_interp.report.page import Block, Figure, Section, Table
from cl_interp.report.steps import steps_section
from cl_interp.report.task_section import task_section
from cl_interp.report.timeline import timeline
from cl_interp.report.units import POINTS, amount, factor, within
from cl_interp.result_files.description import Units
from cl_interp.result_files.saved import INITIAL, REPORT, SavedResult
from cl_interp.result_files.summary import flat_account
from cl_interp.result_files.tables import PAIR_COLUMNS
from cl_interp.study.settings import CUSTOM

_CLASSIFIERS = {
    "head": (
        "Accuracies are those of each checkpoint's own head. A method that predicts in another "
        "way, as iCaRL does, logs other figures: give its rule as `classifier`."
    ),
    "nearest_mean": "Accuracies are those of the nearest class mean, not of the saved heads.",
    CUSTOM: "Accuracies are those of the study's `classifier`, not of the saved heads.",
}
_SAMPLED = (
    "Losses are over all the test text. The table counts the tokens whose activations were "
    "studied. Each window's first is not among them: it is an attention sink, far larger than the "
    "rest."
)


@dataclass(frozen=True)
class Sections:
    """The report's sections, by the view that shows them."""

    finding: Section
    accuracy: list[Section]
    depth: list[Section]
    steps: list[Section]
    tasks: dict[PairId, Section]
    timeline: list[Section]
    analyses: list[Section]
    about: list[Section]

    def in_order(self) -> list[Section]:
        """All of them, with the tasks' as one."""
        tasks = [Section("Task by task", "", list(self.tasks.values()))] if self.tasks else []
        first = [self.finding, *self.accuracy, *self.depth, *self.steps, *tasks]
        return [*first, *self.timeline, *self.analyses, *self.about]


def report_sections(result: SavedResult, analyses: Sequence[Section]) -> Sections:
    """The whole report, with the analyses' sections in their place."""
    accounts, units = result.main_tables.accounts, result.run.units
    initial = _initial(result.summary[INITIAL], units) if INITIAL in result.summary else []
    return Sections(
        finding=opening(result, main_accounts(result)),
        accuracy=[accuracy_section(result), *initial],
        depth=[_depth(accounts, units)] if accounts.site.nunique() > 1 else [],
        steps=steps_section(result),
        tasks={pair: task_section(result, pair) for pair, _ in result.run.latents},
        timeline=timeline(result),
        analyses=[*analyses, *_left_out(result)],
        about=[_provenance(result), *([_quality(result)] if result.run.manifest.pairs else [])],
    )


def _left_out(result: SavedResult) -> list[Section]:
    said = [
        f'The analysis "{name}" needs {need}, so it does not apply to {result.run.units.example}s.'
        for name, need in result.run.manifest.inapplicable.items()
    ]
    return [Section("Not applicable", " ".join(said))] if said else []


def _initial(initial: dict[str, Any], units: Units) -> list[Section]:
    course = sentences.listed([f"{x:.0%}" for x in initial["accuracy"]])
    blocks = [
        f"Its accuracy, before the first task and after each, is {course}. One head reads every "
        f"checkpoint. {INITIAL}/{REPORT}, beside this report, has the features."
    ]
    subject = "What the initial model knew"
    return [
        Section("The initial model", sentences.headline(flat_account(x), subject, units), blocks)
        for x in initial["accounts"][-1:]
    ]


def _depth(accounts: pd.DataFrame, units: Units) -> Section:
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
        finding = f"Nothing is lost{within(units)}, so there is nothing to locate."
    else:
        how = (
            "Most forgetting enters"
            if 2 * most > total
            else "Forgetting is spread, and enters most"
        )
        finding = (
            f"{how} at {steps.idxmax()}: {amount(most, units)} of the {amount(total, units)} "
            f"{units.unit} lost{within(units)}, averaged over tasks."
        )
    caption = (
        "The account at each site, from shallow to deep, averaged over tasks. Green is what the "
        "later layers are still to do: forgetting enters where green gives way to the other "
        "colours."
    )
    return Section(
        "Depth",
        finding,
        [Figure(figures.stacked_causes(profile, "site", units=units), caption, name="depth")],
    )


def _quality(result: SavedResult) -> Section:
    tables, unit, scale = result.main_tables, result.run.units.unit, factor(result.run.units)
    noun = result.run.units.example
    table = tables.dictionaries.set_index(PAIR_COLUMNS)[["features", "stable", "l0", "fvu"]]
    finding = "No site has features."
    if table.features.any() and table.fvu.notna().any():
        low, high = (f"{x:.0%}" for x in table.fvu.agg(["min", "max"]))
        finding = (
            f"The features leave {low if low == high else f'{low} to {high}'} of a task's variance "
            "unexplained. The accounts do not depend on that."
        )
    if len(accounts := tables.accounts.set_index(PAIR_COLUMNS)):
        lost = accounts.task_accuracy_before - accounts.task_accuracy_after
        table[f"lost within the task ({unit})"] = scale * lost
        table[f"covered ({unit})"] = scale * accounts.covered
        for end in ("before", "after"):
            change = accounts[f"spliced_{end}"] - accounts[f"accuracy_{end}"]
            table[f"spliced {end} ({unit})"] = scale * change
    names = {"l0": "active at once", "fvu": "unexplained variance"}
    shown = table.reset_index().drop(columns="before").rename(columns=names)
    caption = (
        f"Each site has one dictionary, here measured on each old task's test {noun}s. A stable "
        f"feature recurs, at a correlation over {STABLE}, in dictionaries of two disjoint halves "
        f"of the training {noun}s. Covered is what the earlier checkpoint loses when its features "
        f"alone change. Spliced is the change in a checkpoint's {result.run.units.name} when the "
        "reconstruction replaces its activations."
    )
    formats = dict.fromkeys(shown.columns[5:], "z.1f" if unit == POINTS.unit else "z.3f")
    formats |= {"unexplained variance": ".0%", "stable": ".0f"}
    return Section(
        "Dictionary quality", finding, [Table(shown, caption, formats, name="dictionaries")]
    )


def _provenance(result: SavedResult) -> Section:
    manifest = result.run.manifest
    table = pd.DataFrame(
        {
            "task": task,
            "classes": ", ".join(manifest.layout.class_names(task)),
            f"training {manifest.kind}s": info.training_images,
            f"test {manifest.kind}s": info.test_images,
            "checkpoint": manifest.checkpoints[task].name,
            "head": ", ".join(manifest.checkpoints[task].head_paths),
            "loading": " ".join(manifest.checkpoints[task].notes),
        }
        for task, info in enumerate(result.run.tasks)
    )
    blocks: list[Block | str] = [
        f"Preprocessing: {manifest.preprocessing}",
        _SAMPLED if manifest.kind == TOKEN else _CLASSIFIERS[manifest.classifier],
        Table(table.loc[:, (table != "").any()], name="checkpoints"),
    ]
    return Section("How this was made", "", blocks)
