"""Which of the account's causes each training method removes."""

from dataclasses import replace

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from case_studies.accounts import PlantedAccount, account, baseline, mean_causes
from case_studies.claims import CONTROL, OURS, Claim, Measure, controls
from case_studies.figures import interval_table
from case_studies.planted import Gaussians
from case_studies.study import CaseStudy
from case_studies.sweep import Experiment, Results
from cl_interp.features.account import PARTS
from cl_interp.report.figures import stacked_causes
from cl_interp.report.page import Figure, Section, Table
from cl_interp.report.theme import literal
from cl_interp.training import (
    EWC,
    L2,
    ContinualBackprop,
    DarkReplay,
    FeatureDistillation,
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
    "feature distillation": FeatureDistillation(),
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
PLANTED = {
    "intact": Gaussians(),
    "turned": Gaussians(turned=True),
    "turned again": Gaussians(turned=True, draw=1),
    "biased head": Gaussians(biased=True),
    "biased head again": Gaussians(biased=True, draw=1),
}

TESTED = {"task": "misalignment", "class": "competition"}
"""The cause whose removal is tested in each scenario."""
_PLANTED = {"misalignment": "turned", "competition": "biased head"}


def experiments(scale: str) -> list[Experiment]:
    """One ViT under each method, named "scenario: method"; then the controls."""
    methods = {"task": AGAINST_FORGETTING, "class": AGAINST_FORGETTING}
    if scale == "paper":
        methods["task"] = AGAINST_FORGETTING | FOR_PLASTICITY
    if scale == "smoke":
        methods = {scenario: {"none": Method(), "replay": Replay(5)} for scenario in methods}
    base = baseline(scale)
    trained = [
        replace(base, name=f"{scenario}: {name}", scenario=scenario, method=method)
        for scenario, named in methods.items()
        for name, method in named.items()
    ]
    planted = (
        PlantedAccount(name=CONTROL + x, data=base.data, world=w) for x, w in PLANTED.items()
    )
    return [*trained, *planted]


def claims(results: Results) -> list[Claim]:
    """Does a method against forgetting remove over half of a cause?"""

    def excess(cause: str) -> Measure:
        fault = _PLANTED[cause]
        return Measure(
            f"{cause} − half of that without a method (points)",
            lambda ours, none: account(results, ours, cause) - account(results, none, cause) / 2,
            controls("intact", fault),
            controls(f"{fault} again", fault),
        )

    return [
        excess(cause).claim(
            f"{name} halves {cause} ({scenario} scenario)",
            f"{scenario}: {name}",
            f"{scenario}: none",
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
        if not x.name.startswith(CONTROL)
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
