"""Arrows in two dimensions, moving through training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from cl_interp.report.theme import themed


@dataclass(frozen=True)
class Arrows:
    """Arrows from the origin that share a legend entry."""

    name: str
    colour: str
    tips: Float[Tensor, "moment arrow 2"]
    broad: bool = False
    """Whether to draw them wide and pale, so that arrows on top of them show."""
    marked: int | None = None
    """A moment whose tips stay on show as rings."""


@dataclass(frozen=True)
class Panel:
    """One plane, with a line of text for each moment."""

    title: str
    arrows: Sequence[Arrows]
    notes: Sequence[str]


def animation(panels: Sequence[Panel], moments: Sequence[str], columns: int) -> go.Figure:
    """Panels that play together. The figure rests on the last moment."""
    rows = math.ceil(len(panels) / columns)
    reach = 1.12 * max(float(arrows.tips.abs().max()) for p in panels for arrows in p.arrows)
    frames = [
        {"name": str(moment), "data": _moving(panels, moment, reach)}
        for moment in range(len(moments))
    ]
    figure = themed(
        *_moving(panels, -1, reach),
        *_rings(panels),
        height=150 + rows * min(900 // columns, 320),
        hovermode=False,
        dragmode=False,
        legend={"yref": "container", "y": 1, "yanchor": "top"},
        margin={"t": 60},
        **_controls(moments),
    ).set_subplots(rows, columns, horizontal_spacing=0.02, vertical_spacing=0.07)
    axis = {"range": [-reach, reach], "showticklabels": False, "showgrid": False}
    figure.update_xaxes(**axis, constrain="domain").update_yaxes(**axis, constrain="domain")
    for index, panel in enumerate(panels):
        x, y = _axes(index).values()
        figure.layout[f"yaxis{index + 1}"].scaleanchor = x
        figure.add_annotation(
            text=f"<b>{panel.title}</b>", x=0, y=reach, xref=x, yref=y, yshift=10, showarrow=False
        )
    return figure.update(frames=frames)


def _axes(panel: int) -> dict[str, str]:
    return {f"{axis}axis": f"{axis}{panel + 1 if panel else ''}" for axis in "xy"}


def _moving(panels: Sequence[Panel], moment: int, reach: float) -> list[dict]:
    traces, named = [], set()
    for index, panel in enumerate(panels):
        for arrows in panel.arrows:
            tips = arrows.tips[moment].double().round(decimals=3)
            x, y = torch.stack([0 * tips, tips], 1).flatten(0, 1).T.tolist()
            head = 18 if arrows.broad else 11
            sizes = [size for tip in tips for size in (0, head if tip.norm() > 0.05 else 0)]
            trace = {
                "x": x,
                "y": y,
                "mode": "lines+markers",
                "name": arrows.name,
                "legendgroup": arrows.name,
                "showlegend": arrows.name not in named,
                "line": {"color": arrows.colour, "width": 6 if arrows.broad else 2},
                "opacity": 0.45 if arrows.broad else 1,
                "marker": {"symbol": "arrow", "angleref": "previous", "size": sizes, "opacity": 1},
            }
            traces.append(trace | _axes(index))
            named.add(arrows.name)
        note = {"x": [0], "y": [-0.92 * reach], "text": [panel.notes[moment]], "mode": "text"}
        traces.append(note | {"showlegend": False, "cliponaxis": False} | _axes(index))
    return traces


def _rings(panels: Sequence[Panel]) -> list[go.Scatter]:
    return [
        go.Scatter(
            x=arrows.tips[arrows.marked, :, 0].tolist(),
            y=arrows.tips[arrows.marked, :, 1].tolist(),
            mode="markers",
            marker={"symbol": "circle-open", "size": 9, "color": arrows.colour},
            legendgroup=arrows.name,
            showlegend=False,
            **_axes(index),
        )
        for index, panel in enumerate(panels)
        for arrows in panel.arrows
        if arrows.marked is not None
    ]


def _controls(moments: Sequence[str]) -> dict[str, Any]:
    def pace(milliseconds: int) -> dict:
        frame = {"duration": milliseconds, "redraw": False}
        return {"mode": "immediate", "frame": frame, "transition": {"duration": 0}}

    play = {"label": "Play", "method": "animate", "args": [None, pace(120)]}
    steps = [
        {"label": label, "method": "animate", "args": [[str(moment)], pace(0)]}
        for moment, label in enumerate(moments)
    ]
    hidden = "rgba(0,0,0,0)"
    slider = {
        "steps": steps,
        "active": len(steps) - 1,
        "x": 0.08,
        "len": 0.92,
        "pad": {"t": 10},
        "font": {"color": hidden},
        "tickcolor": hidden,
        "currentvalue": {"font": {"color": "black"}},
    }
    button = {"type": "buttons", "buttons": [play], "x": 0, "xanchor": "left", "y": 0}
    return {"sliders": [slider], "updatemenus": [button | {"yanchor": "top", "pad": {"t": 28}}]}
