"""The figures of accuracy, accounts and features."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from cl_interp.features.account import CAUSES, PARTS
from cl_interp.report.theme import (
    BLUE,
    CAUSE_COLOURS,
    GREEN,
    GREY,
    INK,
    ORANGE,
    SKY,
    VERMILION,
    literal,
    themed,
)
from cl_interp.report.units import POINTS, factor, level, level_unit, within
from cl_interp.result_files.description import Units

_WHOLE = {"dtick": 1, "showgrid": False, "zeroline": False}


def accuracy_matrix(accuracy: Sequence[Sequence[float | None]]) -> go.Figure:
    """Accuracy on each task after each task."""
    return _percentages(accuracy, "task tested", "after learning task", "accuracy (%)")


def task_confusion(shares: Sequence[Sequence[float]], noun: str) -> go.Figure:
    """Each task's images, by the task that they are given to."""
    return _percentages(shares, "given to task", f"{noun}s of task", "share (%)")


def _percentages(rows: Sequence[Sequence[float | None]], x: str, y: str, z: str) -> go.Figure:
    cells = go.Heatmap(
        z=[[None if share is None else 100 * share for share in row] for row in rows],
        text=[["" if share is None else f"{100 * share:.0f}" for share in row] for row in rows],
        texttemplate="%{text}",
        hovertemplate=f"{y} %{{y}}, {x} %{{x}}: %{{z:.1f}}%<extra></extra>",
        hoverongaps=False,
        colorscale="Blues",
        zmin=0,
        zmax=100,
        xgap=2,
        ygap=2,
        colorbar={"title": z, "thickness": 12},
    )
    figure = themed(cells, x=x, y=y, height=max(300, 24 * len(rows)))
    return figure.update_xaxes(_WHOLE).update_yaxes(_WHOLE, autorange="reversed")


def waterfall(account: Mapping[str, Any], units: Units) -> go.Figure:
    """From the score before to the score after, one cause at a time."""
    scale, digits = factor(units), 1 if units.unit == POINTS.unit else 3
    before, after = scale * account["accuracy_before"], scale * account["accuracy_after"]
    causes = (PARTS if pd.isna(account["drift"]) else CAUSES)[0 if within(units) else 1 :]
    falls = pd.Series({cause: scale * account[cause] for cause in causes})
    low, high = (
        pd.Series({c: scale * account[f"{c}_{end}"] for c in causes}) for end in ("low", "high")
    )
    levels = before - falls.cumsum()
    ends = go.Bar(x=["before", "after"], y=[before, after], marker_color="#c5ccd3", hoverinfo="x+y")
    if max(before, after) < 0:  # Bars that hang from zero would dwarf the causes.
        ends = go.Scatter(
            x=ends.x, y=ends.y, mode="markers", marker={"color": INK, "size": 9}, hoverinfo="x+y"
        )
    steps = go.Bar(
        x=list(causes),
        y=(-falls).tolist(),
        base=(levels + falls).tolist(),
        marker_color=[CAUSE_COLOURS[cause] for cause in causes],
        error_y={
            "array": (falls - low).tolist(),
            "arrayminus": (high - falls).tolist(),
            "thickness": 1,
            "color": INK,
        },
        hoverinfo="skip",
    )
    labels = go.Scatter(
        x=["before", *causes, "after"],
        y=[before, *(levels + falls - low.clip(upper=0)), after],
        text=[
            level(account["accuracy_before"], units),
            *(f"{0 - x:+.{digits}f}".replace("-", "−") if x else "0" for x in falls),
            level(account["accuracy_after"], units),
        ],
        mode="text",
        textposition="top center",
        cliponaxis=False,
        hoverinfo="skip",
    )
    title = f"{literal(units.name)} ({literal(level_unit(units))})"
    figure = themed(ends, steps, labels, y=title, showlegend=False, barmode="overlay")
    return figure.update_xaxes(categoryorder="array", categoryarray=["before", *causes, "after"])


def stacked_causes(
    causes: pd.DataFrame, x: str, columns: Sequence[str] | None = None, *, units: Units = POINTS
) -> go.Figure:
    """A bar of causes for each row, which the index names, with the net loss as a marker.

    By default the `columns` drawn are the five causes, and `misalignment` where it is not split.
    """
    if columns is None:
        columns = CAUSES[0 if within(units) else 1 :]
        if (unsplit := causes.drift.isna()).any():
            causes = causes.assign(misalignment=causes.misalignment.where(unsplit))
            columns = [name for name in CAUSE_COLOURS if causes[name].notna().any()]
    names, spare = [literal(name) for name in causes.index], cycle((SKY, VERMILION, GREY))
    bars = [
        go.Bar(
            x=names,
            y=(factor(units) * causes[cause]).tolist(),
            name=literal(cause),
            marker_color=CAUSE_COLOURS.get(cause) or next(spare),
        )
        for cause in columns
    ]
    lost = go.Scatter(
        x=names,
        y=(factor(units) * causes["lost"]).tolist(),
        name="net loss",
        mode="markers",
        marker={
            "color": INK,
            "symbol": "diamond",
            "size": 9,
            "line": {"color": "white", "width": 1},
        },
    )
    title = literal(f"{units.name} lost ({units.unit})")
    figure = themed(*bars, lost, x=x, y=title, barmode="relative", height=380)
    return figure.update_xaxes(type="category").update_yaxes(
        hoverformat=".1f" if units.unit == POINTS.unit else ".3f"
    )


def restoration_curves(table: pd.DataFrame, x: str, goal: float, units: Units) -> go.Figure:
    """The score within the task by the number of features edited, for blame and its controls."""
    styles = {
        "blame": ("most blamed", BLUE),
        "variance": ("most variance", ORANGE),
        "random": ("random", GREY),
        "shuffled": (f"wrong {units.example}s", GREEN),
    }
    scores = table.pivot(index="features", columns="order", values="task_accuracy")
    scores = (factor(units) * scores).round(2 if units.unit == POINTS.unit else 4)
    lines = [
        go.Scatter(
            x=scores.index.astype(str).tolist(),
            y=scores[order].tolist(),
            name=name,
            line_color=colour,
            mode="lines+markers",
        )
        for order, (name, colour) in styles.items()
    ]
    where = " within the task" if within(units) else ""
    title = literal(f"{units.name}{where} ({level_unit(units)})")
    figure = themed(*lines, x=x, y=title).update_xaxes(type="category")
    return figure.add_hline(factor(units) * goal, line={"dash": "dot", "width": 1, "color": INK})
