"""The paper's claims and our figures. "Late" is the last fifth of a stream."""

from functools import partial

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from case_studies.claims import Claim
from case_studies.figures import curves, dots, interval_table
from case_studies.plasticity.experiments import GRID, TOYS, TREATED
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
    at = partial(late, results)

    def gap(stream: str, column: str = "test") -> pd.Series:
        return at(stream, "fresh", column) - at(stream, "plain", column)

    def beats(statement: str, stream: str, first: str, second: str) -> Claim:
        measure = f"{stream}: late accuracy, {first} − {second} (points)"
        return Claim(statement, measure, at(stream, first) - at(stream, second), above=0)

    found = [beats(f"Plasticity is lost: {x}", x, "fresh", "plain") for x in (*TOYS, "images")]
    for toy in TOYS:
        measure, change = f"{toy}: late FTLE, plain − fresh", -gap(toy, "ftle")
        if toy.startswith("narrow"):
            found.append(Claim(f"FTLE falls: {toy}", measure, change, below=0, paper="width 10"))
        else:
            found.append(Claim(f"FTLE rises: {toy}", measure, change, above=0, paper="width 300"))
    found += [
        Claim(
            "A collapsed network cannot fit its training set",
            "narrow ReLU: late training accuracy, fresh − plain (points)",
            gap("narrow ReLU", "train"),
            above=0,
        ),
        Claim(
            "A chaotic network trains well but tests badly",
            "wide tanh: the gap to fresh in test accuracy − that in training accuracy (points)",
            gap("wide tanh") - gap("wide tanh", "train"),
            above=0,
        ),
        beats("L2 helps a wide network", "wide tanh", "L2", "plain"),
        beats("L2 harms a narrow network", "narrow ReLU", "plain", "L2"),
        beats("The FTLE penalty helps a 20-layer toy", "deep tanh", "FTLE penalty", "plain"),
        *(beats(f"G-Mixup helps: {x}", x, "G-Mixup", "plain") for x in TREATED),
    ]
    for stream in ("narrow ReLU", "images"):
        statement = f"Within classes, G-Mixup beats mixup: {stream}"
        found.append(beats(statement, stream, "G-Mixup, same class", "mixup, same class"))
    rivals = ("L2", "L2 to initial", "continual backprop", "mixup")
    return found + [beats(f"G-Mixup beats {x}", "images", "G-Mixup", x) for x in rivals]


def sections(results: Results) -> list[Section]:
    """The streams without a method, the maps, and the methods."""
    table = results.tables["stream"].copy()
    table[["stream", "variant"]] = table.experiment.str.split(": ", n=1, expand=True)
    step = (table.groupby("stream").task.transform("max") + 10) // 10
    table["tasks"] = (table.task // step + 1) * step
    plain, fresh = (
        table[table.variant == x].set_index(["stream", "seed", "task"]) for x in ("plain", "fresh")
    )
    plain = plain.assign(gap=fresh.test - plain.test, change=plain.ftle - fresh.ftle).reset_index()
    measures = {
        "gap": ("accuracy below a fresh network (points)", "Above zero, plasticity is lost."),
        "change": ("median FTLE − a fresh network's", "Below zero is collapse; above, stretching."),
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
        *(_methods(results, stream) for stream in (*TREATED, "deep tanh")),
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
