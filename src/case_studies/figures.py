"""Figures and tables of means over seeds."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from case_studies.claims import Interval
from cl_interp.report.theme import BLUE, GREY, literal, series_colours, themed

Axis = tuple[str, str]
"""A column, and the title of its axis."""


def curves(
    table: pd.DataFrame, x: Axis, y: Axis, by: str = "experiment", **layout: Any
) -> go.Figure:
    """A line for each value of `by` through the mean over seeds, in a band from the lowest seed to
    the highest."""
    figure, groups = themed(x=x[1], y=y[1], showlegend=True), table.groupby(by, sort=False)
    for (name, rows), colour in zip(groups, series_colours(len(groups)), strict=True):
        seeds = rows.groupby([x[0], "seed"], sort=False)[y[0]].mean().dropna()
        spread = seeds.groupby(x[0], sort=False).agg(["mean", "min", "max"]).round(4)
        places, shared = spread.index.tolist(), {"legendgroup": literal(name)}
        figure.add_scatter(
            x=places + places[::-1],
            y=spread["min"].tolist() + spread["max"].tolist()[::-1],
            mode="none",
            fill="toself",
            fillcolor=colour,
            opacity=0.15,
            hoverinfo="skip",
            showlegend=False,
            **shared,
        )
        mode = "lines+markers" if len(places) <= 12 else "lines"
        figure.add_scatter(
            x=places,
            y=spread["mean"].tolist(),
            name=literal(name),
            mode=mode,
            line_color=colour,
            **shared,
        )
    return figure.update_layout(**layout)


def dots(values: Mapping[str, pd.Series], x: str) -> go.Figure:
    """A row for each name: a small dot for each seed, and a large one for their mean."""
    names = [literal(name) for name in values]
    seeds = go.Scatter(
        x=[value for series in values.values() for value in series],
        y=[name for name, series in zip(names, values.values(), strict=True) for _ in series],
        name="one seed",
        marker={"color": GREY, "size": 6},
    )
    means = go.Scatter(
        x=[series.mean() for series in values.values()],
        y=names,
        name="mean",
        marker={"color": BLUE, "size": 11, "symbol": "diamond"},
    )
    figure = themed(means, seeds, x=x, height=110 + 26 * len(names)).update_traces(mode="markers")
    return figure.update_yaxes(type="category", autorange="reversed")


def interval_table(rows: Mapping[str, Mapping[str, pd.Series]], first: str) -> pd.DataFrame:
    """Means with their 95% intervals, by row and column. `first` heads the rows' names."""
    return pd.DataFrame(
        {first: name} | {column: str(Interval.of(x)) for column, x in row.items()}
        for name, row in rows.items()
    )
