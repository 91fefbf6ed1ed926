"""The paper's claims and our figures. All are of the first task, after the last."""

import pandas as pd
import plotly.graph_objects as go

from case_studies.accounts import POINTS
from case_studies.claims import OURS, SECOND_HAND, Claim, Measure, withdrawn
from case_studies.face_to_forgetting.experiments import REAL
from case_studies.face_to_forgetting.plantings import PLANTINGS
from case_studies.figures import interval_table
from case_studies.sweep import Results
from cl_interp.report.figures import stacked_causes
from cl_interp.report.page import Figure, Section, Table
from cl_interp.report.theme import FATE_COLOURS, themed

RUNS = (REAL, *PLANTINGS)


def _of(results: Results, table: str, expression: str, run: str) -> pd.Series:
    return results.by_seed("ViT", table, expression, f"run == '{run}'")


def claims(results: Results) -> list[Claim]:
    """Each control is a known change to the same seed's first checkpoint."""

    def measure(what: str, table: str, expression: str, positive: str, negative: str) -> Measure:
        return Measure(
            what, lambda run: _of(results, table, expression, run), [positive], [negative]
        )

    blame = "the share of the blame (%) on "
    return [
        measure(
            blame + "faded, deleted or misaligned features",
            "fates",
            "faded + deleted + misaligned",
            "fading",
            "noise",
        ).claim("Fading and misalignment dominate", REAL, above=50, paper=SECOND_HAND),
        measure(
            blame + "faded or deleted features − that on misaligned ones",
            "fates",
            "faded + deleted - misaligned",
            "fading",
            "turning",
        ).claim("More is lost to fading than to misalignment", REAL, above=0, paper=OURS),
        measure(
            "the ten leading features' strength, after over before",
            "leading",
            "strength",
            "fading",
            "noise",
        ).claim("The old task's features fade", REAL, below=0.8, paper=SECOND_HAND),
        measure(
            "their capacity at fixed lengths, after over before",
            "leading",
            "room",
            "turning",
            "crowding",
        ).claim("Their overlap hardly grows", REAL, above=0.8, paper=SECOND_HAND),
        measure(
            "misalignment − degradation (points)",
            "accounts",
            "misalignment - degradation",
            "turning",
            "scrambling",
        ).claim("More accuracy is hidden than gone", REAL, above=0, paper=OURS),
        measure(
            "total capacity a quarter of the way up, after over before",
            "layers",
            "capacity_gain",
            "planted",
            "rigid turn",
        ).claim("Early layers gain capacity", REAL, above=1, paper=SECOND_HAND),
        measure(
            "the rise in their R² from the middle block",
            "layers",
            "reappearance",
            "planted",
            "rigid turn",
        ).claim("Late features reappear in middle layers", REAL, above=0, paper=SECOND_HAND),
        withdrawn(
            "A ViT forgets because its features' encodings change",
            "With old heads frozen, nothing else can change.",
        ),
        withdrawn(
            "Depth makes forgetting worse",
            "The paper shows it on its toy model, as `toy_models depth` does.",
            "on a toy model",
        ),
    ]


def sections(results: Results) -> list[Section]:
    """Fates beside the controls', and the account by block."""
    learned, final = (results.by_seed("ViT", "accuracy", x).mean() for x in ("learned", "final"))
    columns = {
        "lost (points)": ("accounts", "lost"),
        "degradation (points)": ("accounts", "degradation"),
        "strength ratio": ("leading", "strength"),
        "capacity ratio": ("leading", "room"),
        "features": ("leading", "features"),
        "stable": ("leading", "stable"),
    }
    details = {run: {title: _of(results, *x, run) for title, x in columns.items()} for run in RUNS}
    by_block = (
        results.tables["depth"]
        .groupby("site", sort=False)[POINTS]
        .agg(lambda x: x.mean(skipna=False))
    )
    return [
        Section(
            "Fading, overlap or misalignment?",
            f"The ViT learns a task to {learned:.0f}%, and ends at {final:.0f}% over all of them.",
            [
                Figure(
                    _fates(results),
                    "The blame by fate: in the real run, and after each planted change.",
                ),
                Table(
                    interval_table(details, "run"),
                    "Means with 95% intervals. The ratios are medians of the ten leading features.",
                ),
            ],
        ),
        Section(
            "In which block?",
            "At a block, the readout holds all that the later layers do.",
            [
                Figure(
                    stacked_causes(by_block / 100, "site"),
                    "Forgetting enters where green gives way to the other colours.",
                )
            ],
        ),
    ]


def _fates(results: Results) -> go.Figure:
    shares = results.tables["fates"].groupby("run")[list(FATE_COLOURS)].mean().loc[list(RUNS)]
    names = [REAL, *(f"planted {x}" for x in PLANTINGS)]
    bars = [
        go.Bar(x=names, y=shares[fate].tolist(), name=fate, marker_color=colour)
        for fate, colour in FATE_COLOURS.items()
    ]
    return themed(*bars, x="run", y="share of the blame (%)", barmode="stack")
