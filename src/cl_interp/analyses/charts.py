"""The kinds of figure and phrase that several analyses share."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from cl_interp.report.theme import literal, series_colours, themed


def lines(
    table: pd.DataFrame,
    x: tuple[str, str],
    y: tuple[str, str],
    by: str,
    name: str = "{}",
    colours: Mapping[Any, str] | None = None,
    **layout: Any,
) -> go.Figure:
    """One line for each value of `by`, through the mean of y at each x. Each axis is given as its
    column and its title."""
    groups = table.dropna(subset=y[0]).groupby(by, sort=False)
    colours = colours or dict(
        zip(table[by].unique(), series_colours(table[by].nunique()), strict=True)
    )
    figure = themed(x=x[1], y=y[1], showlegend=len(groups) <= 10)
    for value, rows in groups:
        means = rows.groupby(x[0])[y[0]].mean()
        figure.add_scatter(
            x=means.index.tolist(),
            y=means.tolist(),
            name=literal(name.format(value)),
            mode="lines+markers",
            line_color=colours[value],
        )
    if x[0] == "checkpoint":
        figure.update_xaxes(dtick=1 + table["checkpoint"].nunique() // 12, zeroline=False)
    return figure.update_layout(**layout)


def shown(value: float, form: str = ".2f") -> str:
    """A number for a sentence, or "undefined"."""
    return (
        "undefined" if pd.isna(value) else format(value, form).replace("-", "−").replace("inf", "∞")
    )
