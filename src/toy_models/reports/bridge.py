"""The report of `bridge`."""

from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

import cl_interp
from cl_interp.features.fates import FATES
from cl_interp.report import theme
from cl_interp.report.page import Block, Figure, Section, Table
from toy_models import bridge
from toy_models.bridge.scoring import RECOVERED, Score
from toy_models.reports.report import ToyReport

METHOD = (
    "In a real network nobody knows the true features, so nobody can check a tool that claims to "
    "find them. In these toys they are known: each input is a list of feature values, about four "
    "of them above zero, and there are more features than dimensions. The pipeline runs with its "
    "default settings, and fits its dictionary to the activations of two checkpoints. It is not "
    "told how many features there are.",
    "True and found features are paired one to one. A true feature is recovered if its directions "
    f"at both checkpoints have a cosine of {RECOVERED} or more with its partner's and, if it "
    "fires in the first task, their values on test inputs correlate as well as that.",
    "A feature's fate says what became of it: it was kept; it faded; it was overlapped by features "
    "that moved in; it was misaligned, turning away from the readout of its class; it was deleted; "
    "or it is new. The account shares the lost accuracy among newer classes (competition), what "
    "the network still holds but does not read (misalignment), and what no linear reader gets back "
    "(degradation).",
)
ABOUT = {
    "planted": "Both checkpoints were built so that each feature has one clear fate. The true "
    "fates are those planted, and owe nothing to the pipeline's thresholds.",
    "trained": "Gradient descent trained two linear layers and a head on one domain and then "
    "another, in which some features stand for other classes. Nothing was planted, so the true "
    "fates come from the pipeline's own rule applied to the true directions, and some features "
    "lie close to a threshold.",
    "entangled": "The trained toy again, under cross-entropy in place of squared loss. That pulls "
    "the features of one class together, which makes them harder to tell apart.",
}


def report(seed: int, out: Path) -> ToyReport:
    """Run the pipeline on each toy, in a folder of its name, and compare with the truth."""
    toys = {
        "planted": bridge.planted(seed),
        "trained": bridge.trained(seed),
        "entangled": bridge.trained(seed, "cross-entropy"),
    }
    scores = {
        name: bridge.score(toy, cl_interp.run(toy.study, out / name)) for name, toy in toys.items()
    }
    headline = " ".join(
        f"In the {name} toy the pipeline recovered {score.recovered:.1%} of the "
        f"{len(score.features)} features, and gave {score.right_fate:.1%} the right fate."
        for name, score in scores.items()
    )
    sections = [Section("The result", headline, METHOD), *map(_section, scores, scores.values())]
    summary = {
        name: {
            "recovered": score.recovered,
            "right_fate": score.right_fate,
            "found": score.found,
            "causes": score.causes.to_dict(),
            "features": score.features.to_dict("records"),
        }
        for name, score in scores.items()
    }
    return ToyReport("Does the pipeline find the truth?", sections, {"toys": summary})


def _section(name: str, score: Score) -> Section:
    gaps, features = 100 * (score.causes.found - score.causes.true).abs(), score.features
    finding = (
        f"The pipeline reported {score.found} features for the {len(features)} true ones, whose "
        f"median cosine with their partners is {features.cosine.median():.3f}. Of the "
        f"{100 * score.causes.true.sum():.1f} points of accuracy lost, the cause furthest from its "
        f"true share is {gaps.idxmax()}, by {gaps.max():.1f}."
    )
    blocks: list[Block | str] = [
        f"{ABOUT[name]} The pipeline's own report is {name}/report.html.",
        Figure(_fates(features), "Counts of features: those on the diagonal are right.", half=True),
        Figure(
            _causes(score.causes),
            "The account from the true features (solid) and from the pipeline (hatched).",
            half=True,
        ),
        _agreement(features, "ratio", "strength, after over before"),
        _agreement(features, "drift", "drift angle (degrees)"),
        Section(
            "Every feature",
            "",
            [Table(features.rename_axis("feature").reset_index().sort_values("cosine"))],
            folded=True,
        ),
    ]
    return Section(f"The {name} toy", finding, blocks)


def _fates(features: pd.DataFrame) -> go.Figure:
    counts = pd.crosstab(features.true_fate, features.found_fate)
    counts = counts.reindex(index=FATES, columns=[*FATES, "missed"], fill_value=0)
    cells = go.Heatmap(
        x=counts.columns,
        y=counts.index,
        z=counts.to_numpy(),
        colorscale=["white", theme.BLUE],
        showscale=False,
        texttemplate="%{z}",
    )
    return theme.themed(cells, x="Found fate", y="True fate", yaxis_autorange="reversed")


def _causes(causes: pd.DataFrame) -> go.Figure:
    colours = [theme.CAUSE_COLOURS[cause] for cause in causes.index]
    bars = [
        go.Bar(
            x=causes.index,
            y=100 * causes[name],
            name=name,
            marker={"color": colours, "pattern": {"shape": shape}},
        )
        for name, shape in {"true": "", "found": "/"}.items()
    ]
    return theme.themed(*bars, x="Cause", y="Accuracy lost (points)", showlegend=False)


def _agreement(features: pd.DataFrame, measure: str, label: str) -> Figure:
    old = features[features.true_fate != "new"].dropna(subset=[f"true_{measure}"])
    points = [
        go.Scatter(
            x=rows[f"true_{measure}"],
            y=rows[f"found_{measure}"],
            mode="markers",
            marker={"color": theme.FATE_COLOURS[fate], "opacity": 0.7},
            name=fate,
        )
        for fate, rows in old.groupby("true_fate")
    ]
    low, high = old[f"true_{measure}"].agg(["min", "max"])
    figure = theme.themed(*points, x=f"True {label}", y=f"Found {label}")
    figure.add_shape(type="line", x0=low, y0=low, x1=high, y1=high, line_width=1, layer="below")
    caption = "The first task's recovered features, by true fate: those on the line are exact."
    return Figure(figure, caption, half=True)
