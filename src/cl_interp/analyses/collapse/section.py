"""The report's section on neural collapse."""

import pandas as pd

from cl_interp.analyses.charts import lines, shown
from cl_interp.analyses.moments import ratio
from cl_interp.report.page import Block, Figure, Section, Table
from cl_interp.report.theme import BLUE, GREY, VERMILION
from cl_interp.store.findings import Findings

_CHECKPOINT = ("checkpoint", "Checkpoint")
_STATUS = {"current": BLUE, "old": VERMILION, "unseen": GREY}
_UNDEFINED = (
    "Undefined: every measure with one class; NC2 with two, which always form a simplex; NC1 and "
    "SNR with one example a class; NC3 with no affine or cosine head; NC3 and NC4 across separate "
    "heads."
)


def draw(findings: Findings) -> Section:
    """The finding, the two figures behind it, and the other measures folded away."""
    measures, classes = findings.tables["measures"], findings.tables["classes"]
    within = measures[(measures.images == "all") & measures.task.notna()]
    separation = Figure(
        lines(within, _CHECKPOINT, ("snr", "Signal-to-noise ratio"), "task", "Task {}"),
        "One line a task: the squared distance between two of its class means over the two "
        "classes' variance. A line that falls means that the classes blur together.",
        half=True,
    )
    active = Figure(
        lines(classes, _CHECKPOINT, ("share", "Share in the active subspace"), "status",
              "{} classes", _STATUS, yaxis={"tickformat": ".0%", "range": [0, 1.05]}),
        "How much of a class mean lies in the span of the current task's means. Old classes that "
        "sink to the level of unseen ones look out of distribution.",
        half=True,
    )  # fmt: skip
    more = Section(
        "NC1 to NC4, rank and norms",
        "Every measure, on the training examples.",
        [*_collapse(measures), *_means(findings), _last(measures), _UNDEFINED],
        folded=True,
    )
    return Section(
        "Neural collapse", _finding(within, classes), [*_drawn(separation, active), more]
    )


def _finding(within: pd.DataFrame, classes: pd.DataFrame) -> str:
    last = within.checkpoint.max()
    if last == 0:
        row = within.iloc[0]
        return (
            f"With one task there are no old classes to follow. Its NC1 is {shown(row.nc1, '.3g')} "
            f"(0 is full collapse), and its signal-to-noise ratio {shown(row.snr, '.3g')}."
        )
    old, sentences = within[within.task < last], []
    then, now = (old[old.checkpoint == at].snr.mean() for at in (old.task, last))
    if then > 0 and now >= 0:
        change = "blurred" if now < 0.8 * then else "sharpened" if now > 1.25 * then else "held"
        sentences.append(
            f"The separation of old tasks' classes {change}: their signal-to-noise ratio was "
            f"{then:.3g} when learned and is {now:.3g} at the end."
        )
    # The last checkpoint has no unseen classes to compare with.
    share = classes[classes.checkpoint.between(1, last - 1)].groupby("status").share.mean().dropna()
    if {"old", "unseen"} <= set(share.index):
        sentences.append(
            f"Between the first checkpoint and the last, {share['old']:.0%} of an old mean's "
            f"squared length lies in the span of the current task's means, against "
            f"{share['unseen']:.0%} for classes not yet seen."
        )
    norm = classes[classes.checkpoint == last].groupby("status").norm.mean()
    sentences.append(
        f"At the end, old classes' means are {shown(ratio(norm['old'], norm['current']))} times as "
        "far from the centre as the current ones."
    )
    return " ".join(sentences)


def _collapse(measures: pd.DataFrame) -> list[Block]:
    """Each measure over all classes and within tasks, and in and out of the buffer."""
    names = {
        "all": "all classes",
        "replayed": "old classes, replayed",
        "control": "old classes, control",
    }
    together = measures[measures.task.isna() & measures.images.isin(list(names))]
    within = measures[measures.task.notna() & (measures.images == "all")]
    table = pd.concat(
        [together.assign(line=together.images.map(names)), within.assign(line="within a task")]
    )
    control = " The control has as many examples as the buffer, none of them ever replayed."
    captions = {
        ("nc1", "NC1"): "Variance within classes over that between them: 0 is full collapse."
        + (control if (measures.images == "control").any() else ""),
        ("nc2_cosines", "NC2 (cosines)"): "How far the means' angles are from a simplex's.",
        ("nc3", "NC3 (cosine)"): "How well head rows point at their class means: 1 is fully.",
        ("nc4", "NC4 (share of examples)"): "How often the network picks the nearest class mean.",
    }
    figures = [Figure(lines(table, _CHECKPOINT, y, "line"), x, True) for y, x in captions.items()]
    figures[0].figure.update_yaxes(type="log", dtick="D2", tickformat=".3~g")
    return _drawn(*figures)


def _means(findings: Findings) -> list[Block]:
    classes, spectrum = findings.tables["classes"], findings.tables["spectrum"]
    last = classes.checkpoint.max()
    ranks = findings.tables["ranks"].set_index(["checkpoint", "centring"]).loc[last]
    old = classes[classes.status == "old"].eval("age = checkpoint - task")
    old["left"] = old.outside / old.groupby(["task", "label"]).outside.transform("first")
    decays = {"left": "old means", "decay": "weight decay alone"}
    decay = old.rename(columns=decays).melt("age", [x for k, x in decays.items() if k in old])
    figures = {
        "The mean's distance from the centre of all classes seen. Old ones that shrink beside the "
        "current ones show minority collapse.": lines(
            classes, _CHECKPOINT, ("norm", "Norm of the mean"), "status", "{} classes", _STATUS
        ),
        "The last checkpoint's class means have an effective rank of "
        f"{ranks.effective_rank['global']:.1f} out of {ranks.bound['global']}. Centring each task "
        f"alone caps it at {ranks.bound['per task']}, whatever the network does.": lines(
            spectrum[spectrum.checkpoint == last],
            ("place", "Place in the spectrum"),
            ("singular_value", "Singular value"),
            "centring",
            "{} centring",
        ),
        "A class mean's length within the active subspace, over that of the current means. It is "
        "our estimate of π, and can pass 1.": lines(
            classes, _CHECKPOINT, ("mixture", "Mixture weight π"), "status", "{} classes", _STATUS
        ),
        "The length of old means outside the active subspace, relative to one task after they "
        "were learned. Without replay, theory has it shrink as weight decay does.": lines(
            decay,
            ("age", "Tasks since learned"),
            ("value", "Relative length outside"),
            "variable",
            xaxis_dtick=1 + last // 12,
        ),
    }
    return _drawn(*(Figure(figure, caption, half=True) for caption, figure in figures.items()))


def _last(measures: pd.DataFrame) -> Table:
    last = measures[measures.checkpoint == measures.checkpoint.max()].drop(columns="checkpoint")
    last = last[last.task.isna() | (last.images == "all")]
    last["task"] = last.task.astype("string").fillna("all")
    names = {x: x[:3].upper() + x[3:].replace("_", " ") for x in last if x[:2] in ("nc", "sn")}
    return Table(last.rename(columns=names), "The last checkpoint.")


def _drawn(*figures: Figure) -> list[Block]:
    """Leave out the figures of measures that are undefined throughout."""
    return [figure for figure in figures if figure.figure.data]
