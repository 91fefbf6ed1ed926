"""The paper's claims and our figures. "Late" is the last fifth of a stream."""

from functools import partial

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from case_studies.claims import CONTROL, OURS, Claim, Measure, controls, withdrawn
from case_studies.figures import curves, dots, interval_table
from case_studies.plasticity.experiments import TOYS, TREATED
from case_studies.plasticity.stream import GRID
from case_studies.sweep import Results
from cl_interp.report.page import Figure, Section, Table
from cl_interp.report.theme import TEMPLATE


def late(results: Results, stream: str, variant: str, column: str = "test") -> pd.Series:
    """A measure's mean over the last fifth of the tasks, for each seed."""
    return results.by_seed(f"{stream}: {variant}", "stream", column, "task >= 0.8 * task.max()")


def variants(results: Results, stream: str) -> list[str]:
    """The methods that were run on a stream, then "plain" and "fresh"."""
    names = (experiment.name.partition(": ") for experiment in results.experiments)
    return [variant for name, _, variant in names if name == stream]


def claims(results: Results) -> list[Claim]:
    """Plasticity is lost where a fresh network does better; FTLE is compared with the same one."""

    def difference(column: str, first: str, second: str) -> pd.Series:
        where = "task >= 0.8 * task.max()"
        return results.by_seed(first, "stream", column, where) - results.by_seed(
            second, "stream", column, where
        )

    def measure(what: str, column: str, *positive: str) -> Measure:
        twice = controls("sound again", "sound")
        return Measure(
            f"late {what}, {{}} − {{}}", partial(difference, column), controls(*positive), twice
        )

    better = measure("accuracy (points)", "test", "sound", "collapsed")
    fits = measure("training accuracy (points)", "train", "sound", "collapsed")
    overfits = measure("training − test accuracy (points)", "train - test", "chaotic", "sound")
    falls, rises = (measure("FTLE", "ftle", x, "sound") for x in ("collapsed", "chaotic"))

    def ends(stream: str) -> tuple[str, str]:
        return f"{stream}: plain", f"{stream}: fresh"

    dead = "The network dies, so its FTLE is our floor and no measurement."
    guessed = (
        "Our summaries omit its formula, and a verdict on our reconstruction would not be one on "
        "it."
    )
    untuned = "Our one strength stops the wide network from fitting, and we have not tuned it."
    return [
        *(
            better.claim(f"Plasticity is lost: {x}", *ends(x)[::-1], above=0)
            for x in (*TOYS, "images")
        ),
        falls.claim(
            "FTLE falls: narrow ReLU", *ends("narrow ReLU"), below=0, paper="width 10", unfair=dead
        ),
        falls.claim("FTLE falls: narrow tanh", *ends("narrow tanh"), below=0, paper="width 10"),
        *(rises.claim(f"FTLE rises: {x}", *ends(x), above=0, paper="width 300") for x in TOYS[2:]),
        fits.claim(
            "A collapsed network cannot fit its training set", *ends("narrow ReLU")[::-1], above=0
        ),
        overfits.claim(
            "A chaotic network trains well but tests badly", *ends("wide tanh"), above=0
        ),
        *_pairs(results),
        falls.claim(
            "Mixing within a class lowers FTLE",
            "mixing: same class",
            "mixing: plain",
            below=0,
            paper=OURS,
        ),
        rises.claim(
            "Mixing across classes raises FTLE",
            "mixing: other class",
            "mixing: plain",
            above=0,
            paper=OURS,
        ),
        better.claim(
            "The FTLE penalty helps a 20-layer toy",
            "deep tanh: FTLE penalty",
            "deep tanh: plain",
            above=0,
        ),
        withdrawn("L2 helps a wide network and harms a narrow one", untuned),
        withdrawn("G-Mixup prevents both kinds, and beats other methods", guessed),
    ]


def _pairs(results: Results) -> list[Claim]:
    def change(planted: str) -> Measure:
        return Measure(
            "the change in FTLE between two nearby training points",
            lambda experiment: results.by_seed(experiment, "pairs", "change"),
            controls(planted),
            controls("another start"),
        )

    paper = "theorem 3.1.2"
    return [
        change("features shrunk").claim(
            "A pair of one class lowers FTLE", "pairs: same class", below=0, paper=paper
        ),
        change("features stretched").claim(
            "A pair of two classes raises FTLE", "pairs: other class", above=0, paper=paper
        ),
    ]


def sections(results: Results) -> list[Section]:
    """The streams without a method, the maps, and the methods."""
    table = results.tables["stream"]
    table = table[~table.experiment.str.startswith((CONTROL, "mixing"))].copy()
    table[["stream", "variant"]] = table.experiment.str.split(": ", n=1, expand=True)
    step = (table.groupby("stream").task.transform("max") + 10) // 10
    table["tasks"] = (table.task // step + 1) * step
    plain, fresh = (
        table[table.variant == x].set_index(["stream", "seed", "task"]) for x in ("plain", "fresh")
    )
    plain = plain.assign(gap=fresh.test - plain.test, change=plain.ftle - fresh.ftle).reset_index()
    measures = {
        "gap": ("fresh − plain accuracy (points)", "Above zero, plasticity is lost."),
        "change": ("plain − fresh FTLE", "Below zero is collapse; above, stretching."),
        "rank": ("effective rank of the features", "How many directions the last layer uses."),
        "dead": ("dead units (%)", "Units of the last layer that are the same for every input."),
    }
    drawn = [
        Figure(curves(plain, ("tasks", "tasks learned"), (column, title), "stream"), caption, True)
        for column, (title, caption) in measures.items()
    ]
    return [
        Section(
            "Plain training",
            "Each task is also learned from the initial weights on the same budget. Lines are "
            "means over a tenth of the stream, and bands span the seeds.",
            [
                *drawn,
                Figure(_maps(results), "FTLE over the square after the last task, for seed 0."),
            ],
        ),
        *(
            _methods(results, stream)
            for stream in (*TREATED, "deep tanh")
            if len(variants(results, stream)) > 2
        ),
    ]


def _maps(results: Results) -> go.Figure:
    rows, maps = ["fresh", "plain"], results.tables["map"].groupby("experiment").ftle
    figure = make_subplots(
        2,
        len(TOYS),
        column_titles=TOYS,
        row_titles=rows,
        horizontal_spacing=0.01,
        vertical_spacing=0.02,
    )
    for row, variant in enumerate(rows, 1):
        for column, toy in enumerate(TOYS, 1):
            values = maps.get_group(f"{toy}: {variant}").to_numpy().reshape(GRID, GRID)
            figure.add_heatmap(z=values.T.tolist(), coloraxis="coloraxis", row=row, col=column)
    colours = {"colorscale": "RdBu_r", "cmin": -6, "cmax": 6, "colorbar": {"title": "FTLE"}}
    figure.update_xaxes(visible=False).update_yaxes(visible=False)
    return figure.update_layout(template=TEMPLATE, coloraxis=colours, height=480)


def _methods(results: Results, stream: str) -> Section:
    columns = {
        "test accuracy (%)": "test",
        "training accuracy (%)": "train",
        "FTLE": "ftle",
        "forgetting (points)": "forgetting",
    }
    rows = {
        variant: {title: late(results, stream, variant, x) for title, x in columns.items()}
        for variant in variants(results, stream)
    }
    accuracy = {variant: row["test accuracy (%)"] for variant, row in rows.items()}
    means = pd.Series({variant: x.mean() for variant, x in accuracy.items()})
    best = means.drop(["plain", "fresh"]).idxmax()
    return Section(
        f"Methods: {stream}",
        f"Late in the stream, plain training scores {means['plain']:.1f}%, a fresh network "
        f"{means['fresh']:.1f}%, and the best method, {best}, {means[best]:.1f}%.",
        [
            Figure(dots(accuracy, "late test accuracy (%)"), "Further right is more plastic."),
            Table(
                interval_table(rows, "method"),
                "Late means with 95% intervals. Forgetting is what a task, read by its own head, "
                "loses while the next is learned.",
            ),
        ],
    )
