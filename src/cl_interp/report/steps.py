"""The report's section on the checkpoints within tasks."""

import pandas as pd
import plotly.graph_objects as go

from cl_interp.report import figures, names
from cl_interp.report.page import Block, Figure, Section
from cl_interp.report.task_section import pair_of, shown_features
from cl_interp.report.theme import literal, themed
from cl_interp.report.units import amount
from cl_interp.result_files.saved import SavedResult

_FEATURES, _OPEN = 6, 2


def steps_section(result: SavedResult) -> list[Section]:
    """The section, if there are such checkpoints."""
    if (table := result.main_tables.steps).empty:
        return []
    tasks = [_of_task(result, own, n >= _OPEN) for n, (_, own) in enumerate(table.groupby("task"))]
    return [Section("Step by step", "", tasks)]


def _of_task(result: SavedResult, steps: pd.DataFrame, folded: bool) -> Section:
    manifest, units, pair = result.run.manifest, result.run.units, pair_of(steps.iloc[0].to_dict())
    steps = steps.set_index(steps.checkpoint.map(lambda s: names.step_name(manifest, s)))
    worst, last = steps.loc[steps.lost.idxmax()], steps.iloc[-1]
    finding = "It is never lower than when it was learned, beyond the noise."
    if worst.lost_low > 0:
        finding = f"It has lost most at {worst.name}: {amount(worst.lost, units)} {units.unit}."
        if worst.lost_low > last.lost_high:
            finding += f" By the {last.name} that is down to {amount(last.lost, units)}."
    caption = (
        f"The account at {pair.site}, from checkpoint {pair.before} to each later one, on the test "
        f"{units.example}s. The checkpoints are evenly spaced here, whatever their steps."
    )
    blocks: list[Block | str] = [
        Figure(
            figures.stacked_causes(steps, "checkpoint", units=units),
            caption,
            name=f"task-{pair.task}-steps",
        )
    ]
    blamed = shown_features(result.main_tables.of_pair(pair)).feature.head(_FEATURES)
    if len(blamed):
        caption = (
            "The strength of its most blamed features. Each feature's own view has this chart."
        )
        figure = _strengths(result, pair.site, blamed, [pair.before, *steps.checkpoint])
        blocks.append(Figure(figure, caption, name=f"task-{pair.task}-steps-features"))
    return Section(names.subject(manifest, pair.task), finding, blocks, folded)


def _strengths(
    result: SavedResult, site: str, features: pd.Series, checkpoints: list[int]
) -> go.Figure:
    catalogue = result.catalogue
    strength = catalogue.steps.set_index(["site", "feature", "checkpoint"]).strength.sort_index()
    called = catalogue.features.set_index(["site", "feature"]).name
    lines = [
        go.Scatter(
            x=[names.step_name(result.run.manifest, s) for s in checkpoints],
            y=(100 * strength[site, feature][checkpoints]).round(1).tolist(),
            name=literal(f"#{feature} {called[site, feature]:.40}"),
            mode="lines+markers",
        )
        for feature in features
    ]
    return themed(*lines, x="checkpoint", y="strength (% of its greatest)", height=400)
