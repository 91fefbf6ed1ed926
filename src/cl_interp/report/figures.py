"""The figures of accuracy, accounts and features."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from cl_interp.features.account import CAUSES
from cl_interp.report.theme import (
    BLUE,
    CAUSE_COLOURS,
    GREEN,
    GREY,
    INK,
    ORANGE,
    literal,
    series_colours,
    themed,
)

_WHOLE = {"dtick": 1, "showgrid": False, "zeroline": False}


def accuracy_matrix(accuracy: Sequence[Sequence[float | None]]) -> go.Figure:
    """Accuracy on each task after each task."""
    cells = go.Heatmap(
        z=[[None if x is None else 100 * x for x in row] for row in accuracy],
        text=[["" if x is None else f"{100 * x:.0f}" for x in row] for row in accuracy],
        texttemplate="%{text}",
        hovertemplate="task %{x} after task %{y}: %{z:.1f}%<extra></extra>",
        hoverongaps=False,
        colorscale="Blues",
        zmin=0,
        zmax=100,
        xgap=2,
        ygap=2,
        colorbar={"title": "accuracy (%)", "thickness": 12},
    )
    figure = themed(
        cells, x="task tested", y="after learning task", height=max(300, 24 * len(accuracy))
    )
    return figure.update_xaxes(_WHOLE).update_yaxes(_WHOLE, autorange="reversed")


def waterfall(account: Mapping[str, Any]) -> go.Figure:
    """From the accuracy before to the accuracy after, one cause at a time."""
    before, after = 100 * account["accuracy_before"], 100 * account["accuracy_after"]
    falls = pd.Series({cause: 100 * account[cause] for cause in CAUSES})
    low, high = (
        pd.Series({c: 100 * account[f"{c}_{end}"] for c in CAUSES}) for end in ("low", "high")
    )
    levels = before - falls.cumsum()
    ends = go.Bar(x=["before", "after"], y=[before, after], marker_color="#c5ccd3", hoverinfo="x+y")
    steps = go.Bar(
        x=list(CAUSES),
        y=(-falls).tolist(),
        base=(levels + falls).tolist(),
        marker_color=[CAUSE_COLOURS[cause] for cause in CAUSES],
        error_y={
            "array": (falls - low).tolist(),
            "arrayminus": (high - falls).tolist(),
            "thickness": 1,
            "color": INK,
        },
        hoverinfo="skip",
    )
    labels = go.Scatter(
        x=["before", *CAUSES, "after"],
        y=[before, *(levels + falls - low.clip(upper=0)), after],
        text=[
            f"{before:.0f}%",
            *(f"{0 - x:+.1f}".replace("-", "−") if x else "0" for x in falls),
            f"{after:.0f}%",
        ],
        mode="text",
        textposition="top center",
        cliponaxis=False,
        hoverinfo="skip",
    )
    figure = themed(ends, steps, labels, y="accuracy (%)", showlegend=False, barmode="overlay")
    return figure.update_xaxes(categoryorder="array", categoryarray=["before", *CAUSES, "after"])


def stacked_causes(causes: pd.DataFrame, x: str) -> go.Figure:
    """A bar of causes for each row, which the index names, with the net loss as a marker."""
    names = [literal(name) for name in causes.index]
    bars = [
        go.Bar(
            x=names, y=(100 * causes[cause]).tolist(), name=cause, marker_color=CAUSE_COLOURS[cause]
        )
        for cause in CAUSES
    ]
    lost = go.Scatter(
        x=names,
        y=(100 * causes["lost"]).tolist(),
        name="net loss",
        mode="markers",
        marker={
            "color": INK,
            "symbol": "diamond",
            "size": 9,
            "line": {"color": "white", "width": 1},
        },
    )
    figure = themed(*bars, lost, x=x, y="accuracy lost (points)", barmode="relative", height=380)
    return figure.update_xaxes(type="category").update_yaxes(hoverformat=".1f")


def trajectories(features: pd.DataFrame, shown: Sequence[int], column: str, y: str) -> go.Figure:
    """One measure of some features across checkpoints."""
    lines = [
        go.Scatter(
            x=(rows := features[features.feature == feature]).checkpoint.tolist(),
            y=rows[column].round(4).tolist(),
            name=f"#{feature}",
            line_color=colour,
            mode="lines+markers",
        )
        for feature, colour in zip(shown, series_colours(len(shown)), strict=True)
    ]
    figure = themed(
        *lines,
        x="checkpoint",
        y=y,
        height=320,
        showlegend=True,
    )
    return figure.update_xaxes(_WHOLE)


def restoration_curves(table: pd.DataFrame, x: str, goal: float) -> go.Figure:
    """Accuracy against the number of features edited, in order of blame and of both controls.
    The order by each feature's own change is drawn where it makes a difference."""
    styles = {
        "blame": ("most blamed", BLUE),
        "own": ("by own change", GREEN),
        "variance": ("most variance", ORANGE),
        "random": ("random", GREY),
    }
    scores = (100 * table.pivot(index="features", columns="order", values="accuracy")).round(2)
    lines = [
        go.Scatter(
            x=scores.index.astype(str).tolist(),
            y=scores[order].tolist(),
            name=name,
            line_color=colour,
            mode="lines+markers",
        )
        for order, (name, colour) in styles.items()
        if order != "own" or scores.own.ne(scores.blame).any()
    ]
    figure = themed(*lines, x=x, y="accuracy (%)").update_xaxes(type="category")
    return figure.add_hline(100 * goal, line={"dash": "dot", "width": 1, "color": INK})
