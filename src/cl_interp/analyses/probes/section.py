"""The report's section on probes, the buffer and the repaired head."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from cl_interp.analyses.charts import lines, shown
from cl_interp.analyses.probes.tables import HEAD_FILE
from cl_interp.models.sites import FEATURES
from cl_interp.report.page import Block, Figure, Section, Table
from cl_interp.report.theme import BLUE, GREEN, GREY, VERMILION, literal, themed
from cl_interp.store.findings import Findings

_PERCENT: dict[str, Any] = {"yaxis_tickformat": ".0%"}
_COLOURS = {"network": VERMILION, "probe": BLUE, "repaired": GREEN}


def draw(findings: Findings) -> Section:
    """Deep against shallow forgetting, then what the buffer can and cannot do for the head."""
    tables, accuracy = findings.tables, findings.tables["accuracy"]
    last = accuracy[accuracy.checkpoint == accuracy.checkpoint.max()]
    final = last[last.site == FEATURES]
    blocks: list[Block | str] = []
    if len(final) > 1:
        blocks.append(_over_time(accuracy[accuracy.site == FEATURES]))
    blocks.append(_sizes(tables["sizes"], final.network.mean()))
    if last.site.nunique() > 1 and len(final) > 1:
        blocks.append(_sites(last[last.task < last.checkpoint]))
    if (sampled := last[last.fitted_on < last.available]).size:
        blocks.append(
            f"To stay within time and memory, probes were fitted on as few as "
            f"{(sampled.fitted_on / sampled.available).min():.0%} of the training examples."
        )
    if "repair" in tables:
        blocks.append(_repair(tables["repair"]))
    if "lda" in tables:
        blocks.append(_artefacts(tables["buffer"], tables["lda"]))
    elif "repair" in tables:
        blocks.append(
            "The last checkpoint replayed nothing, so the buffer's statistics are undefined."
        )
    return Section("Deep and shallow forgetting", _finding(final), blocks)


def _finding(final: pd.DataFrame) -> str:
    if len(final) == 1:
        return (
            f"With one task nothing can be forgotten. The network scores "
            f"{final.network.mean():.1%}, and a refitted linear probe {final.probe.mean():.1%}."
        )
    old = final.iloc[:-1][["network", "probe", "shallow", "deep", "deep_controlled"]].mean()
    if old.shallow < 0.01:
        verdict = "The network forgot next to nothing"
    elif old.probe - old.network <= old.shallow / 2:
        verdict = "A new linear head would win back at most half of what the network forgot"
    elif old.deep_controlled < old.shallow / 2:
        verdict = "Most of what the network forgot is still in its features"
    else:
        verdict = "The features lost ground too, but a new linear head would win much back"
    shallow, deep, own = (
        shown(100 * x, "z.1f") for x in (old.shallow, old.deep, old.deep_controlled)
    )
    return (
        f"{verdict}. Averaged over old tasks, it lost {shallow} points and ends at "
        f"{old.network:.1%}. A linear probe refitted on all training examples ends at "
        f"{old.probe:.1%}, and {own} points below one on the backbone as it was when the task was "
        "learned: that is deep forgetting. Counting what more classes cost as well, it lost "
        f"{deep}."
    )


def _over_time(accuracy: pd.DataFrame) -> Figure:
    old = accuracy[accuracy.task < accuracy.checkpoint]
    names = {"shallow": "network (shallow)", "deep": "probe (deep, and more classes)"}
    table = old.melt("checkpoint", list(names)).eval("points = 100 * value")
    figure = lines(
        table.assign(line=table.variable.map(names)),
        ("checkpoint", "Checkpoint"),
        ("points", "Lost on old tasks (points)"),
        "line",
        colours=dict(zip(names.values(), (VERMILION, BLUE), strict=True)),
        yaxis_rangemode="tozero",
    )
    caption = (
        "Each line is a loss from its own start, and a network that favours its newest classes "
        "starts above the probe. The probe chooses among the same classes as the network, so it "
        "too loses accuracy as rival classes arrive."
    )
    return Figure(figure, caption, half=True)


def _sizes(sizes: pd.DataFrame, network: float) -> Figure:
    curve = sizes[sizes.images.isin(["never replayed", "all"])].assign(line="probe")
    axes = ("per_class", "Training examples per class"), ("accuracy", "Mean final accuracy")
    figure = lines(curve, *axes, "line", colours=_COLOURS, **_PERCENT)
    figure.update_xaxes(type="log", tickvals=[x * 10**n for n in range(6) for x in (1, 3)])
    figure.add_scatter(
        x=[sizes.per_class.min(), sizes.per_class.max()],
        y=[network, network],
        name="network",
        mode="lines",
        line={"color": VERMILION, "dash": "dash"},
    )
    if len(buffer := sizes[sizes.images == "buffer"].dropna()):
        figure.add_scatter(
            x=buffer.per_class.tolist(),
            y=buffer.accuracy.tolist(),
            name="probe on the buffer",
            mode="markers",
            marker={"color": GREEN, "size": 11, "symbol": "diamond"},
        )
    caption = (
        "How many examples a new head needs, with the last checkpoint's features held fixed. Each "
        "point is one random draw; all but the last use only examples that were never replayed."
    )
    return Figure(figure, caption, half=True)


def _sites(old: pd.DataFrame) -> Figure:
    means = old.groupby("site", sort=False)[["probe", "deep"]].mean()
    sites = [literal(site) for site in means.index]
    figure = themed(
        go.Bar(
            x=sites, y=(means.probe + means.deep).tolist(), name="when learned", marker_color=GREY
        ),
        go.Bar(x=sites, y=means.probe.tolist(), name="at the end", marker_color=BLUE),
        x="Site",
        y="Probe accuracy on old tasks",
        xaxis_type="category",
        **_PERCENT,
    )
    caption = "Probes at each site. At an inner site they read the mean of the stored positions."
    return Figure(figure, caption)


def _repair(repair: pd.DataFrame) -> Section:
    head, repaired, probe = (repair[name].mean() for name in ("head", "repaired", "probe"))
    finding = (
        "Averaged over all tasks, the newest too, a head rebuilt from the buffer, up to four "
        "earlier checkpoints, and each class's mean and covariance scores "
        f"{repaired:.1%}, against {head:.1%} for the network's own and {probe:.1%} for a probe on "
        "all the data. "
    )
    if repaired <= head:
        finding += "It is no better, so keep the network's own."
    elif probe - head >= 0.02:
        finding += f"It closes {(repaired - head) / (probe - head):.0%} of the gap."
    bars = [
        go.Bar(
            x=repair.task.tolist(),
            y=repair[column].tolist(),
            name=name,
            marker_color=_COLOURS[name],
        )
        for column, name in (("head", "network"), ("repaired", "repaired"), ("probe", "probe"))
    ]
    figure = themed(*bars, x="Task", y="Final test accuracy", xaxis_dtick=1, **_PERCENT)
    caption = (
        f"The same features under three heads. The repaired one is in {HEAD_FILE}, as the weight "
        "and bias of a linear layer."
    )
    return Section("Head repair", finding.strip(), [Figure(figure, caption)])


def _artefacts(statistics: pd.DataFrame, lda: pd.DataFrame) -> Section:
    rows = statistics.set_index("images").reindex(["population", "buffer", "control"])
    variance = rows.variance / rows.variance["population"]
    finding = (
        f"The buffer's class means lie {shown(rows.mean_inflation['buffer'])} times as far out as "
        f"the population's, and it has {shown(variance['buffer'])} times the variance. For as many "
        "examples that were never replayed, the figures are "
        f"{shown(rows.mean_inflation['control'])} and {shown(variance['control'])}."
    )
    grid = lda.pivot(index="means", columns="covariance", values="accuracy")
    order = ["population", "buffer", "control", "identity"]
    grid = grid.loc[[x for x in order if x in grid.index], [x for x in order if x in grid]]
    heat = go.Heatmap(
        x=list(grid.columns),
        y=list(grid.index),
        z=grid.to_numpy().tolist(),
        texttemplate="%{z:.1%}",
        colorscale="Blues",
        showscale=False,
        hoverinfo="skip",
    )
    figure = themed(heat, x="Covariance from", y="Means from", height=260)
    figure.update_xaxes(showgrid=False).update_yaxes(showgrid=False, autorange="reversed")
    blocks = [
        Figure(
            figure,
            "Mean final accuracy of a linear discriminant. What the control loses is the price of "
            "a small sample; what the buffer loses beyond that comes from having been trained on.",
        ),
        Table(
            statistics.rename(columns=lambda name: name.replace("_", " ")),
            "The old classes at the last checkpoint. Ranks and variance are those of the "
            "covariance within classes.",
        ),
    ]
    return Section("The buffer's artefacts", finding, blocks, folded=True)
