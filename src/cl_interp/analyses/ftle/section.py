"""The report's section on Lyapunov exponents."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from cl_interp.analyses.charts import lines, shown
from cl_interp.analyses.ftle.units import STEADY, trend
from cl_interp.report.page import Block, Figure, Section
from cl_interp.report.theme import BLUE, GREY, ORANGE, themed
from cl_interp.store.findings import Findings

_CHECKPOINT = ("checkpoint", "Checkpoint")
_NEW, _OLD, _FIRST = "the task just learned", "older tasks", "the first task"


def draw(findings: Findings) -> Section:
    """Whether the geometry is collapsing, stretching or steady, and the signs beside it."""
    images, units = findings.tables["images"], findings.tables["checkpoints"].assign(line="")
    images = images.assign(ftle=images.ftle - np.log(images.scale))
    finite = images[np.isfinite(images.ftle)]
    blocks: list[Block | str] = [_spread(finite), _by_range(finite)] if len(finite) else []
    if len(units) > 1:
        rank = lines(units, _CHECKPOINT, ("effective_rank", "Effective rank"), "line")
        dead = lines(units, _CHECKPOINT, ("dead", "Dead units"), "line")
        dead.update_yaxes(tickformat=".0%", range=[-0.005, max(0.1, 1.1 * units.dead.max())])
        captions = (
            f"How many of the {units.width.max()} dimensions of the head's input the task just "
            "learned spreads over. Collapse lowers it.",
            "The share of the head's input that is the same for all of that task's test images.",
        )
        for figure, caption in zip((rank, dead), captions, strict=True):
            figure.update_layout(showlegend=False, height=260, yaxis_rangemode="tozero")
            blocks.append(Figure(figure, caption, half=True))
    if ignored := len(images) - len(finite):
        blocks.append(
            f"{ignored:,} of {len(images):,} exponents are −∞, since the site does not respond to "
            "the image. They count in the finding, and are left out of the figures."
        )
    if unfinished := (~images.converged).sum():
        blocks.append(f"{unfinished:,} exponents did not converge, and are lower bounds.")
    return Section("Stretching and collapse (FTLE)", _finding(images), blocks)


def _finding(images: pd.DataFrame) -> str:
    def medians(rows: pd.DataFrame) -> list[float]:
        # A median between −inf and a number would be NaN.
        found = rows.groupby("checkpoint").ftle.quantile(0.5, interpolation="higher")
        return found.iloc[[0, -1]].tolist()

    first, last = medians(images[images.task == images.checkpoint])
    site, fixed = images.site.iloc[0], medians(images[images.task == 0])[1]
    if images.checkpoint.max() == 0:
        return f"The median exponent at {site!r} is {shown(first)}. One checkpoint shows no trend."
    word = trend(first, last)
    finding = (
        f"The geometry is {word}: the median exponent at {site!r} on the task just learned went "
        f"from {shown(first)} to {shown(last)}, which changes the largest stretch by "
        f"{'less' if word == 'steady' else 'more'} than a factor of {STEADY}. On the first task's "
        f"images it ends at {shown(fixed)}"
    )
    if (other := trend(first, fixed)) != word:
        finding += f", which would count as {other}"
    if word == "steady":
        return finding + "."
    return finding + (
        ". That means lost plasticity only if new tasks are learned worse than a fresh network "
        "learns them."
    )


def _spread(images: pd.DataFrame) -> Figure:
    boxes = []
    sets = {_NEW: (images.task == images.checkpoint, BLUE), _FIRST: (images.task == 0, GREY)}
    marks = {"lowerfence": 0.05, "q1": 0.25, "median": 0.5, "q3": 0.75, "upperfence": 0.95}
    for name, (chosen, colour) in sets.items():
        groups = images[chosen].groupby("checkpoint").ftle
        quantiles = {mark: groups.quantile(q).tolist() for mark, q in marks.items()}
        boxes.append(
            go.Box(x=groups.size().index.tolist(), name=name, line_color=colour, **quantiles)
        )
    figure = themed(*boxes, x="Checkpoint", y="FTLE (log of the stretch)", boxmode="group")
    figure.update_xaxes(dtick=1 + images.checkpoint.max() // 12)
    caption = (
        "Boxes hold half of the images and whiskers nine in ten. A steady fall is collapse, and a "
        "steady rise is stretching. At a recorded site, a rescaling that later layers undo is "
        "left out."
    )
    return Figure(figure, caption, half=True)


def _by_range(images: pd.DataFrame) -> Figure:
    images = images.assign(line=np.where(images.task == images.checkpoint, _NEW, _OLD))
    fifth = np.ceil(5 * images.groupby(["checkpoint", "task"]).ftle.rank(pct=True))
    bins = images.groupby(["line", fifth.rename("fifth")])[["ftle", "right"]].mean().reset_index()
    axes = ("ftle", "FTLE"), ("right", "Test accuracy")
    figure = lines(bins, *axes, "line", colours={_NEW: BLUE, _OLD: ORANGE}, yaxis_tickformat=".0%")
    caption = (
        "Accuracy in each fifth of the exponents, ranked within a checkpoint and task. A drop at "
        "either end means that images go wrong where space is most squeezed or stretched."
    )
    return Figure(figure, caption, half=True)
