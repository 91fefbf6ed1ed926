"""The report of `superposition`."""

from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
import torch

from cl_interp.report import theme
from cl_interp.report.page import Figure, Section
from toy_models import superposition
from toy_models.reports.animation import Arrows, Panel, animation
from toy_models.reports.report import ToyReport
from toy_models.superposition import TASKS, WIDTH
from toy_models.tasks import seeded

STORED = 0.5
"""The score from which a feature counts as stored."""
MISFIRING = -0.1
"""The score below which an output is clearly worse than silence."""
MODEL = (
    f"The model, from Elhage et al. (2022), squeezes its input features into {WIDTH} dimensions "
    "and rebuilds them as ReLU(ΦΦᵀf + b), where each row of Φ is a feature's direction. When "
    "features rarely fire, it stores more of them than it has dimensions and lets the ReLU and the "
    "bias cut off the interference. That is superposition.",
    f"Here it learns {TASKS} tasks in turn, each with features of its own. An old feature never "
    "fires again, but its output still counts and should be 0, as an old class's should in "
    "class-incremental learning. Were that output left out of the loss, the feature would get no "
    "gradient and nothing would be forgotten.",
    "A feature's score is the share of its mean square that the model rebuilds: 1 is perfect, and "
    f"0 is silence. A feature is stored while it scores {STORED} or more. All figures are for the "
    "features that the first task stored. Each cell of a map follows "
    f"{superposition.FOLLOWED} features, over as many seeds as that takes.",
)


def report(seed: int, out: Path) -> ToyReport:
    """Train the sweep and explain what is forgotten."""
    features = outcomes(superposition.sweep(seed))
    measures = ["forgotten", "misfiring", "strength_kept", "capacity_kept"]
    cells = features.groupby(["after", "ratio", "density"])[measures].mean()
    following = features[features.after == 1]
    by_ratio = following.groupby("ratio").forgotten.mean()
    headline = (
        f"After one more task, the model had forgotten {by_ratio.iloc[0]:.0%} of its features when "
        f"a task had {by_ratio.index[0]:g} features for each dimension, {by_ratio[1.0]:.0%} when "
        f"it had 1, and {by_ratio.iloc[-1]:.0%} when it had {by_ratio.index[-1]:g}."
    )
    sections = [
        Section("The result", headline, [*MODEL, _in_two_dimensions(seed)]),
        _how_much(following, cells),
        _how(following, cells),
        _which(following),
    ]
    summary = {"cells": cells.reset_index().to_dict("records")}
    return ToyReport("What does superposition forget?", sections, summary)


def outcomes(features: pd.DataFrame) -> pd.DataFrame:
    """The features that were stored, with what became of each."""
    stored = features[features.score_before >= STORED]
    return stored.assign(
        forgotten=stored.score_after < STORED,
        misfiring=stored.score_after < MISFIRING,
        strength_kept=stored.strength_after / stored.strength_before,
        capacity_kept=stored.capacity_after / stored.capacity_before,
    )


def _how_much(following: pd.DataFrame, cells: pd.DataFrame) -> Section:
    by_ratio, by_density = (
        cells.forgotten[1].groupby(level).mean() for level in ("ratio", "density")
    )
    crowded = following[following.ratio == following.ratio.max()]
    stored = crowded.groupby(["density", "seed"]).size().groupby("density").mean()
    return Section(
        "How much is forgotten",
        f"Across the ratios of features to dimensions, the share forgotten runs from "
        f"{by_ratio.min():.0%} to {by_ratio.max():.0%}; across sparsities, from "
        f"{by_density.min():.0%} to {by_density.max():.0%}. Sparsity sets how much there is to "
        f"lose: the most crowded model stored {stored.iloc[0]:.0f} features in its {WIDTH} "
        f"dimensions when they fired {stored.index[0]:.0%} of the time, and "
        f"{stored.iloc[-1]:.0f} when they fired {stored.index[-1]:.0%} of the time.",
        [
            _map(cells.forgotten[1], "The share of features forgotten after one more task."),
            _map(cells.forgotten[TASKS - 1], f"The same, after all {TASKS} tasks."),
        ],
    )


def _how(following: pd.DataFrame, cells: pd.DataFrame) -> Section:
    lost = following[following.forgotten]
    misfiring = lost.groupby("density").misfiring.mean()
    return Section(
        "How it is forgotten",
        f"A forgotten feature kept {lost.strength_kept.median():.0%} of its strength and "
        f"{lost.capacity_kept.median():.0%} of its capacity, and turned by "
        f"{lost.drift_angle.median():.0f}° (medians). Of the sparsest forgotten features "
        f"{misfiring.iloc[0]:.0%} misfire, and of the densest {misfiring.iloc[-1]:.0%}. Putting "
        f"the old biases back revives {(lost.score_old_bias >= STORED).mean():.0%}.",
        [
            "Strength is the length of a feature's direction, and capacity the share of a "
            "dimension that it has to itself. The model can keep an old output quiet by shrinking "
            "the feature or lowering its bias, which silences it for good. It can also point the "
            "feature away from the new ones, if some of them are nearly always firing. Then "
            "nothing holds the output down when the old inputs return, and it misfires.",
            _map(1 - cells.strength_kept[1], "The share of strength lost after one more task."),
            _map(
                cells.misfiring[1],
                f"The share of features that misfire: a score under {MISFIRING}.",
            ),
        ],
    )


def _which(following: pd.DataFrame) -> Section:
    important = following.importance > superposition.LEAST_IMPORTANCE**0.5
    # Compared within each cell, since crowded models store only their important features.
    shares = following.groupby(["ratio", "density", important]).forgotten.mean().unstack()
    low, high = shares.dropna().mean()
    link = following.capacity_after.corr(following.score_after.clip(lower=0))
    ratios = following.groupby("ratio")
    points = [
        go.Scatter(
            x=rows.capacity_after,
            y=rows.score_after.clip(lower=0),
            mode="markers",
            marker={"color": colour, "opacity": 0.6},
            name=f"{ratio:g} a dimension",
        )
        for (ratio, rows), colour in zip(ratios, theme.series_colours(len(ratios)), strict=True)
    ]
    figure = theme.themed(
        *points,
        x="Capacity left (dimensions)",
        y="Score (negative ones drawn at 0)",
    )
    return Section(
        "Which features are forgotten",
        f"Of the half of the features that weigh most in the loss, {high:.0%} were forgotten, and "
        f"of the rest {low:.0%}. The capacity that a feature has left correlates {link:.2f} "
        "with its score.",
        [
            Figure(figure, "Each point is a feature, coloured by how many the first task had."),
            "The model is trained by Adam, which moves a weight about as far for a small gradient "
            "as for a large one. That can mute the effect of importance.",
        ],
    )


def _in_two_dimensions(seed: int) -> Figure:
    densities, count = (0.05, 0.5), 5
    first, second = superposition.learn_in_turn(
        count, 2, torch.tensor(densities), seeded(seed), tasks=2, every=20
    )
    phi = torch.stack([model.directions for model in first + second], 1)
    panels = [
        Panel(
            f"features fire {density:.0%} of the time",
            [
                Arrows("first task's features", theme.BLUE, tips[:, :count], marked=len(first) - 1),
                Arrows("second task's features", theme.ORANGE, tips[:, count:]),
            ],
            [""] * len(tips),
        )
        for density, tips in zip(densities, phi, strict=True)
    ]
    moments = ["Learning the first task"] * len(first) + ["Learning the second task"] * len(second)
    return Figure(
        animation(panels, moments, columns=2),
        f"Press Play: {count} features a task in two dimensions. Rings mark where the first task "
        "left its features.",
    )


def _map(shares: pd.Series, caption: str) -> Figure:
    table = shares.unstack("ratio")
    cells = go.Heatmap(
        x=[f"{ratio:g}" for ratio in table.columns],
        y=[f"{density:.0%}" for density in table.index],
        z=table.to_numpy(),
        zmin=0,
        zmax=1,
        colorscale=["white", theme.VERMILION],
        showscale=False,
        texttemplate="%{z:.0%}",
    )
    figure = theme.themed(cells, x="A task's features for each dimension", y="Chance of firing")
    figure.update_layout(height=260, xaxis_type="category", yaxis_type="category")
    return Figure(figure, caption, half=True)
