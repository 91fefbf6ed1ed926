"""The paper's claims and our figures. Accounts are at the head's input unless a layer is named."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from case_studies.claims import OURS, Claim
from case_studies.figures import curves, interval_table
from case_studies.sweep import Results
from cl_interp.features.account import CAUSES
from cl_interp.report.figures import stacked_causes
from cl_interp.report.page import Figure, Section, Table
from cl_interp.report.theme import FATE_COLOURS, themed

LAYERS = "ViT by layer"
VARIED = ("weight decay 5", "rate ÷ 10", "rate × 3", "4× longer", "pretrained")
_POINTS = ["lost", "misalignment", *CAUSES]
_BY_DEPTH = ["lost", "misalignment", "degradation"]
SECOND_HAND = "known to us only second-hand"


def account(results: Results, experiment: str, expression: str) -> pd.Series:
    """An expression of the causes, as a mean over old tasks, for each seed."""
    return results.by_seed(experiment, "accounts", expression, "site == 'features'")


def mean_causes(results: Results, experiments: Sequence[str]) -> pd.DataFrame:
    """The mean account of each experiment, as `stacked_causes` takes it."""
    means = {
        x: {c: account(results, x, c).mean(skipna=False) for c in _POINTS} for x in experiments
    }
    return pd.DataFrame(means).T / 100


def claims(results: Results) -> list[Claim]:
    """The paper's mechanisms, then the search for a setting in which fading leads."""
    at, blamed = partial(account, results), partial(results.by_seed, "ViT", "blamed")

    def fading_leads(statement: str, experiment: str, paper: str) -> Claim:
        values = results.by_seed(experiment, "fates", "faded + deleted - misaligned")
        measure = "blame on faded or deleted features − that on misaligned ones (%)"
        return Claim(statement, measure, values, above=0, paper=paper)

    layers, depths = _layers(results), _depths(results)
    ends = layers[layers.site != "features"].groupby("seed").features.agg(["first", "last"])
    slopes = {
        seed: np.polyfit(np.log2(rows.depth), rows.lost, 1)[0] if len(rows) > 1 else np.nan
        for seed, rows in depths.groupby("seed")
    }
    ran = [experiment.name for experiment in results.experiments]
    return [
        Claim(
            "A ViT forgets because its features' encodings change",
            "drift + degradation, as a share of the loss (%)",
            100 * at("ViT", "drift + degradation") / at("ViT", "lost"),
            above=50,
        ),
        Claim(
            "Forgotten features lose capacity",
            "the ten most blamed features' recoverability, after over before",
            blamed("recoverability"),
            below=1,
        ),
        Claim(
            "More is misaligned than degraded",
            "misalignment − degradation (points)",
            at("ViT", "misalignment - degradation"),
            paper=OURS,
            above=0,
        ),
        fading_leads("A ViT's features mostly fade", "ViT", SECOND_HAND),
        fading_leads("A ResNet's features mostly fade", "ResNet", OURS),
        *(fading_leads(f"Fading leads: {x}", x, OURS) for x in VARIED if x in ran),
        Claim(
            "Later blocks' features cost more accuracy",
            "drift + degradation, last block − first block (points)",
            ends["last"] - ends["first"],
            above=0,
            paper=OURS,
        ),
        Claim(
            "Depth makes forgetting worse, in ViTs too",
            "points lost for each doubling of depth",
            pd.Series(slopes, dtype=float),
            above=0,
            paper="shown on its toy model",
        ),
    ]


def sections(results: Results) -> list[Section]:
    """Causes and fates by setting, then by layer and by depth."""
    ran = [experiment.name for experiment in results.experiments]
    names = [x for x in ("ViT", "ResNet", *VARIED) if x in ran]
    causes, layers = mean_causes(results, names), _layers(results)
    by_layer = layers.groupby("site", sort=False)[_POINTS].mean() / 100
    details = {
        name: {
            "accuracy when learned (%)": results.by_seed(name, "accuracy", "learned"),
            "lost (points)": account(results, name, "lost"),
            "degradation (points)": account(results, name, "degradation"),
            "strength ratio": results.by_seed(name, "blamed", "strength"),
            "recoverability ratio": results.by_seed(name, "blamed", "recoverability"),
            "stability": results.by_seed(name, "blamed", "stability"),
        }
        for name in names
    }
    by_depth = _depths(results).melt(["seed", "depth"], _BY_DEPTH)
    depth = curves(by_depth, ("depth", "blocks"), ("value", "accuracy lost (points)"), "variable")
    largest = causes[list(CAUSES)].idxmax(axis=1)
    return [
        Section(
            "Fading, overlap or misalignment?",
            "The largest cause: "
            + "; ".join(f"{c} ({', '.join(x.index)})" for c, x in largest.groupby(largest))
            + ".",
            [
                Figure(stacked_causes(causes, "setting"), "The causes sum to the net loss."),
                Figure(_fates(results, names), "The blame, by what became of the feature."),
                Table(
                    interval_table(details, "setting"),
                    "Means with 95% intervals. The last three columns are medians of the ten "
                    "most blamed features.",
                ),
            ],
        ),
        Section(
            "Layers and depth",
            "At an inner site, the readout holds all that the later layers do.",
            [
                Figure(stacked_causes(by_layer, "site"), "The first task's account by site.", True),
                Figure(
                    depth.update_xaxes(type="log", tickvals=by_depth.depth.unique().tolist()),
                    "ViTs of growing depth. Bands span the seeds.",
                    True,
                ),
            ],
        ),
    ]


def _layers(results: Results) -> pd.DataFrame:
    rows = results.tables["accounts"].query("experiment == @LAYERS")
    return rows.assign(features=rows.drift + rows.degradation)


def _depths(results: Results) -> pd.DataFrame:
    experiments: Any = results.experiments
    depths = {
        x.name: x.network.keywords["depth"]
        for x in experiments
        if x.name == "ViT" or x.name.startswith("depth")
    }
    rows = (
        results.tables["accounts"]
        .assign(depth=lambda x: x.experiment.map(depths))
        .dropna(subset="depth")
    )
    return rows.groupby(["seed", "depth"], as_index=False)[_BY_DEPTH].mean()


def _fates(results: Results, names: Sequence[str]) -> go.Figure:
    shares = results.tables["fates"].groupby("experiment").mean().loc[list(names)]
    bars = [
        go.Bar(x=list(names), y=shares[fate].tolist(), name=fate, marker_color=colour)
        for fate, colour in FATE_COLOURS.items()
    ]
    return themed(*bars, x="setting", y="share of the blame (%)", barmode="stack")
