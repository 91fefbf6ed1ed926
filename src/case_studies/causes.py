"""Which of the account's causes each training method removes."""

from dataclasses import replace

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from case_studies.claims import OURS, Claim
from case_studies.face_to_forgetting.experiments import Account, baseline
from case_studies.face_to_forgetting.findings import account, mean_causes
from case_studies.figures import interval_table
from case_studies.study import CaseStudy
from case_studies.sweep import Results
from cl_interp.features.account import PARTS
from cl_interp.report.figures import stacked_causes
from cl_interp.report.page import Figure, Section, Table
from cl_interp.report.theme import literal
from cl_interp.training import (
    EWC,
    L2,
    ContinualBackprop,
    DarkReplay,
    GMixup,
    L2Init,
    LwF,
    Method,
    Mixup,
    Replay,
    Spectral,
)

AGAINST_FORGETTING = {
    "none": Method(),
    "EWC": EWC(),
    "LwF": LwF(),
    "spectral": Spectral(20),
    "replay": Replay(20),
    "DER++": DarkReplay(20),
}
FOR_PLASTICITY = {
    "L2": L2(),
    "L2 to initial": L2Init(),
    "continual backprop": ContinualBackprop(),
    "mixup": Mixup(),
    "G-Mixup": GMixup(),
}
TESTED = {"task": "misalignment", "class": "competition"}
"""The cause whose removal is tested in each scenario."""


def experiments(scale: str) -> list[Account]:
    """One ViT under each method, named "scenario: method"."""
    methods = {"task": AGAINST_FORGETTING | FOR_PLASTICITY, "class": AGAINST_FORGETTING}
    if scale == "smoke":
        methods = {scenario: {"none": Method(), "replay": Replay(5)} for scenario in methods}
    base = replace(baseline(scale), tasks=3, old=(0,)) if scale == "cpu" else baseline(scale)
    base = replace(base, dictionary={"latents": 8, "fits": 1})  # Accounts need no features.
    return [
        replace(base, name=f"{scenario}: {name}", scenario=scenario, method=method)
        for scenario, named in methods.items()
        for name, method in named.items()
    ]


def claims(results: Results) -> list[Claim]:
    """Does a method against forgetting remove over half of a cause?"""
    return [
        Claim(
            f"{name} halves {cause} ({scenario} scenario)",
            f"{cause} − half of that without a method (points)",
            account(results, f"{scenario}: {name}", cause)
            - account(results, f"{scenario}: none", cause) / 2,
            below=0,
            paper=OURS,
        )
        for scenario, cause in TESTED.items()
        for name in _methods(results, scenario)
        if name != "none" and name not in FOR_PLASTICITY
    ]


def sections(results: Results) -> list[Section]:
    """One figure, and the numbers behind it."""
    rows = {
        x.name: {
            **{f"{c} (%)": results.by_seed(x.name, "accuracy", c) for c in ("learned", "final")},
            **{cause: account(results, x.name, cause) for cause in PARTS},
        }
        for x in results.experiments
    }
    final = pd.Series({name: row["final (%)"].mean() for name, row in rows.items()})
    best = final.groupby(final.index.str.split(":").str[0], sort=False).idxmax()
    return [
        Section(
            "Causes by method",
            f"Final accuracy is best with {' and '.join(f'{x} ({final[x]:.0f}%)' for x in best)}.",
            [
                Figure(
                    _figure(results),
                    "Each bar is the mean account of old tasks at the head's input. A method can "
                    "lose little by learning little: above its name is the accuracy on a task just "
                    "learned.",
                ),
                Table(interval_table(rows, "run"), "Means with 95% intervals; causes in points."),
            ],
        )
    ]


def _methods(results: Results, scenario: str) -> list[str]:
    runs = (x.name.partition(": ") for x in results.experiments)
    return [name for first, _, name in runs if first == scenario]


def _figure(results: Results) -> go.Figure:
    titles = [f"{scenario} scenario" for scenario in TESTED]
    widths = [len(_methods(results, scenario)) for scenario in TESTED]
    figure = make_subplots(1, 2, shared_yaxes=True, column_widths=widths, horizontal_spacing=0.03)
    for column, scenario in enumerate(TESTED, 1):
        names = _methods(results, scenario)
        causes = mean_causes(results, runs := [f"{scenario}: {name}" for name in names])
        bars = stacked_causes(causes, "method")
        figure.add_traces(bars.update_traces(showlegend=column == 1).data, rows=1, cols=column)
        learned = [results.by_seed(run, "accuracy", "learned").mean() for run in runs]
        labels = [
            f"{accuracy:.0f}%<br>{literal(name).replace(' ', '<br>')}"
            for name, accuracy in zip(names, learned, strict=True)
        ]
        ticks = {"tickvals": runs, "ticktext": labels, "tickangle": 0, "tickfont": {"size": 11}}
        figure.update_xaxes(ticks, title=titles[column - 1], col=column)
    figure.for_each_trace(lambda trace: trace.update(legendgroup=trace.name))
    layout = {"template": bars.layout.template, "yaxis_title": bars.layout.yaxis.title.text}
    return figure.update_layout(layout, barmode="relative", height=460)


STUDY = CaseStudy("Which cause does each method remove?", experiments, claims, sections)
