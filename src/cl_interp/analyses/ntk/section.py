"""The report's section on the NTK's forecasts."""

import pandas as pd
import plotly.graph_objects as go

from cl_interp.analyses.charts import lines, shown
from cl_interp.report.page import Block, Figure, Section, Table
from cl_interp.report.theme import BLUE, GREY, ORANGE, literal, themed
from cl_interp.store.findings import Findings

_TITLE = "Forecast of forgetting (NTK)"
_COLOURS = {"head": ORANGE, "network": BLUE, "baseline": GREY, "chance": GREY}
_CHECKPOINT = ("checkpoint", "Checkpoint before the boundary")


def draw(findings: Findings) -> Section:
    """How good the forecast was, whether its assumptions hold, and the kernel's structure."""
    if not findings.tables:
        return Section(_TITLE, "With one task there is no boundary to forecast across.")
    tables = findings.tables
    forecasts, modes = tables["forecasts"], tables["modes"].dropna()
    blocks: list[Block | str] = [_cosines(forecasts), _classes(tables["classes"])]
    silent = forecasts.groupby("kernel").coupling.max() == 0
    for kernel in silent.index[silent]:
        blocks.append(
            f"The {kernel}'s kernel does not couple the tasks, as with separate heads, so it "
            "forecasts no drift and its cosines are undefined."
        )
    if len(modes):
        figures = [_energy(modes), _angles(tables["subspaces"]), _coupling(forecasts)]
        finding = _structure(modes, tables["subspaces"])
        blocks.append(Section("Eigenmodes and coupling", finding, figures, folded=True))
    blocks.append(_table(forecasts))
    return Section(_TITLE, f"{_skill(forecasts)} {_assumptions(tables['assumptions'])}", blocks)


def _skill(forecasts: pd.DataFrame) -> str:
    scored = forecasts.dropna(subset="centred_cosine")
    if scored.empty:
        return "No drift was forecast, or none took place, so the forecast cannot be scored."
    means = scored.groupby("kernel").mean(numeric_only=True)
    best = means.loc[kernel := means.centred_cosine.idxmax()]
    which = f"the {kernel}'s kernel" + (", the better of two," if len(means) > 1 else "")
    sentence = (
        f"Before each new task, {which} forecast the drift of old tasks' outputs with a cosine of "
        f"{shown(best.cosine)}, or {shown(best.centred_cosine)} without each output's mean."
    )
    if pd.isna(best.baseline_centred_cosine):
        return sentence
    ahead = best.centred_cosine > best.baseline_centred_cosine + 0.05
    return (
        f"{sentence} Guessing the new task's mean target scores {shown(best.baseline_cosine)} and "
        f"{shown(best.baseline_centred_cosine)}{'' if ahead else ', so the kernel adds little'}."
    )


def _assumptions(table: pd.DataFrame) -> str:
    broken = []
    if not table.squared_loss.all():
        broken.append("the outputs are not those of a squared loss")
    if table.features_moved.isna().any():
        broken.append("the features were zero")
    elif table.features_moved.max() > 1e-3:
        broken.append(f"the features moved by up to {table.features_moved.max():.0%} at a boundary")
    if not table.linear_head.all():
        broken.append("the head is not linear")
    if broken:
        return f"The forecast is only a heuristic for this run: {', and '.join(broken)}."
    return (
        "This run has a linear head on frozen features and a squared loss, so the head's forecast "
        "is exact if training converged under the ridge assumed."
    )


def _cosines(forecasts: pd.DataFrame) -> Figure:
    baseline = forecasts.assign(kernel="baseline", centred_cosine=forecasts.baseline_centred_cosine)
    y = ("centred_cosine", "Centred cosine")
    figure = lines(pd.concat([forecasts, baseline]), _CHECKPOINT, y, "kernel", colours=_COLOURS)
    figure.update_yaxes(range=[min(0, forecasts.centred_cosine.min()) - 0.05, 1.05])
    caption = (
        "1 is a perfect forecast of which images' outputs move, and how. A kernel has told us "
        "something only where it lies above the baseline, which needs no kernel."
    )
    return Figure(figure, caption, half=True)


def _classes(classes: pd.DataFrame) -> Figure:
    classes = classes[classes.task == classes.checkpoint]
    points = [
        go.Scatter(
            x=(100 * (rows.accuracy - rows.accuracy_forecast)).round(1).tolist(),
            y=(100 * (rows.accuracy - rows.accuracy_next)).round(1).tolist(),
            text=[literal(name) for name in rows.name],
            name=kernel,
            mode="markers",
            marker={"color": _COLOURS[kernel], "size": 8, "opacity": 0.75},
        )
        for kernel, rows in classes.groupby("kernel")
    ]
    ends = [f(v for trace in points for v in (*trace.x, *trace.y)) for f in (min, max)]
    diagonal = go.Scatter(
        x=ends, y=ends, mode="lines", line_color=GREY, line_dash="dot", showlegend=False
    )
    figure = themed(diagonal, *points, x="Forecast fall (points)", y="Observed fall (points)")
    caption = (
        "Each class's fall in accuracy over the task after its own. On the line, the forecast "
        "was right."
    )
    return Figure(figure, caption, half=True)


def _structure(modes: pd.DataFrame, subspaces: pd.DataFrame) -> str:
    kernel = modes.kernel.max()
    held = modes[modes.kernel == kernel].groupby("checkpoint")[["energy", "chance"]].sum().mean()
    rows = subspaces[subspaces.kernel == kernel]
    rank = rows.vulnerable_rank.max(skipna=False)
    return (
        f"The {rows.modes.max()} leading eigenspaces of the {kernel}'s kernel hold "
        f"{held.energy:.0%} of the first task's drift, where random ones would hold "
        f"{held.chance:.1%}. "
        + (
            ""
            if pd.isna(rank)
            else f"At most {rank} of {rows.dimension.max():,} dimensions hold 90%. "
        )
        + f"They turn by {rows.mean_angle.mean():.0f}° on average across a boundary."
    )


def _energy(modes: pd.DataFrame) -> Figure:
    modes = modes.assign(held=modes.groupby(["kernel", "checkpoint"]).energy.cumsum())
    axes = ("mode", "Leading eigenspaces"), ("held", "Share of the drift's energy")
    figure = lines(
        modes, *axes, "kernel", colours=_COLOURS, yaxis={"tickformat": ".0%", "range": [0, 1.02]}
    )
    caption = (
        "A line that climbs early means that the first task's drift is of low rank. Each of the "
        "head's eigenspaces has a dimension for every class, and each of the network's has one."
    )
    return Figure(figure, caption, half=True)


def _angles(subspaces: pd.DataFrame) -> Figure:
    y = ("mean_angle", "Mean principal angle (degrees)")
    figure = lines(subspaces, _CHECKPOINT, y, "kernel", colours=_COLOURS, yaxis_range=[-2, 90])
    caption = "How far those eigenspaces turn across a boundary: 0° is stable, and 90° unrelated."
    return Figure(figure, caption, half=True)


def _coupling(forecasts: pd.DataFrame) -> Figure:
    points = [
        go.Scatter(
            x=(rows.coupling / (rows.coupling.max() or 1)).tolist(),
            y=(100 * (rows.accuracy - rows.accuracy_next)).tolist(),
            name=kernel,
            mode="markers",
            marker={"color": _COLOURS[kernel], "size": 8},
        )
        for kernel, rows in forecasts.groupby("kernel")
    ]
    figure = themed(*points, x="Coupling, over the kernel's largest", y="Accuracy lost (points)")
    caption = (
        "Each point is an old task at one boundary, against ‖K_AB‖ per image pair and "
        "output. A rising cloud would mean that coupling tells how much is forgotten."
    )
    return Figure(figure, caption, half=True)


def _table(forecasts: pd.DataFrame) -> Section:
    rows = forecasts[forecasts.task == forecasts.checkpoint]
    scores = [
        "cosine",
        "baseline_cosine",
        "centred_cosine",
        "baseline_centred_cosine",
        "norm_ratio",
    ]
    table = rows[["kernel", "task", "images", *scores]].rename(
        columns=lambda x: x.replace("_", " ")
    )
    finding = (
        "The forecast for each task, over the task after it. A norm ratio of 1 is the right size."
    )
    return Section(
        "The numbers",
        finding,
        [Table(table, formats=dict.fromkeys(table.columns[3:], ".2f"))],
        True,
    )
