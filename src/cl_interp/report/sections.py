"""The report's own sections, from the finding to how the run was made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from cl_interp.accounts.pair import PairId
from cl_interp.data.examples import TOKEN
from cl_interp.features.stability import STABLE
from cl_interp.report import sentences
from cl_interp.report.accuracy import accuracy_section
from cl_interp.report.depth import depth_section
from cl_interp.report.opening import opening
from cl_interp.report.overview import main_accounts
from cl_interp.report.page import Block, Section, Table
from cl_interp.report.steps import steps_section
from cl_interp.report.task_section import task_section
from cl_interp.report.timeline import timeline
from cl_interp.report.units import POINTS, factor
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
    units = result.run.units
    initial = _initial(result.summary[INITIAL], units) if INITIAL in result.summary else []
    return Sections(
        finding=opening(result, main_accounts(result)),
        accuracy=[accuracy_section(result), *initial],
        depth=depth_section(result),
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
