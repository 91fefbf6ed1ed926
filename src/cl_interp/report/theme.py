"""The one look of every figure. Okabe and Ito's palette is safe for colour blindness."""

from typing import Any

import plotly.graph_objects as go
from plotly.colors import sample_colorscale

BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PURPLE, GREY, INK = "#56B4E9", "#CC79A7", "#999999", "#22272e"
PALETTE = (BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE, INK, GREY)

CAUSE_COLOURS = {
    "competition": PURPLE,
    "misalignment": BLUE,
    "shift": ORANGE,
    "readout": GREEN,
    "drift": SKY,
    "degradation": VERMILION,
}
FATE_COLOURS = {
    "kept": GREY,
    "faded": SKY,
    "overlapped": ORANGE,
    "misaligned": VERMILION,
    "deleted": INK,
    "new": PURPLE,
}

_AXIS = {
    "gridcolor": "#e8eaed",
    "zerolinecolor": "#b8bec6",
    "linecolor": "#b8bec6",
    "automargin": True,
    "title": {"standoff": 8},
}
TEMPLATE = go.layout.Template(
    layout={
        "colorway": PALETTE,
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.02, "x": 0},
        "height": 340,
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
)


def themed(*traces: Any, x: str | None = None, y: str | None = None, **layout: Any) -> go.Figure:
    """A figure in the theme, with its axes' titles."""
    figure = go.Figure(list(traces), layout={"template": TEMPLATE})
    return figure.update_layout(xaxis_title=x, yaxis_title=y, **layout)


def series_colours(count: int) -> list[str]:
    """A colour for each of several ordered things, such as tasks: the palette, or a ramp."""
    if count <= len(PALETTE):
        return list(PALETTE[:count])
    return sample_colorscale("Viridis", count, high=0.9)


def literal(text: object) -> str:
    """A user's text for use in a figure, where plotly would read it as markup."""
    return str(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
