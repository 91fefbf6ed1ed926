"""One picture of the whole run: every feature against the checkpoints, site by site."""

from urllib.parse import quote

import pandas as pd
import plotly.graph_objects as go

from cl_interp.report.names import counted
from cl_interp.report.page import Block, Figure, Section
from cl_interp.report.theme import INK, literal, themed
from cl_interp.result_files.saved import SavedResult

TITLE = "Features through the run"
_FEATURE = ["site", "feature"]
_COURSES = {
    "steady": "never fall under half of their greatest strength",
    "appears": "appear after the first checkpoint and stay",
    "fades": "fade to under half",
    "returns": "fade and then return",
}
_MEASURES = {
    "strength": (
        "strength (% of its greatest)",
        "Dark is strong. Each row is scaled to its own greatest.",
    ),
    "recoverability": (
        "recoverability (R², %)",
        "The same rows, by how well each checkpoint alone predicts the feature on all test data. "
        "A row that fades in strength but stays dark here is hidden, not lost.",
    ),
}


def timeline(result: SavedResult) -> list[Section]:
    """The section, unless there are no features."""
    features, history = result.catalogue.features, result.catalogue.history
    if features.empty:
        return []
    counts = features.course.value_counts()
    said = "; ".join(f"{counts.get(course, 0):,} {words}" for course, words in _COURSES.items())
    sites = features.site.unique().tolist()
    depth = features.site.map(sites.index)
    gone = features.fades.where(features.fades >= 0, len(result.run.tasks))
    weights = (
        history.eval("late = strength * checkpoint").groupby(_FEATURE)[["late", "strength"]].sum()
    )
    rows = features.assign(depth=depth, gone=gone).join(
        weights.eval("late / strength").rename("centre"), on=_FEATURE
    )
    rows = rows.sort_values(["depth", "appears", "gone", "returns", "centre"])
    blocks: list[Block | str] = [_picture(rows, history, measure) for measure in _MEASURES]
    if len(sites) > 1:
        blocks.append(_by_depth(features, history))
    return [Section(TITLE, f"Of {counted(len(features), 'feature')}: {said}.", blocks)]


def _picture(rows: pd.DataFrame, history: pd.DataFrame, measure: str) -> Figure:
    unit, how_to_read = _MEASURES[measure]
    values = history.pivot(index=_FEATURE, columns="checkpoint", values=measure)
    values = values.loc[pd.MultiIndex.from_frame(rows[_FEATURE])].fillna(0).clip(0, 1)
    cells = go.Heatmap(
        z=(100 * values).round().astype(int).to_numpy().tolist(),
        colorscale="Blues",
        zmin=0,
        zmax=100,
        hovertemplate="%{z}% at checkpoint %{x}<extra></extra>",
        colorbar={"title": {"text": unit, "side": "right"}, "thickness": 12},
    )
    links = [f"#/feature/{quote(x.site, safe='')}/{x.feature}" for x in rows.itertuples()]
    labels = [literal(f"feature {x.feature}: {x.name}") for x in rows.itertuples()]
    figure = themed(cells, x="checkpoint", height=560, meta={"links": links, "labels": labels})
    figure.update_xaxes(dtick=1 + values.shape[1] // 12, showgrid=False, zeroline=False)
    figure.update_yaxes(autorange="reversed", showgrid=False, zeroline=False)
    places = rows.reset_index(drop=True).reset_index().groupby("site", sort=False)["index"]
    if places.ngroups > 1:
        ticks = places.mean()
        figure.update_yaxes(tickvals=ticks.tolist(), ticktext=list(map(literal, ticks.index)))
        for start in places.min().iloc[1:]:
            figure.add_hline(start - 0.5, line={"color": INK, "width": 1})
    else:
        figure.update_yaxes(title="features, in the order that they appear and fade", tickvals=[])
    caption = f"A row for each feature. {how_to_read}"
    return Figure(figure, caption, half=True, name=f"features-{measure}")


def _by_depth(features: pd.DataFrame, history: pd.DataFrame) -> Figure:
    events = history[[*_FEATURE, "checkpoint"]].merge(features, on=_FEATURE)
    faded = events.eval("0 <= fades <= checkpoint and not 0 <= returns <= checkpoint")
    shares = faded.groupby([events.site, events.checkpoint], sort=False).mean().unstack()
    shares = shares.loc[features.site.unique()]
    cells = go.Heatmap(
        z=(100 * shares).round(1).to_numpy().tolist(),
        y=list(map(literal, shares.index)),
        texttemplate="%{z:.0f}",
        colorscale="Oranges",
        zmin=0,
        zmax=100,
        xgap=2,
        ygap=2,
        hovertemplate="%{z}% of %{y} at checkpoint %{x}<extra></extra>",
        colorbar={"title": {"text": "faded (%)", "side": "right"}, "thickness": 12},
    )
    figure = themed(cells, x="checkpoint", y="site", height=max(240, 110 + 28 * len(shares)))
    figure.update_xaxes(dtick=1 + shares.shape[1] // 12, showgrid=False, zeroline=False)
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False)
    caption = (
        "The share of each site's features that have faded by each checkpoint, from shallow to "
        "deep."
    )
    return Figure(figure, caption, name="features-depth")
